//! The memory of large CPU tensors.
//!
//! malloc serves them badly either way. By default it unmaps each when it is freed, and every step faults it in
//! again. Told to keep them, it lets small objects settle in the gaps, and a rank grows by hundreds of megabytes.
//! So they get a heap of their own, in huge pages, that keeps what is freed and holds nothing else.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::shim;

/// What libtorch promises its kernels.
const ALIGNMENT: usize = 64;
/// Smaller tensors are left to malloc.
const MIN_BYTES: usize = 32 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// Far from other mappings, so that the heap can grow in one piece. If it cannot, it works in several.
const FIRST_ADDRESS: usize = 0x2000_0000_0000;

/// Best fit, with neighbouring gaps joined.
#[derive(Default)]
struct Heap {
    /// Each gap's length by its start, and the same gaps as (length, start).
    gaps: BTreeMap<usize, usize>,
    gaps_by_length: BTreeSet<(usize, usize)>,
    /// Each tensor's length by its start.
    taken: HashMap<usize, usize>,
    /// Where the last mapping ends.
    end: usize,
}

impl Heap {
    fn remove_gap(&mut self, start: usize) -> usize {
        let length = self.gaps.remove(&start).unwrap_or(0);
        self.gaps_by_length.remove(&(length, start));
        length
    }

    /// The start of the gap that ends at `address`, or `address` itself.
    fn gap_before(&self, address: usize) -> usize {
        let last = self.gaps.range(..address).next_back();
        last.filter(|&(start, length)| start + length == address).map_or(address, |(&start, _)| start)
    }

    fn add_gap(&mut self, start: usize, length: usize) {
        let (start, end) = (self.gap_before(start), start + length + self.remove_gap(start + length));
        self.remove_gap(start);
        self.gaps.insert(start, end - start);
        self.gaps_by_length.insert((end - start, start));
    }

    /// `map` gets a wished-for address and a length, and returns the address of that much new memory.
    fn take(&mut self, length: usize, mut map: impl FnMut(usize, usize) -> Option<usize>) -> Option<usize> {
        let mut grows_in_place = true;
        loop {
            if let Some(&(room, start)) = self.gaps_by_length.range((length, 0)..).next() {
                self.remove_gap(start);
                if room > length {
                    self.add_gap(start + length, room - length);
                }
                self.taken.insert(start, length);
                return Some(start);
            }
            let at_hand = if std::mem::take(&mut grows_in_place) { self.end - self.gap_before(self.end) } else { 0 };
            let more = (length - at_hand).checked_next_multiple_of(HUGE_PAGE)?;
            let start = map(self.end, more)?;
            self.end = start + more;
            self.add_gap(start, more);
        }
    }

    /// False if the address is not this heap's.
    fn give_back(&mut self, start: usize) -> bool {
        self.taken.remove(&start).map(|length| self.add_gap(start, length)).is_some()
    }
}

fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(|| Mutex::new(Heap { end: FIRST_ADDRESS, ..Heap::default() }));
    HEAP.lock().expect("nothing panics with the heap locked")
}

fn map(wish: usize, length: usize) -> Option<usize> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: without MAP_FIXED no mapping is replaced. The advice concerns the new one, and may be declined.
    unsafe {
        let start =
            Some(libc::mmap(wish as _, length, access, flags, -1, 0)).filter(|&start| start != libc::MAP_FAILED)?;
        libc::madvise(start, length, libc::MADV_HUGEPAGE);
        Some(start as usize)
    }
}

/// Null if memory has run out.
extern "C" fn allocate(bytes: usize) -> *mut c_void {
    match bytes.checked_next_multiple_of(ALIGNMENT) {
        // SAFETY: the size is a multiple of the alignment.
        Some(length) if length < MIN_BYTES => unsafe { libc::aligned_alloc(ALIGNMENT, length) },
        length => length.and_then(|length| heap().take(length, map)).unwrap_or(0) as _,
    }
}

/// # Safety
/// `data` is null or from [`allocate`], and is not used again.
unsafe extern "C" fn release(data: *mut c_void) {
    if !heap().give_back(data as usize) {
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
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_memory_comes_back_in_one_piece() {
        for is_contiguous in [true, false] {
            let (mut random, mut heap, mut live) =
                (fastrand::Rng::with_seed(11), Heap::default(), Vec::<(usize, usize)>::new());
            let (mut mapped, mut most_live) = (0, 0);
            for _ in 0..5000 {
                if live.len() > random.usize(..60) {
                    assert!(heap.give_back(live.swap_remove(random.usize(..live.len())).0));
                    continue;
                }
                let length = ALIGNMENT * random.usize(1..100_000);
                let start = heap.take(length, |wish, more| {
                    mapped += more;
                    Some(if is_contiguous { wish } else { wish + HUGE_PAGE })
                });
                let start = start.unwrap();
                assert!(live.iter().all(|&(other, size)| other + size <= start || start + length <= other));
                live.push((start, length));
                most_live = most_live.max(live.iter().map(|(_, length)| length).sum());
            }
            assert!(live.iter().all(|&(start, _)| heap.give_back(start)) && !heap.give_back(live[0].0));
            assert_eq!(heap.gaps.values().sum::<usize>(), mapped);
            assert!(!is_contiguous || (heap.gaps.len() == 1 && 4 * mapped < 5 * most_live), "{mapped} for {most_live}");
        }
    }

    #[test]
    fn what_cannot_be_had_is_null() {
        assert!(allocate(1 << 60).is_null() && allocate(usize::MAX).is_null());
    }
}
