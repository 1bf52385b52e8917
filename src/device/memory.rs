//! Memory figures, and the host allocator's settings.

use tch::Device;

/// The most that this rank has held: device memory on a GPU, the resident set on a CPU.
pub fn peak_bytes(_device: Device) -> u64 {
    // getrusage would report the launcher's peak if that was higher, since its figure survives exec.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok());
    1024 * kibibytes.expect("Linux reports VmHWM")
}

/// Makes malloc keep what tensors free. By default it unmaps each large block, and every step faults it in again.
pub fn keep_freed_memory() {
    // SAFETY: mallopt only sets the allocator's parameters.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

/// Hands back what set-up has freed, such as the tokenizer's memory.
pub fn release_freed_memory() {
    // SAFETY: malloc_trim touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
