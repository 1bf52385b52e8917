//! One rank's file: the boxes that it answers for.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{StoredBox, StoredFile, hex};
use super::writer::Writer;
use crate::device::host;
use crate::error::{FileContext, Result};
use crate::hub::weights::safetensors;
use crate::mesh::Slice;
use crate::parallel::zero::{State, Store};

/// Small enough that what was hashed is still in cache when it is written.
const WRITE_BYTES: usize = 128 << 10;
const STATE_NAMES: [&str; 3] = ["weight", "exp_avg", "exp_avg_sq"];

pub fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

/// The boxes to write, in host memory.
pub struct Snapshot {
    boxes: Vec<HostBox>,
    /// They are the optimizer's own buffers, so no update may run until they are written.
    pub is_live: bool,
}

struct HostBox {
    name: String,
    shape: Vec<usize>,
    slice: Slice,
    states: [Tensor; 3],
}

/// A shard's entries for the manifest: its file, and each box with its tensor's name and shape.
#[derive(Serialize, Deserialize)]
pub struct Index {
    pub file: StoredFile,
    pub boxes: Vec<(String, Vec<usize>, StoredBox)>,
}

impl Snapshot {
    /// Copies nothing that is in host memory already.
    pub fn of(store: &Store) -> Self {
        let boxes = store.owned().flat_map(|(bucket, span)| {
            Vec::from_iter(span.slices().map(|(slice, place)| HostBox {
                name: span.parameter.name.clone(),
                shape: span.parameter.shape.clone(),
                slice,
                states: State::ALL.map(|state| bucket.at(&bucket.state(state), &place).to_device(Device::Cpu)),
            }))
        });
        Self {
            boxes: boxes.collect(),
            is_live: store.trained_buckets().any(|bucket| bucket.training().master.device() == Device::Cpu),
        }
    }

    /// Calls `release` once the buffers have been read, and returns once the file is on disk.
    pub fn write(self, folder: &Path, rank: usize, hurry: &AtomicBool, release: impl FnOnce()) -> Result<Index> {
        let path = folder.join(file_name(rank));
        let write = || -> io::Result<Index> {
            let mut file = Writer::create(&path, hurry)?;
            let index = self.write_to(&mut file, rank)?;
            release();
            file.finish().map(|()| index)
        };
        write().while_trying("write", &path)
    }

    fn write_to(self, file: &mut Writer, rank: usize) -> io::Result<Index> {
        let entries = self.boxes.iter().flat_map(|HostBox { name, slice: Slice { rows, columns }, .. }| {
            STATE_NAMES.map(|state| {
                (format!("{state}/{name}/{},{}", rows.start, columns.start), vec![rows.len(), columns.len()])
            })
        });
        let header = safetensors::header(entries, Kind::Float);
        file.write_all(&header)?;
        let (mut offset, mut boxes) = (header.len() as u64, Vec::new());
        for HostBox { name, shape, slice, states } in self.boxes {
            let [weight, mean, variance] = &states;
            let checksums = [write_hashed(file, weight)?, write_hashed(file, mean)?, write_hashed(file, variance)?];
            let bytes = states.len() as u64 * StoredBox::state_bytes(&slice);
            boxes.push((name, shape, StoredBox { rank, slice, offset, checksums }));
            offset += bytes;
        }
        let file = StoredFile { bytes: offset, ..StoredFile::of(file_name(rank), &header) };
        Ok(Index { file, boxes })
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
