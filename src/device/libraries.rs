//! Opens libtorch's CUDA half, makes cudarc use the same libraries, and tells which this process really uses.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use super::loader::{DRIVER, c_string, open};
pub use super::loader::{holder_of, supplier_of};
use super::{driver, shim};

/// The file that cudarc is to take for NVRTC.
static NVRTC: OnceLock<CString> = OnceLock::new();

unsafe extern "C" {
    fn __real_dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
}

/// The linker sends the binary's own calls of `dlopen` here (see `build.rs`), and so cudarc's.
///
/// cudarc cannot be given a library, and first tries the name without a version. That finds a CUDA toolkit's stub of
/// the driver, an NVRTC whose output the driver may not run, and a site's other NCCL.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: as for `dlopen`, the name is null or a C string.
    let corrected = match (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes()) {
        Some(b"libcuda.so") => DRIVER.as_ptr(),
        Some(b"libnvrtc.so") => NVRTC.get().map_or(name, |file| file.as_ptr()),
        // No name stands for all that is loaded, which includes the NCCL that libtorch brought.
        Some(b"libnccl.so") => std::ptr::null(),
        _ => name,
    };
    // SAFETY: the caller's call, with another valid name.
    unsafe { __real_dlopen(corrected, flags) }
}

/// Makes cudarc take this file for NVRTC. The first choice stands.
pub fn choose_nvrtc(file: &Path) {
    NVRTC.get_or_init(|| c_string(file));
}

/// Opens the CUDA half on a machine with an NVIDIA driver. Elsewhere that would cost each rank 300 MB for nothing.
///
/// It must come before any use of libtorch, which looks for its CUDA half only once. A failure is reported when a GPU
/// is asked for.
pub fn prepare_for_gpus() {
    if driver::version().is_ok() {
        open_cuda_half().ok();
    }
}

/// It brings NCCL, cuBLAS and the rest with it.
pub fn open_cuda_half() -> Result<(), String> {
    static OUTCOME: LazyLock<Result<(), String>> =
        LazyLock::new(|| open(c"libtorch.so", libc::RTLD_LAZY | libc::RTLD_GLOBAL));
    OUTCOME.clone()
}

pub fn torch_version() -> String {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(shim::meshtune_torch_version()) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cuda_half_of_libtorch_opens() {
        open_cuda_half().unwrap();
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libtorch_cuda.so"));
        assert_eq!(supplier_of(c"no_such_function"), None);
        assert!(torch_version().starts_with("2.11."));
    }
}
