//! A rank's peak memory and its capacity, and the recognition of a failed allocation.

use std::fs;
use std::path::Path;

use tch::Device;

use super::gpu::GpuInfo;
use super::shim;

/// This rank's peak memory. On a GPU that counts its tensors, and on a CPU its resident set.
pub fn peak_bytes(device: Device) -> u64 {
    let Device::Cuda(index) = device else {
        // getrusage would report the launcher's peak if that was higher, since its figure survives exec.
        return read_proc_bytes(Path::new("/proc/self/status"), "VmHWM:");
    };
    let mut bytes = 0;
    // SAFETY: the call writes one integer.
    shim::check(unsafe { shim::meshtune_peak_bytes(index as i64, &mut bytes) });
    bytes
}

/// All of a GPU's memory; on a CPU, the host's, or the job's limit if that is lower. Ranks may share either.
pub fn capacity_bytes(device: Device) -> u64 {
    GpuInfo::of(device).map_or_else(|| host_capacity(Path::new("/")), |gpu| gpu.memory_bytes)
}

fn host_capacity(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let mut capacity = read_proc_bytes(&root.join("proc/meminfo"), "MemTotal:");
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let [_, controller, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // Version 2 of cgroups names no controller.
        let (mount, file) = match controller {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        // Slurm limits the job or the step, which are above the task's own group.
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            if let Ok(limit) = read(&root.join(mount).join(ancestor).join(file)).trim().parse::<u64>() {
                capacity = capacity.min(limit);
            }
        }
    }
    capacity
}

/// Reads the bytes from a line such as "MemTotal: 16384 kB".
fn read_proc_bytes(file: &Path, label: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix(label));
    let kibibytes = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok());
    1024 * kibibytes.unwrap_or_else(|| panic!("{} lacks {label}", file.display()))
}

/// Whether a panic came from an allocation that failed: libtorch's on either device, CUDA's, cuBLAS's or C++'s.
pub fn is_out_of_memory(panic_message: &str) -> bool {
    ["out of memory", "DefaultCPUAllocator: ", "CUBLAS_STATUS_ALLOC_FAILED", "std::bad_alloc"]
        .iter()
        .any(|wording| panic_message.contains(wording))
}

/// Returns to the system what set-up has freed, such as the tokenizer's memory.
pub fn release_freed_memory() {
    // SAFETY: malloc_trim touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::device::tensor::empty;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let capacity = |groups: &str, limits: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            let base = [("proc/meminfo", "MemTotal:    8 kB\nMemFree: 1 kB\n"), ("proc/self/cgroup", groups)];
            for (path, text) in base.iter().chain(limits) {
                fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
                fs::write(root.path().join(path), text).unwrap();
            }
            host_capacity(root.path())
        };
        assert_eq!(capacity("0::/\n", &[]), 8192);
        assert_eq!(capacity("0::/\n", &[("sys/fs/cgroup/memory.max", "9000\n")]), 8192);
        let nested = [("sys/fs/cgroup/job/task/memory.max", "max\n"), ("sys/fs/cgroup/job/memory.max", "5000\n")];
        assert_eq!(capacity("0::/job/task\n", &nested), 5000);
        let container = [("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n")];
        assert_eq!(capacity("5:cpu:/other\n4:memory:/docker/1f\n0::/\n", &container), 3000);
    }

    #[test]
    fn failed_allocations_are_told_from_other_panics() {
        let message = |shape: usize| {
            let panic = std::panic::catch_unwind(|| empty([shape], (Kind::Float, Device::Cpu)));
            *panic.unwrap_err().downcast::<String>().unwrap()
        };
        assert!(is_out_of_memory(&message(1 << 58)));
        assert!(!is_out_of_memory(&message(usize::MAX)), "a negative size is a bug");
        assert!(is_out_of_memory("Torch(\"CUDA out of memory. Tried to allocate 2.00 GiB."));
    }
}
