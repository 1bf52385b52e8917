//! Who holds a lock, and whether that process is still alive.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::OWNER;
use crate::comm::host_name;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    /// The boot and the namespace that `process` belongs to: a host's name alone may be shared by containers.
    process_space: String,
    pub process: u32,
    /// In clock ticks since boot, which tells this process from a later one with its id.
    pub started: u64,
    pub slurm_job: Option<String>,
    pub slurm_restarts: u64,
}

/// `None` for a process that is gone, or has only to be reaped.
fn start_of(process: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    fields.nth(18)?.parse().ok()
}

impl Owner {
    pub fn this_process() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        Self {
            host: host_name(),
            process_space: format!("{} {}", boot.trim(), namespace.display()),
            process: std::process::id(),
            started: start_of(std::process::id()).unwrap_or(0),
            slurm_job: std::env::var("SLURM_JOB_ID").ok(),
            slurm_restarts: std::env::var("SLURM_RESTART_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0),
        }
    }

    pub fn read(lock: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(lock.join(OWNER))?)?)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an owner is plain data")
    }

    pub fn tag(&self) -> String {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{self:?}").as_bytes()))
    }

    /// Whether `other` is alive, where that can be known without waiting for its heartbeat.
    pub fn knows_alive(&self, other: &Self) -> Option<bool> {
        if (&other.host, &other.process_space) == (&self.host, &self.process_space) {
            return Some(start_of(other.process) == Some(other.started));
        }
        let was_requeued = other.slurm_job.is_some()
            && other.slurm_job == self.slurm_job
            && other.slurm_restarts < self.slurm_restarts;
        was_requeued.then_some(false)
    }
}
