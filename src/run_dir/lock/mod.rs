//! Allows one live job for each output folder, without `flock`, which Lustre and NFS sites often lack.
//!
//! The lock is a folder that names its owner. It is put in place by a rename, which fails if one is there already.

mod claim;
mod owner;
mod run_lock;

pub use claim::{Claim, DELETION_GRACE, is_held};
pub use run_lock::RunLock;
