//! The dynamic loader: opening a library, and finding which library holds a symbol.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The name by which PyTorch opens the driver.
pub const DRIVER: &CStr = c"libcuda.so.1";

/// Loads one of PyTorch's or NVIDIA's libraries for the life of the process. The error is the loader's message.
pub fn open(name: &CStr, flags: c_int) -> Result<(), String> {
    // SAFETY: these are libraries that Python opens too, and after a failure `dlerror` has a text.
    unsafe {
        if libc::dlopen(name.as_ptr(), flags).is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
        }
    }
    Ok(())
}

/// Loads a library from a path, or from the library path if it is a bare name.
pub fn open_file(file: &Path) -> Result<(), String> {
    open(&c_string(file), libc::RTLD_LAZY)
}

pub fn c_string(file: &Path) -> CString {
    CString::new(file.as_os_str().as_bytes()).expect("a path has no NUL")
}

/// Where libtorch finds `symbol`, if any library has it.
pub fn address_of(symbol: &CStr) -> Option<*const c_void> {
    // SAFETY: only looks the name up.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) };
    (!address.is_null()).then_some(address.cast_const())
}

/// The library that supplies `symbol` to libtorch, if any does.
pub fn supplier_of(symbol: &CStr) -> Option<PathBuf> {
    holder_of(address_of(symbol)?)
}

/// The library that an address lies in.
pub fn holder_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` never reads the address, and when it succeeds it names a file.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut info) == 0 {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    // The path is not canonicalized, because an environment's files may be links into a package store, where the
    // libraries that belong beside them are missing.
    Some(OsStr::from_bytes(file.to_bytes()).into())
}
