//! The device that a rank computes on, and the parts of libtorch and CUDA that tch does not bind.

pub mod attention;
mod clock;
#[cfg(test)]
pub mod counting;
pub mod cuda;
pub mod driver;
pub mod gpu;
pub mod host;
pub mod libraries;
mod loader;
pub mod memory;
pub mod nvrtc;
pub mod offload;
pub mod pool;
mod shim;
mod tensor;
pub mod threads;
mod transfer;

pub use clock::{Stopwatch, idle_seconds};
pub use cuda::set_deterministic;
pub use gpu::{has_bf16, name, peak_flops};
pub use tensor::{TensorExt, empty, zeros};
pub use transfer::{staging, start_copy, synchronize, try_staging, upload, upload_indices};
