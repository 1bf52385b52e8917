//! The memory of large CPU tensors.
//!
//! By default, malloc unmaps each large tensor when it is freed, and every step faults the memory in again. If it is
//! told to keep that memory, small objects fragment it, and a rank grows by hundreds of megabytes.
//! So large tensors get a heap of their own, in huge pages, that keeps what is freed and holds nothing else.
//! In this role, jemalloc made a rank's peak 7% to 12% higher under recomputation, and mimalloc 5% to 7% without it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::shim;

/// The alignment that libtorch's kernels may assume.
const ALIGNMENT: usize = 64;
/// Smaller tensors are left to malloc.
const MIN_BYTES: usize = 32 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// This is far from other mappings, so that the heap can stay contiguous as it grows. The heap also works if it cannot.
const FIRST_ADDRESS: usize = 0x2000_0000_0000;

/// Free memory. Gaps sort by their length first, so that the best fit is quick to find.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Gap {
    length: usize,
    start: usize,
}

/// A best-fit allocator that merges neighbouring gaps.
#[derive(Default)]
struct Heap {
    /// Each gap's length by its start.
    gaps: BTreeMap<usize, usize>,
    gaps_by_length: BTreeSet<Gap>,
    /// Each tensor's length by its start.
    allocated: HashMap<usize, usize>,
    /// Where the last mapping ends.
    end: usize,
}

impl Heap {
    /// Returns the length of the gap at `start`, or 0 if there is none.
    fn remove_gap(&mut self, start: usize) -> usize {
        let length = self.gaps.remove(&start).unwrap_or(0);
        self.gaps_by_length.remove(&Gap { length, start });
        length
    }

    /// The start of the gap that ends at `address`, or `address` itself.
    fn gap_before(&self, address: usize) -> usize {
        match self.gaps.range(..address).next_back() {
            Some((&start, &length)) if start + length == address => start,
            _ => address,
        }
    }

    fn add_gap(&mut self, start: usize, length: usize) {
        let end = start + length + self.remove_gap(start + length);
        let start = self.gap_before(start);
        self.remove_gap(start);
        self.gaps.insert(start, end - start);
        self.gaps_by_length.insert(Gap { length: end - start, start });
    }

    /// `map` gets a preferred address and a length, and returns the address of that much new memory.
    fn allocate(&mut self, length: usize, mut map: impl FnMut(usize, usize) -> Option<usize>) -> Option<usize> {
        let mut is_first_mapping = true;
        loop {
            if let Some(&Gap { length: gap_length, start }) =
                self.gaps_by_length.range(Gap { length, start: 0 }..).next()
            {
                self.remove_gap(start);
                if gap_length > length {
                    self.add_gap(start + length, gap_length - length);
                }
                self.allocated.insert(start, length);
                return Some(start);
            }
            // The first mapping is expected to extend the gap at the heap's end. If a second is needed, the system put
            // the first elsewhere, so the second must have the whole length.
            let gap_at_end = if is_first_mapping { self.end - self.gap_before(self.end) } else { 0 };
            is_first_mapping = false;
            let more = (length - gap_at_end).checked_next_multiple_of(HUGE_PAGE)?;
            let start = map(self.end, more)?;
            self.end = start + more;
            self.add_gap(start, more);
        }
    }

    /// Returns false if the address is not this heap's.
    fn free(&mut self, start: usize) -> bool {
        let Some(length) = self.allocated.remove(&start) else { return false };
        self.add_gap(start, length);
        true
    }
}

fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(|| Mutex::new(Heap { end: FIRST_ADDRESS, ..Heap::default() }));
    HEAP.lock().expect("nothing panics with the heap locked")
}

fn map(hint: usize, length: usize) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: without MAP_FIXED no mapping is replaced. The advice concerns the new one, and may be declined.
    unsafe {
        let start = libc::mmap(hint as _, length, access, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return None;
        }
        libc::madvise(start, length, libc::MADV_HUGEPAGE);
        Some(start as usize)
    }
}

/// Returns null if memory has run out.
extern "C" fn allocate(bytes: usize) -> *mut c_void {
    let Some(length) = bytes.checked_next_multiple_of(ALIGNMENT) else { return std::ptr::null_mut() };
    if length < MIN_BYTES {
        // SAFETY: the size is a multiple of the alignment.
        return unsafe { libc::aligned_alloc(ALIGNMENT, length) };
    }
    heap().allocate(length, map).unwrap_or(0) as _
}

/// # Safety
/// `data` is null or from [`allocate`], and is not used again.
unsafe extern "C" fn release(data: *mut c_void) {
    if !heap().free(data as usize) {
        // SAFETY: what is not the heap's came from malloc.
        unsafe { libc::free(data) }
    }
}

/// From here on, libtorch takes CPU tensors' memory from this module.
pub fn install() {
    // SAFETY: the two functions are a pair, and may be called from any thread.
    unsafe { shim::meshtune_set_cpu_allocator(allocate, release) }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_memory_comes_back_in_one_piece() {
        for is_contiguous in [true, false] {
            let mut random = fastrand::Rng::with_seed(11);
            let mut heap = Heap::default();
            let mut live = Vec::<Range<usize>>::new();
            let mut mapped = 0;
            let mut max_live = 0;
            for _ in 0..5000 {
                if live.len() > random.usize(..60) {
                    assert!(heap.free(live.swap_remove(random.usize(..live.len())).start));
                    continue;
                }
                let length = ALIGNMENT * random.usize(1..100_000);
                let start = heap.allocate(length, |hint, more| {
                    mapped += more;
                    Some(if is_contiguous { hint } else { hint + HUGE_PAGE })
                });
                let start = start.unwrap();
                assert!(live.iter().all(|other| other.end <= start || start + length <= other.start));
                live.push(start..start + length);
                max_live = max_live.max(live.iter().map(Range::len).sum());
            }
            assert!(live.iter().all(|block| heap.free(block.start)) && !heap.free(live[0].start));
            assert_eq!(heap.gaps.values().sum::<usize>(), mapped);
            assert!(!is_contiguous || (heap.gaps.len() == 1 && 4 * mapped < 5 * max_live), "{mapped} for {max_live}");
        }
    }

    #[test]
    fn an_impossible_allocation_is_null() {
        assert!(allocate(1 << 60).is_null() && allocate(usize::MAX).is_null());
    }
}
