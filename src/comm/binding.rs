//! Binds each rank to its device, gives it its part of the node's CPUs, and chooses the back end for its tensors.

use std::env;

use tch::Device;

use super::assignment::{self, Assignment};
use super::environment::RankEnvironment;
use super::mpi::MpiBackend;
use super::nccl::NcclBackend;
use super::transport::Backend;
use super::world::World;
use crate::config::{BackendChoice, DeviceChoice};
use crate::device::gpu::{self, AMPERE, GpuInfo};
use crate::device::{cuda, driver, threads};
use crate::error::Result;

#[derive(Clone)]
pub struct Binding {
    pub device: Device,
    pub host: String,
    pub backend: &'static dyn Backend,
    pub backend_name: &'static str,
    /// How many ranks share this rank's memory, itself included: those on its GPU or, in a CPU job, those on its host.
    pub ranks_on_device: usize,
    /// Whether every rank's device has bf16, so that all choose the same precision.
    pub has_bf16: bool,
}

/// All ranks call this together, before any tensor is made on a GPU.
pub fn bind(world: &World, choice: DeviceChoice, backend: BackendChoice) -> Result<Binding> {
    // Starting the driver can take a minute on a node whose GPUs are idle.
    let own = world.on_all_ranks("looking for GPUs", || Ok(inspect_environment(choice)))?;
    let ranks = world.all_gather("comparing devices", own.clone());
    let assignment = world.on_all_ranks("choosing devices", || {
        let assignment = assignment::decide(&ranks, choice, backend)?;
        if let Some(assignment) = &assignment {
            cuda::select(assignment.indices[world.rank])?;
        }
        Ok(assignment)
    })?;

    let cpus_of_local_ranks: Vec<_> =
        ranks.iter().filter(|other| other.host == own.host).map(|other| &other.cpus[..]).collect();
    threads::set_count_for_rank(&own.cpus, &cpus_of_local_ranks);
    let mut binding = Binding {
        device: Device::Cpu,
        host: own.host.clone(),
        backend: &MpiBackend,
        backend_name: "mpi",
        ranks_on_device: cpus_of_local_ranks.len(),
        has_bf16: false,
    };
    if let Some(Assignment { indices, warnings }) = assignment {
        if world.is_rank_zero() {
            for warning in &warnings {
                log::warn!("{warning}");
            }
        }
        let gpus: Vec<&GpuInfo> = ranks.iter().zip(&indices).map(|(rank, &index)| &rank.gpus()[index]).collect();
        binding.device = Device::Cuda(indices[world.rank]);
        binding.ranks_on_device = gpus.iter().filter(|gpu| gpu.uuid == gpus[world.rank].uuid).count();
        binding.has_bf16 = gpus.iter().all(|gpu| gpu.capability >= AMPERE);
        if backend != BackendChoice::Mpi {
            binding.backend = &NcclBackend;
            binding.backend_name = "nccl";
        }
    } else if let Err(cause) = &own.gpus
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

fn inspect_environment(choice: DeviceChoice) -> RankEnvironment {
    RankEnvironment {
        host: host_name(),
        cpus: threads::allowed_cpus(),
        gpus: if choice == DeviceChoice::Cpu { Ok(Vec::new()) } else { gpu::visible() },
        slurm_grant: assignment::slurm_grant(|name| env::var(name).ok()),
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
