//! Which shared libraries this process really uses.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::shim;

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
    fn the_cuda_half_of_libtorch_is_loaded() {
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libtorch_cuda.so"));
        assert!(supplier_of(c"cudaGetDeviceCount").unwrap().ends_with("libcudart.so.13"));
        assert_eq!(supplier_of(c"no_such_function"), None);
        assert!(torch_version().starts_with("2.11."));
    }
}
