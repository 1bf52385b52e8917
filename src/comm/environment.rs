//! What a rank finds on the node where it was started. The ranks compare this to choose their devices.

use serde::{Deserialize, Serialize};

use crate::device::gpu::GpuInfo;

#[derive(Clone, Serialize, Deserialize)]
pub struct RankEnvironment {
    pub host: String,
    pub cpus: Vec<usize>,
    /// The visible GPUs by index, or the reason why none can be used.
    pub gpus: Result<Vec<GpuInfo>, String>,
    /// The variable, as `NAME=VALUE`, by which Slurm says that it granted GPUs.
    pub slurm_grant: Option<String>,
    /// The value of `NCCL_HOSTID`. NCCL treats ranks with different values as being on different hosts, and then lets
    /// them share a GPU.
    pub nccl_host_id: Option<String>,
    /// Whether NCCL has been told not to use peer access to other GPUs' memory.
    pub nccl_p2p_disabled: bool,
    /// The value of `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: Option<String>,
}

impl RankEnvironment {
    pub fn gpus(&self) -> &[GpuInfo] {
        self.gpus.as_deref().unwrap_or_default()
    }
}
