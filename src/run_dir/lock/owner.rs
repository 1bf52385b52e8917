//! Who holds a lock, and whether that process is still alive.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::comm::host_name;

pub const OWNER_FILE: &str = "owner.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    /// The boot and the namespace that `process` belongs to. The host's name is not enough, as containers share it.
    process_space: String,
    pub process: u32,
    /// The start time in clock ticks since boot, which tells this process from a later one with the same id.
    pub started: u64,
    pub slurm_job: Option<String>,
    pub slurm_restarts: u64,
}

/// Returns `None` for a process that is gone or is a zombie.
fn start_time(process: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The command's name is in brackets and may hold spaces. After it comes field 3, the state; the start time is 22.
    let (_, after_name) = stat.rsplit_once(')')?;
    let mut fields = after_name.split_whitespace();
    if fields.next()? == "Z" {
        return None;
    }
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
            started: start_time(std::process::id()).unwrap_or(0),
            slurm_job: std::env::var("SLURM_JOB_ID").ok(),
            slurm_restarts: std::env::var("SLURM_RESTART_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0),
        }
    }

    pub fn read(lock: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(lock.join(OWNER_FILE))?)?)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an owner is plain data")
    }

    /// Identifies the owner in the name of a folder.
    pub fn tag(&self) -> String {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{self:?}").as_bytes()))
    }

    /// Whether `other` is alive, where that can be known without waiting for its heartbeat.
    pub fn knows_alive(&self, other: &Self) -> Option<bool> {
        if other.host == self.host && other.process_space == self.process_space {
            return Some(start_time(other.process) == Some(other.started));
        }
        let was_requeued = other.slurm_job.is_some()
            && other.slurm_job == self.slurm_job
            && other.slurm_restarts < self.slurm_restarts;
        was_requeued.then_some(false)
    }
}
