//! Reading a box of a global tensor from the files that hold its parts.
//!
//! Loading a pretrained model, resuming on another mesh and exporting are all this one operation. It uses plain
//! reads, since a mapped file would count towards a rank's memory.

mod pytorch;
pub mod safetensors;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tch::{Device, Kind, Tensor};

use super::files::{ADAPTER_ENTRIES, WEIGHT_ENTRIES, refuse_lfs_pointer, weight_files};
use crate::device::{TensorExt, empty, host};
use crate::error::{Error, FileContext, Result};
use crate::mesh::{Region, relative};

/// How many elements to read at a time, where a whole tensor would be too much.
pub const BAND_ELEMENTS: usize = 1 << 21;

/// A box of a tensor, stored row by row in one stretch of a file.
#[derive(Clone)]
pub struct Part {
    pub file: PathBuf,
    pub offset: u64,
    pub region: Region,
}

#[derive(Clone)]
pub struct StoredTensor {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// They cover the tensor, and do not overlap.
    pub parts: Vec<Part>,
}

pub type Tensors = BTreeMap<String, StoredTensor>;

impl StoredTensor {
    fn in_one_piece(file: &Path, offset: u64, kind: Kind, shape: Vec<usize>) -> Self {
        Self { kind, parts: vec![Part { file: file.into(), offset, region: Region::whole(&shape) }], shape }
    }

    /// `[rows, columns]` on the CPU, in the stored type.
    pub fn read(&self, region: &Region) -> Result<Tensor> {
        let result = empty([region.rows.len(), region.columns.len()], (self.kind, Device::Cpu));
        for part in &self.parts {
            let wanted = part.region.overlap(region);
            if !wanted.is_empty() {
                let place = result.rows(relative(&wanted.rows, region.rows.start));
                place.columns(relative(&wanted.columns, region.columns.start)).assign(&self.read_part(part, &wanted)?);
            }
        }
        Ok(result)
    }

    fn read_part(&self, part: &Part, wanted: &Region) -> Result<Tensor> {
        let file = File::open(&part.file).in_file(&part.file)?;
        let mut values = empty([wanted.rows.len(), wanted.columns.len()], (self.kind, Device::Cpu));
        let (stored, size) = (&part.region, self.kind.elt_size_in_bytes());
        let stretch = if wanted.columns == stored.columns { wanted.len() } else { wanted.columns.len() };
        for (row, bytes) in wanted.rows.clone().zip(host::bytes_mut(&mut values).chunks_mut(stretch * size)) {
            let element =
                (row - stored.rows.start) * stored.columns.len() + wanted.columns.start - stored.columns.start;
            file.read_exact_at(bytes, part.offset + (element * size) as u64).in_file(&part.file)?;
        }
        Ok(values)
    }
}

/// The tensors of a model folder.
pub fn open_model(folder: &Path) -> Result<Tensors> {
    open(folder, WEIGHT_ENTRIES)
}

/// The tensors of a PEFT adapter's folder.
pub fn open_adapter(folder: &Path) -> Result<Tensors> {
    open(folder, ADAPTER_ENTRIES)
}

/// Opens the first of `entries` that the folder has: a file of weights, or an index of such files.
fn open(folder: &Path, entries: [&str; 4]) -> Result<Tensors> {
    let Some(entry) = entries.into_iter().find(|name| folder.join(name).exists()) else {
        let problem = format!("has no weights: found neither {} nor {}, whole or sharded", entries[0], entries[2]);
        return Err(Error::input(folder.display(), problem));
    };
    let mut tensors = Tensors::new();
    for name in weight_files(folder, entry)? {
        tensors.extend(open_file(&folder.join(name))?);
    }
    Ok(tensors)
}

fn open_file(file: &Path) -> Result<Tensors> {
    refuse_lfs_pointer(file)?;
    if file.extension().is_some_and(|extension| extension == "safetensors") {
        return safetensors::index(file);
    }
    let entries = pytorch::index(file)?.into_iter();
    Ok(entries
        .map(|(name, entry)| (name, StoredTensor::in_one_piece(file, entry.offset, entry.kind, entry.shape)))
        .collect())
}
