//! The memory of CPU tensors.
//!
//! By default, malloc unmaps each large tensor when it is freed, and every step faults the memory in again. If it is
//! told to keep that memory, small objects fragment it, and a rank grows by hundreds of megabytes. So tensors get a
//! heap of their own, jemalloc's, which keeps what is freed and holds nothing else. All else still uses malloc.

use std::ffi::{CStr, c_void};

use tikv_jemalloc_sys as jemalloc;

use super::shim;

/// The alignment that libtorch's kernels may assume.
const ALIGNMENT: usize = 64;

/// The first three options keep freed memory for good, in huge pages. The others let a tensor of any size reuse any
/// free range, without padding, which lowers a full fine-tune's peak by 4%. mimalloc's peak was 3% to 4% higher.
const OPTIONS: &CStr = c"thp:always,dirty_decay_ms:-1,muzzy_decay_ms:-1,\
                         narenas:1,oversize_threshold:0,lg_extent_max_active_fit:63,cache_oblivious:false";

/// jemalloc reads its options from this symbol, a pointer to a C string, before `main` starts.
#[used]
#[unsafe(export_name = "_rjem_malloc_conf")]
static MALLOC_CONF: &u8 = &OPTIONS.to_bytes_with_nul()[0];

/// Returns null if memory has run out.
extern "C" fn allocate(bytes: usize) -> *mut c_void {
    // SAFETY: the size is not zero, and the alignment is a power of two.
    unsafe { jemalloc::mallocx(bytes.max(1), jemalloc::MALLOCX_ALIGN(ALIGNMENT)) }
}

/// # Safety
/// `data` is null or from [`allocate`], and is not used again.
unsafe extern "C" fn release(data: *mut c_void) {
    // SAFETY: the caller guarantees it.
    unsafe { jemalloc::free(data) }
}

/// From here on, libtorch takes CPU tensors' memory from this module.
pub fn install() {
    // SAFETY: the two functions are a pair, and may be called from any thread.
    unsafe { shim::meshtune_set_cpu_allocator(allocate, release) }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;

    #[test]
    fn jemalloc_has_read_the_options() {
        let option = |name: &CStr| {
            let mut value = 0_isize;
            let mut size = size_of_val(&value);
            // SAFETY: the call writes at most `size` bytes.
            let status = unsafe { jemalloc::mallctl(name.as_ptr(), (&raw mut value).cast(), &mut size, null_mut(), 0) };
            assert_eq!(status, 0);
            value
        };
        assert_eq!(option(c"opt.dirty_decay_ms"), -1);
        assert_eq!(option(c"opt.lg_extent_max_active_fit"), 63);
    }

    #[test]
    fn memory_is_aligned() {
        for bytes in [1, 100, 40_000, 5 << 20] {
            let data = allocate(bytes);
            assert!(!data.is_null() && data.addr().is_multiple_of(ALIGNMENT));
            // SAFETY: it has just been allocated.
            unsafe { release(data) };
        }
    }

    #[test]
    fn an_impossible_allocation_is_null() {
        assert!(allocate(1 << 60).is_null() && allocate(usize::MAX).is_null());
    }
}
