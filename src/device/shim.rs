//! The functions of `shim.cpp`.

use std::ffi::c_void;

unsafe extern "C" {
    pub fn meshtune_parallel_for(count: i64, task: extern "C" fn(*const c_void, i64), context: *const c_void);
}
