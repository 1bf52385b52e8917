//! Opens libtorch's CUDA libraries, makes cudarc use the same ones, and tells which ones this process has loaded.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

pub use super::loader::holder_of;
#[cfg(test)]
pub use super::loader::supplier_of;
use super::loader::{DRIVER, c_string, open};
use super::{driver, shim};

/// The file that cudarc is to take for NVRTC.
static NVRTC: OnceLock<CString> = OnceLock::new();

unsafe extern "C" {
    fn __real_dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
}

/// The linker sends the binary's own calls of `dlopen` here (see `build.rs`), which includes cudarc's.
///
/// cudarc cannot be told which file to load, and first tries the name without a version. That may find a CUDA
/// toolkit's stub of the driver, an NVRTC whose output the driver cannot run, or an NCCL other than libtorch's.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: as for `dlopen`, the name is null or a C string.
    let requested = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes());
    let corrected = match requested {
        Some(b"libcuda.so") => DRIVER.as_ptr(),
        Some(b"libnvrtc.so") => NVRTC.get().map_or(name, |file| file.as_ptr()),
        // A null name opens everything that is loaded already, which includes libtorch's NCCL.
        Some(b"libnccl.so") => std::ptr::null(),
        _ => name,
    };
    // SAFETY: this is the caller's own call, with a name that is also null or a C string.
    unsafe { __real_dlopen(corrected, flags) }
}

/// Makes cudarc take this file for NVRTC. Later calls change nothing.
pub fn choose_nvrtc(file: &Path) {
    NVRTC.get_or_init(|| c_string(file));
}

/// Opens libtorch's CUDA libraries if the machine has an NVIDIA driver. Without one, they would cost each rank 300 MB
/// for nothing.
///
/// This must come before any use of libtorch, which looks for its CUDA backend only once. A failure is reported
/// later, when a GPU is asked for.
pub fn prepare_for_gpus() {
    if driver::version().is_ok() {
        open_torch_cuda().ok();
    }
}

/// Loads libtorch's CUDA backend, and with it NCCL, cuBLAS and the other libraries that it links to.
pub fn open_torch_cuda() -> Result<(), String> {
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
    fn libtorchs_cuda_backend_opens() {
        open_torch_cuda().unwrap();
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libtorch_cuda.so"));
        assert_eq!(supplier_of(c"no_such_function"), None);
        assert!(torch_version().starts_with("2.11."));
    }
}
