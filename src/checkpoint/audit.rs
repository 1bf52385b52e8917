//! Checking a checkpoint while it is loaded, so that it is read once.
//!
//! A checksum covers one state of one stored box. A rank that reads all of a box, in order, has its checksum for free,
//! and on the mesh that wrote the checkpoint every box is read so. Another mesh cuts some boxes. Only those are read
//! again, each by one rank.

use std::collections::HashMap;
use std::ops::Range;

use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{StoredBox, hex};
use super::{Checkpoint, agree_on_damage};
use crate::comm::World;
use crate::device::{TensorExt, host, zeros};
use crate::error::{Error, Result};
use crate::mesh::{Slice, relative};
use crate::parallel::zero::State;

/// What a rank has learnt from its reads.
#[derive(Default)]
pub(super) struct Audit {
    /// By a box's rank and offset.
    boxes: HashMap<(usize, u64), [Reading; 3]>,
    first_fault: Option<Error>,
}

/// How far one state of a box has been read without a gap.
#[derive(Default)]
struct Reading {
    elements: usize,
    hash: Xxh3,
}

impl Audit {
    /// Takes in the part of `stored` that is among `values`, which fill `slice`. Returns false if it is damaged.
    fn follow(&mut self, stored: &StoredBox, state: State, slice: &Slice, values: &Tensor) -> bool {
        let (whole, part) = (&stored.slice, stored.slice.overlap(slice));
        if part.is_empty() || (part.columns != whole.columns && part.rows.len() > 1) {
            return true;
        }
        let reading = &mut self.boxes.entry((stored.rank, stored.offset)).or_default()[state as usize];
        let start =
            (part.rows.start - whole.rows.start) * whole.columns.len() + part.columns.start - whole.columns.start;
        if start != reading.elements {
            return true;
        }
        let rows = values.rows(relative(&part.rows, slice.rows.start));
        reading.hash.update(host::bytes(&rows.columns(relative(&part.columns, slice.columns.start)).contiguous()));
        reading.elements += part.len();
        reading.elements < whole.len() || hex(reading.hash.digest()) == stored.checksums[state as usize]
    }

    fn has_checked(&self, stored: &StoredBox) -> bool {
        let is_whole = |reading: &Reading| reading.elements == stored.slice.len();
        self.boxes.get(&(stored.rank, stored.offset)).is_some_and(|states| states.iter().all(is_whole))
    }
}

impl Checkpoint {
    /// A box of one state of a trained tensor, not to be trusted until [`Checkpoint::find_damage`] has found none.
    ///
    /// Damage gives zeros and no error, since all ranks must pass over the checkpoint together.
    pub fn read(&self, name: &str, state: State, slice: &Slice) -> Tensor {
        let audit = &mut *self.audit.borrow_mut();
        if audit.first_fault.is_none() {
            let checked = self.read_unchecked(name, state, slice).and_then(|values| {
                let mut boxes = self.manifest.tensors[name].boxes.iter();
                match boxes.find(|stored| !audit.follow(stored, state, slice, &values)) {
                    // It is damage only if a second reading says so too.
                    Some(stored) => stored.verify(&self.folder, name).and(Err(Error::Failed(format!(
                        "two readings of {name} from {} differ",
                        self.folder.display()
                    )))),
                    None => Ok(values),
                }
            });
            match checked {
                Ok(values) => return values,
                Err(fault) => audit.first_fault = Some(fault),
            }
        }
        zeros([slice.rows.len(), slice.columns.len()], (Kind::Float, Device::Cpu))
    }

    /// All ranks call this after loading. They check what no rank's reads have, and all get the same first fault.
    pub fn find_damage(&self, world: &World) -> Result<Option<String>> {
        const OPERATION: &str = "checking a checkpoint";
        let (audit, boxes) = (self.audit.take(), Vec::from_iter(self.manifest.boxes()));
        if let Some(fault) = agree_on_damage(world, &self.folder, audit.first_fault.as_ref())? {
            return Ok(Some(fault));
        }
        // As runs, since under ZeRO 0 every rank has checked every box.
        let own: Vec<_> = (0..boxes.len()).filter(|&index| audit.has_checked(boxes[index].1)).collect();
        let runs: Vec<Range<usize>> = own.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        let mut checked = vec![false; boxes.len()];
        world.all_gather(OPERATION, runs).into_iter().flatten().for_each(|run| checked[run].fill(true));
        let cut = boxes.iter().zip(checked).filter(|(_, checked)| !checked);
        let mut own_share = cut.skip(world.rank).step_by(world.size);
        let outcome = world
            .patiently(OPERATION, || own_share.try_for_each(|((name, stored), _)| stored.verify(&self.folder, name)));
        agree_on_damage(world, &self.folder, outcome.as_ref().err())
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    #[test]
    fn a_box_counts_as_checked_only_if_any_change_in_it_is_noticed() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let (rows, columns) = (random.usize(1..6), random.usize(1..6));
            let (whole, values) = (Slice::whole(&[rows, columns]), Vec::from_iter((0..30).map(|_| random.f32())));
            let values = Tensor::from_slice(&values[..whole.len()]).view([rows as i64, columns as i64]);
            let of = |slice: &Slice| values.rows(slice.rows.clone()).columns(slice.columns.clone()).contiguous();
            let slice = Slice { rows: random.usize(..rows)..rows, columns: random.usize(..columns)..columns };
            let checksums = [(); 3].map(|()| hex(xxh3_64(host::bytes(&of(&slice)))));
            let (stored, spoiled) = (StoredBox { rank: 0, slice, offset: 0, checksums }, random.bool());
            if spoiled {
                let (row, column) =
                    (random.usize(stored.slice.rows.clone()), random.usize(stored.slice.columns.clone()));
                drop(values.get(row as i64).get(column as i64).fill_(2.0));
            }
            // A flat shard that starts anywhere, read in bands.
            let (start, mut audit, mut intact) = (random.usize(..whole.len()), Audit::default(), true);
            for state in State::ALL {
                for (slice, _) in whole.cover(start..whole.len()) {
                    for band in slice.bands(random.usize(1..12)) {
                        intact &= audit.follow(&stored, state, &band, &of(&band));
                    }
                }
            }
            let is_within = start <= stored.slice.rows.start * columns + stored.slice.columns.start;
            assert_eq!((audit.has_checked(&stored), intact), (is_within, !(is_within && spoiled)));
        }
    }
}
