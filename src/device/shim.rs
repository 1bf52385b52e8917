//! The functions of `shim.cpp`.

use std::ffi::{CStr, c_char, c_void};

use tch::Tensor;
use torch_sys::C_tensor;

/// Null, or the text of a C++ exception.
#[must_use]
#[repr(transparent)]
pub struct Status(*const c_char);

/// Mirrors the struct of the same name in `shim.cpp`.
#[repr(C)]
pub struct AttentionInputs {
    pub query: *const C_tensor,
    pub key: *const C_tensor,
    pub value: *const C_tensor,
    pub cu_seqlens_q: *const C_tensor,
    pub cu_seqlens_k: *const C_tensor,
    pub max_seqlen_q: i64,
    pub max_seqlen_k: i64,
}

unsafe extern "C" {
    pub fn meshtune_parallel_for(count: i64, task: extern "C" fn(*const c_void, i64), context: *const c_void);
    pub fn meshtune_set_cpu_allocator(
        allocate: extern "C" fn(usize) -> *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    );
    pub safe fn meshtune_torch_version() -> *const c_char;
    pub safe fn meshtune_set_deterministic(on: bool) -> Status;
    pub safe fn meshtune_keep_matmuls_exact() -> Status;
    pub safe fn meshtune_select_gpu(index: i64) -> Status;
    pub safe fn meshtune_use_expandable_segments() -> Status;
    pub fn meshtune_current_stream(index: i64, stream: *mut *mut c_void) -> Status;
    pub fn meshtune_peak_bytes(index: i64, bytes: *mut u64) -> Status;
    pub fn meshtune_pinned_bytes(count: i64, tensor: *mut *mut C_tensor) -> Status;
    pub fn meshtune_adopt_bytes(
        data: *mut c_void,
        count: i64,
        release: unsafe extern "C" fn(*mut c_void),
        tensor: *mut *mut C_tensor,
    ) -> Status;
    pub fn meshtune_start_copy(to: *const C_tensor, from: *const C_tensor) -> Status;
    pub fn meshtune_flash_forward(
        inputs: &AttentionInputs,
        dropout: f64,
        scale: f64,
        window_size_left: i64,
        results: *mut *mut C_tensor,
    ) -> Status;
    pub fn meshtune_efficient_forward(
        inputs: &AttentionInputs,
        mask_type: i64,
        scale: f64,
        results: *mut *mut C_tensor,
    ) -> Status;
}

impl Status {
    pub fn result(self) -> Result<(), String> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the shim keeps the text until this thread's next failure.
        Err(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Turns an exception into a panic with its text, as tch does.
#[track_caller]
pub fn check(status: Status) {
    if let Err(exception) = status.result() {
        panic!("{exception}");
    }
}

/// # Safety
/// Unless it fails, `call` must write `N` new tensors to the array that it is given.
pub unsafe fn tensors<const N: usize>(call: impl FnOnce(*mut *mut C_tensor) -> Status) -> [Tensor; N] {
    let mut results = [std::ptr::null_mut(); N];
    check(call(results.as_mut_ptr()));
    // SAFETY: each was made by `new`, as tch's own are, and has no other owner.
    results.map(|result| unsafe { Tensor::from_ptr(result) })
}
