//! Verifies a checkpoint's checksums while it is loaded, so that it is read only once.
//!
//! A checksum covers one state of one stored slice. A rank that reads all of a slice, in order, can hash it on the way,
//! and on the mesh that wrote the checkpoint every slice is read like that. Another mesh splits some slices between
//! ranks. Only those are read again, each by one rank.

use std::collections::HashMap;

use tch::Tensor;
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{StoredSlice, hex};
use crate::device::{TensorExt, host};
use crate::mesh::{Slice, relative};
use crate::parallel::zero::State;

/// The running hashes of what one rank has read.
#[derive(Default)]
pub(super) struct Verifier {
    /// Each stored slice has one hash for each [`State`].
    hashes: HashMap<Location, [RunningHash; State::ALL.len()]>,
}

/// Identifies a stored slice by its shard and its offset there.
#[derive(PartialEq, Eq, Hash)]
struct Location {
    rank: usize,
    offset: u64,
}

impl Location {
    fn of(stored: &StoredSlice) -> Self {
        Self { rank: stored.rank, offset: stored.offset }
    }
}

/// The hash of one state of a stored slice, as far as it has been read without a gap.
#[derive(Default)]
struct RunningHash {
    elements: usize,
    hash: Xxh3,
}

impl Verifier {
    /// Hashes the part of `stored` that lies in `slice`, whose values were just read. Returns false if that part
    /// completes `stored` and the checksum is wrong.
    pub fn update(&mut self, stored: &StoredSlice, state: State, slice: &Slice, values: &Tensor) -> bool {
        let whole = &stored.slice;
        let part = whole.overlap(slice);
        let is_contiguous = part.columns == whole.columns || part.rows.len() <= 1;
        if part.is_empty() || !is_contiguous {
            return true;
        }
        let running = &mut self.hashes.entry(Location::of(stored)).or_default()[state as usize];
        let start =
            (part.rows.start - whole.rows.start) * whole.columns.len() + part.columns.start - whole.columns.start;
        if start != running.elements {
            return true;
        }
        let rows = values.rows(relative(&part.rows, slice.rows.start));
        running.hash.update(host::bytes(&rows.columns(relative(&part.columns, slice.columns.start)).contiguous()));
        running.elements += part.len();
        running.elements < whole.len() || hex(running.hash.digest()) == stored.checksums[state as usize]
    }

    pub fn has_verified(&self, stored: &StoredSlice) -> bool {
        let is_complete = |running: &RunningHash| running.elements == stored.slice.len();
        self.hashes.get(&Location::of(stored)).is_some_and(|states| states.iter().all(is_complete))
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    #[test]
    fn a_slice_counts_as_verified_only_if_any_change_in_it_is_noticed() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let rows = random.usize(1..6);
            let columns = random.usize(1..6);
            let whole = Slice::whole(&[rows, columns]);
            let values = Vec::from_iter((0..30).map(|_| random.f32()));
            let values = Tensor::from_slice(&values[..whole.len()]).view([rows as i64, columns as i64]);
            let read = |slice: &Slice| values.rows(slice.rows.clone()).columns(slice.columns.clone()).contiguous();
            let slice = Slice { rows: random.usize(..rows)..rows, columns: random.usize(..columns)..columns };
            let checksums = State::ALL.map(|_| hex(xxh3_64(host::bytes(&read(&slice)))));
            let stored = StoredSlice { rank: 0, slice, offset: 0, checksums };
            let is_corrupted = random.bool();
            if is_corrupted {
                let row = random.usize(stored.slice.rows.clone());
                let column = random.usize(stored.slice.columns.clone());
                drop(values.get(row as i64).get(column as i64).fill_(2.0));
            }
            // The rank loads a flat shard that starts anywhere, a few rows at a time.
            let start = random.usize(..whole.len());
            let mut verifier = Verifier::default();
            let mut seems_intact = true;
            for state in State::ALL {
                for (slice, _) in whole.cover(start..whole.len()) {
                    for band in slice.bands(random.usize(1..12)) {
                        seems_intact &= verifier.update(&stored, state, &band, &read(&band));
                    }
                }
            }
            let is_all_read = start <= stored.slice.rows.start * columns + stored.slice.columns.start;
            assert_eq!(verifier.has_verified(&stored), is_all_read);
            assert_eq!(seems_intact, !(is_all_read && is_corrupted));
        }
    }
}
