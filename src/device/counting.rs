//! Counts the bytes of the CPU tensors that one thread allocates, for tests of the modules' memory estimates.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Once;

use super::shim;

/// libtorch's kernels expect this alignment.
const ALIGNMENT: usize = 64;

thread_local! {
    static COUNTS: RefCell<Option<Counts>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Counts {
    sizes_by_address: HashMap<usize, usize>,
    live: usize,
    peak: usize,
}

/// Counts the tensors that this thread allocates from now on.
pub struct AllocationCounter(());

impl AllocationCounter {
    pub fn start() -> Self {
        static INSTALL: Once = Once::new();
        // SAFETY: the two functions are a pair, and may be called from any thread.
        INSTALL.call_once(|| unsafe { shim::meshtune_set_cpu_allocator(allocate, release) });
        COUNTS.set(Some(Counts::default()));
        Self(())
    }

    /// The bytes of the counted tensors that are still alive.
    pub fn live(&self) -> usize {
        with_counts(|counts| counts.live).expect("this thread is counting")
    }

    pub fn peak(&self) -> usize {
        with_counts(|counts| counts.peak).expect("this thread is counting")
    }
}

/// Does nothing on a thread that is not counting, or is exiting.
fn with_counts<T>(action: impl FnOnce(&mut Counts) -> T) -> Option<T> {
    COUNTS.try_with(|counts| counts.borrow_mut().as_mut().map(action)).ok().flatten()
}

extern "C" fn allocate(bytes: usize) -> *mut c_void {
    let Some(padded) = bytes.checked_next_multiple_of(ALIGNMENT) else { return std::ptr::null_mut() };
    // SAFETY: the size is a multiple of the alignment.
    let data = unsafe { libc::aligned_alloc(ALIGNMENT, padded) };
    with_counts(|counts| {
        counts.sizes_by_address.insert(data as usize, bytes);
        counts.live += bytes;
        counts.peak = counts.peak.max(counts.live);
    });
    data
}

/// # Safety
/// `data` is null or from [`allocate`], and is not used again.
unsafe extern "C" fn release(data: *mut c_void) {
    with_counts(|counts| counts.live -= counts.sizes_by_address.remove(&(data as usize)).unwrap_or(0));
    // SAFETY: it came from `aligned_alloc`.
    unsafe { libc::free(data) }
}
