//! Opens libtorch's CUDA half, and tells which shared libraries this process really uses.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::{card, shim};

/// Opens the CUDA half on a machine with an NVIDIA driver. Elsewhere that would cost each rank 300 MB for nothing.
///
/// It must come before any use of libtorch, which looks for its CUDA half only once. A failure is reported when a GPU
/// is asked for.
pub fn prepare_for_gpus() {
    if card::driver_version().is_some() {
        open_cuda_half().ok();
    }
}

/// It brings NCCL, cuBLAS and the rest with it.
pub fn open_cuda_half() -> Result<(), String> {
    static OUTCOME: LazyLock<Result<(), String>> = LazyLock::new(|| {
        // SAFETY: this is the library that Python opens too, and after a failure `dlerror` has a text.
        unsafe {
            match libc::dlopen(c"libtorch.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL).is_null() {
                true => Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned()),
                false => Ok(()),
            }
        }
    });
    OUTCOME.clone()
}

pub fn torch_version() -> String {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(shim::meshtune_torch_version()) }.to_string_lossy().into_owned()
}

/// The library that supplies `symbol` to libtorch, if any does.
pub fn supplier_of(symbol: &CStr) -> Option<PathBuf> {
    // SAFETY: only looks the name up.
    holder_of(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) })
}

/// The library that an address lies in.
pub fn holder_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` never reads the address, and when it succeeds it names a file.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    // Not `canonicalize`: an environment's files may be links into a store, away from their neighbours.
    Some(OsStr::from_bytes(file.to_bytes()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cuda_half_of_libtorch_opens() {
        open_cuda_half().unwrap();
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libtorch_cuda.so"));
        assert!(supplier_of(c"cudaGetDeviceCount").unwrap().ends_with("libcudart.so.13"));
        assert_eq!(supplier_of(c"no_such_function"), None);
        assert!(torch_version().starts_with("2.11."));
    }
}
