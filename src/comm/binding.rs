//! Putting each rank on its device, with its share of the CPUs and a back end for its tensors.

use std::env;

use tch::Device;

use super::assignment::{self, Assignment, Surroundings};
use super::nccl::NcclBackend;
use super::{Backend, MpiBackend, World};
use crate::config::{BackendChoice, DeviceChoice};
use crate::device::gpu::{self, AMPERE, GpuInfo};
use crate::device::{cuda, driver, threads};
use crate::error::Result;

pub struct Binding {
    pub device: Device,
    pub host: String,
    pub backend: Box<dyn Backend>,
    pub backend_name: &'static str,
    /// The ranks that share this rank's memory, itself included: those on its card, or on CPUs those on its host.
    pub ranks_on_device: usize,
    /// Whether every rank's device has bf16, so that all choose the same precision.
    pub has_bf16: bool,
}

/// All ranks call this together, before any tensor is made on a GPU.
pub fn bind(world: &World, choice: DeviceChoice, backend: BackendChoice) -> Result<Binding> {
    // Starting the driver can take a minute on a node whose cards are asleep.
    let own = world.together("looking for GPUs", || Ok(look_around(choice)))?;
    let ranks = world.all_gather("comparing devices", own.clone());
    let assignment = world.together("choosing devices", || {
        let assignment = assignment::decide(&ranks, choice, backend)?;
        if let Some(assignment) = &assignment {
            cuda::select(assignment.indices[world.rank])?;
        }
        Ok(assignment)
    })?;

    let neighbours: Vec<_> = ranks.iter().filter(|other| other.host == own.host).map(|other| &other.cpus[..]).collect();
    threads::take_share(&own.cpus, &neighbours);
    let mut binding = Binding {
        device: Device::Cpu,
        host: own.host.clone(),
        backend: Box::new(MpiBackend),
        backend_name: "mpi",
        ranks_on_device: neighbours.len(),
        has_bf16: false,
    };
    if let Some(Assignment { indices, warnings }) = assignment {
        if world.is_rank_zero() {
            warnings.iter().for_each(|warning| log::warn!("{warning}"));
        }
        let cards: Vec<&GpuInfo> = ranks.iter().zip(&indices).map(|(rank, &index)| &rank.cards()[index]).collect();
        binding.device = Device::Cuda(indices[world.rank]);
        binding.ranks_on_device = cards.iter().filter(|card| card.uuid == cards[world.rank].uuid).count();
        binding.has_bf16 = cards.iter().all(|card| card.capability >= AMPERE);
        if backend != BackendChoice::Mpi {
            (binding.backend, binding.backend_name) = (Box::new(NcclBackend), "nccl");
        }
    } else if let Err(cause) = &own.cards
        && choice == DeviceChoice::Auto
        && world.is_rank_zero()
        && driver::is_present()
    {
        log::warn!("running on CPUs, as {cause}");
    }
    Ok(binding)
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").expect("Linux names its host").trim().into()
}

fn look_around(choice: DeviceChoice) -> Surroundings {
    Surroundings {
        host: host_name(),
        cpus: threads::allowed_cpus(),
        cards: if choice == DeviceChoice::Cpu { Ok(Vec::new()) } else { gpu::visible() },
        grant: assignment::slurm_grant(|name| env::var(name).ok()),
        nccl_host_id: env::var("NCCL_HOSTID").ok(),
        nccl_p2p_disabled: env::var("NCCL_P2P_DISABLE").is_ok_and(|value| value == "1")
            || env::var("NCCL_P2P_LEVEL").is_ok_and(|level| level == "LOC" || level == "0"),
        visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rank_on_a_cpu_starts_no_mpi() {
        let binding = bind(&World::alone(), DeviceChoice::Cpu, BackendChoice::Auto).unwrap();
        assert_eq!((binding.device, binding.backend_name, binding.ranks_on_device), (Device::Cpu, "mpi", 1));
        assert!(!mpi::environment::is_initialized());
    }
}
