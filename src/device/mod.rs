//! The device that a rank computes on, and what libtorch's bindings lack.

mod clock;
pub mod host;
pub mod memory;
mod shim;
mod tensor;
pub mod threads;
mod transfer;

pub use clock::Stopwatch;
pub use tensor::{TensorExt, empty, zeros};
pub use transfer::{staging, start_copy, synchronize, upload, upload_indices};
