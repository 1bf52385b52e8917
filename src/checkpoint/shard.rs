//! Writes one rank's file, with the slices of the global tensors that the rank owns.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{StoredFile, StoredSlice, hex};
use super::names::shard_file;
use super::writer::Writer;
use crate::device::{TensorExt, empty, host, start_copy, synchronize, try_staging};
use crate::error::{FileContext, Result};
use crate::hub::weights::safetensors;
use crate::mesh::Slice;
use crate::parallel::zero::{State, Store};

/// A write is small enough that what was hashed is still in cache when it is written.
const WRITE_BYTES: usize = 128 << 10;
/// The name of each [`State`] in the file, in the order of `State::ALL`.
const STATE_NAMES: [&str; 3] = ["weight", "exp_avg", "exp_avg_sq"];

/// The slices to write, in host memory.
pub struct Snapshot {
    slices: Vec<HostSlice>,
    /// Whether they are the optimizer's own buffers and not copies. If so, no update may run until they are written.
    pub aliases_optimizer: bool,
}

struct HostSlice {
    name: String,
    shape: Vec<usize>,
    slice: Slice,
    /// There is one for each [`State`], in the order of `State::ALL`.
    states: [Tensor; 3],
}

/// A shard's entries for the manifest: its file and its slices.
#[derive(Serialize, Deserialize)]
pub struct ShardIndex {
    pub file: StoredFile,
    pub slices: Vec<IndexEntry>,
}

/// A stored slice, with the name and shape of its global tensor.
#[derive(Serialize, Deserialize)]
pub struct IndexEntry {
    pub name: String,
    pub shape: Vec<usize>,
    pub stored: StoredSlice,
}

/// A slower save is better than none.
fn host_buffer(elements: usize, gpu: Device) -> Tensor {
    try_staging(elements, Kind::Float, gpu).unwrap_or_else(|problem| {
        log::warn!("{problem}. Saves go through pageable memory, which is slower");
        empty([elements], (Kind::Float, Device::Cpu))
    })
}

impl Snapshot {
    /// Copies nothing that is in host memory already. A GPU's state goes to `pinned`, which is allocated for the first
    /// snapshot and kept, since pinning is slow. So the snapshot before must have been written.
    pub fn of(store: &Store, pinned: &mut Option<Tensor>) -> Self {
        let elements = State::ALL.len() * store.owned().map(|(_, span)| span.bucket_range.len()).sum::<usize>();
        let mut gpu = None;
        let mut used = 0;
        let mut on_host = |values: Tensor| {
            let device = values.device();
            if device == Device::Cpu {
                return values;
            }
            gpu = Some(device);
            let buffer = pinned.get_or_insert_with(|| host_buffer(elements, device));
            let place = buffer.rows(used..used + values.numel());
            used += values.numel();
            start_copy(&place, &values);
            place
        };
        let mut slices = Vec::new();
        for (bucket, span) in store.owned() {
            for (slice, place) in span.slices() {
                slices.push(HostSlice {
                    name: span.parameter.name.clone(),
                    shape: span.parameter.shape.clone(),
                    slice,
                    states: State::ALL.map(|state| on_host(bucket.view_in_shard(&bucket.state(state), &place))),
                });
            }
        }
        gpu.into_iter().for_each(synchronize);
        let aliases_optimizer = store.trained_buckets().any(|bucket| bucket.training().master.device() == Device::Cpu);
        Self { slices, aliases_optimizer }
    }

    /// Calls `release` once the buffers have been read, and returns once the file is on disk.
    pub fn write(self, folder: &Path, rank: usize, urgent: &AtomicBool, release: impl FnOnce()) -> Result<ShardIndex> {
        let path = folder.join(shard_file(rank));
        let write = || -> io::Result<ShardIndex> {
            let mut file = Writer::create(&path, urgent)?;
            let index = self.write_to(&mut file, rank)?;
            release();
            file.finish()?;
            Ok(index)
        };
        write().while_trying("write", &path)
    }

    fn write_to(self, file: &mut Writer, rank: usize) -> io::Result<ShardIndex> {
        let entries = self.slices.iter().flat_map(|HostSlice { name, slice: Slice { rows, columns }, .. }| {
            STATE_NAMES.map(|state| {
                (format!("{state}/{name}/{},{}", rows.start, columns.start), vec![rows.len(), columns.len()])
            })
        });
        let header =
            safetensors::header(entries.map(|(name, shape)| safetensors::HeaderEntry::new(name, shape, Kind::Float)));
        file.write_all(&header)?;
        let mut offset = header.len() as u64;
        let mut slices = Vec::new();
        for HostSlice { name, shape, slice, states } in self.slices {
            let [weight, mean, variance] = &states;
            let checksums = [write_hashed(file, weight)?, write_hashed(file, mean)?, write_hashed(file, variance)?];
            let bytes = states.len() as u64 * StoredSlice::state_bytes(&slice);
            slices.push(IndexEntry { name, shape, stored: StoredSlice { rank, slice, offset, checksums } });
            offset += bytes;
        }
        let file = StoredFile { bytes: offset, ..StoredFile::of(shard_file(rank), &header) };
        Ok(ShardIndex { file, slices })
    }
}

fn write_hashed(file: &mut Writer, values: &Tensor) -> io::Result<String> {
    let mut hash = Xxh3::new();
    for bytes in host::bytes(values).chunks(WRITE_BYTES) {
        hash.update(bytes);
        file.write_all(bytes)?;
    }
    Ok(hex(hash.digest()))
}
