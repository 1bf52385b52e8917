//! Checks that NCCL can connect the GPUs that a job's ranks have taken. It does no I/O.

use std::collections::HashMap;

use super::environment::RankEnvironment;
use crate::device::gpu::GpuInfo;
use crate::error::{Error, Result};

/// A rank with the GPU that it has taken.
struct Peer<'a> {
    rank: usize,
    environment: &'a RankEnvironment,
    gpu: &'a GpuInfo,
}

/// Refuses a launch that NCCL would abort, and returns a warning about one that it might.
///
/// `indices` has each rank's index among its own GPUs.
pub fn check(ranks: &[RankEnvironment], indices: &[usize]) -> Result<Option<String>> {
    let mut earlier_by_node = HashMap::<&str, Vec<Peer>>::new();
    let mut warning = None;
    for (rank, (environment, &index)) in ranks.iter().zip(indices).enumerate() {
        let peer = Peer { rank, environment, gpu: &environment.gpus()[index] };
        let node = environment.nccl_host_id.as_ref().unwrap_or(&environment.host);
        let earlier = earlier_by_node.entry(node).or_default();
        for other in earlier.iter() {
            check_distinct(other, &peer)?;
        }
        for other in earlier.iter() {
            warning = warning.or(check_visible(other, &peer)?);
        }
        earlier.push(peer);
    }
    Ok(warning)
}

fn describe_pair(first: &Peer, second: &Peer) -> String {
    format!("ranks {} and {} on {}", first.rank, second.rank, second.environment.host)
}

/// NCCL tells a node's GPUs apart by bus id, which the MIG slices of one GPU have in common.
fn check_distinct(first: &Peer, second: &Peer) -> Result<()> {
    let GpuInfo { name, uuid, bus_id, .. } = second.gpu;
    if first.gpu.bus_id != *bus_id {
        return Ok(());
    }
    let ranks = describe_pair(first, second);
    Err(Error::Refused(if first.gpu.uuid == *uuid {
        format!(
            "{ranks} would share one GPU ({name}, UUID {uuid}), which NCCL does not allow. Rank {} sees {} GPU(s). \
             Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES and Slurm's --gpus-per-node; or set \
             parallel.backend = \"mpi\" to share the GPU.",
            second.rank,
            second.environment.gpus().len()
        )
    } else {
        format!(
            "{ranks} have MIG slices of one GPU ({name}, bus id {bus_id}), which NCCL cannot join. Ask for whole \
             GPUs, run one rank, or set parallel.backend = \"mpi\"."
        )
    }))
}

/// NCCL chooses peer access even to a GPU that a cgroup hides, and then aborts in its first collective.
fn check_visible(first: &Peer, second: &Peer) -> Result<Option<String>> {
    let sees = |viewer: &Peer, other: &Peer| viewer.environment.gpus().iter().any(|gpu| gpu.uuid == other.gpu.uuid);
    let may_use_peer_access = |peer: &Peer| !peer.environment.nccl_p2p_disabled && !peer.gpu.is_mig_slice();
    if (sees(first, second) && sees(second, first)) || !(may_use_peer_access(first) || may_use_peer_access(second)) {
        return Ok(None);
    }
    let ranks = describe_pair(first, second);
    // If CUDA_VISIBLE_DEVICES is the same and the GPUs still differ, a cgroup must be hiding some.
    if first.environment.visible_devices == second.environment.visible_devices {
        return Err(Error::Refused(format!(
            "{ranks} cannot see each other's GPUs, as under Slurm's --gpus-per-task, and NCCL would abort in its \
             first collective. Give srun --gpu-bind=none, or ask with --gpus-per-node. NCCL_P2P_DISABLE=1 also \
             works, but is slower."
        )));
    }
    Ok(Some(format!(
        "{ranks} cannot see each other's GPUs, as their CUDA_VISIBLE_DEVICES differ. If NCCL fails with \"invalid \
         device ordinal\", let every rank see all of the job's GPUs on its node (Slurm's --gpus-per-node); each \
         still takes its own."
    )))
}
