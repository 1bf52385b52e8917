//! Reading a slice of a global tensor from the files that hold its parts.
//!
//! Loading a pretrained model, resuming on another mesh and exporting are all this one operation. It uses plain
//! reads, since a mapped file would count towards a rank's memory.

pub mod bitsandbytes;
pub mod mxfp4;
mod pytorch;
pub mod safetensors;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tch::{Device, Kind, Tensor};

use super::files::{ADAPTER_WEIGHTS, MODEL_WEIGHTS, WeightNames, refuse_lfs_pointer, weight_files};
use crate::device::{TensorExt, empty, host};
use crate::error::{Error, FileContext, Result};
use crate::mesh::{Slice, relative, runs};

/// How many elements to read at a time, where a whole tensor would be too much.
pub const BAND_ELEMENTS: usize = 1 << 21;
/// The size limit of one read for a slice of columns. Lustre serves a few large reads far faster than many small ones.
const MAX_RUN_BYTES: usize = 8 << 20;

/// A slice of a tensor, stored contiguously and row by row in a file.
#[derive(Clone)]
pub struct Part {
    pub file: PathBuf,
    pub offset: u64,
    pub slice: Slice,
}

#[derive(Clone)]
pub struct StoredTensor {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// The parts cover the tensor, and do not overlap.
    pub parts: Vec<Part>,
}

pub type Tensors = BTreeMap<String, StoredTensor>;

/// A tensor of any type, as the bytes that it takes in a file.
pub struct RawTensor {
    pub dtype: ::safetensors::Dtype,
    pub shape: Vec<usize>,
    pub file: PathBuf,
    offset: u64,
    pub bytes: u64,
}

pub type RawTensors = BTreeMap<String, RawTensor>;

impl RawTensor {
    /// The tensor as a whole one of this `kind`, whose elements must have the size of its own.
    pub fn read_as(&self, kind: Kind) -> StoredTensor {
        let whole = Part { file: self.file.clone(), offset: self.offset, slice: Slice::whole(&self.shape) };
        StoredTensor { kind, shape: self.shape.clone(), parts: vec![whole] }
    }

    /// The tensor as a vector of its bytes.
    pub fn read_as_bytes(&self) -> StoredTensor {
        Self { shape: vec![self.bytes as usize], file: self.file.clone(), ..*self }.read_as(Kind::Uint8)
    }

    /// Gives all its bytes to `take`, in order.
    pub fn read_in_runs(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let file = File::open(&self.file).in_file(&self.file)?;
        let mut buffer = Vec::new();
        for run in runs(self.bytes as usize, MAX_RUN_BYTES) {
            buffer.resize(run.len(), 0);
            file.read_exact_at(&mut buffer, self.offset + run.start as u64).in_file(&self.file)?;
            take(&buffer)?;
        }
        Ok(())
    }
}

impl StoredTensor {
    /// Returns the slice as a `[rows, columns]` tensor on the CPU, in the stored type.
    pub fn read(&self, slice: &Slice) -> Result<Tensor> {
        let result = empty([slice.rows.len(), slice.columns.len()], (self.kind, Device::Cpu));
        for part in &self.parts {
            let wanted = part.slice.overlap(slice);
            if !wanted.is_empty() {
                let rows = relative(&wanted.rows, slice.rows.start);
                let columns = relative(&wanted.columns, slice.columns.start);
                result.rows(rows).columns(columns).assign(&self.read_part(part, &wanted)?);
            }
        }
        Ok(result)
    }

    fn read_part(&self, part: &Part, wanted: &Slice) -> Result<Tensor> {
        let file = File::open(&part.file).in_file(&part.file)?;
        let mut values = empty([wanted.rows.len(), wanted.columns.len()], (self.kind, Device::Cpu));
        let stored = &part.slice;
        let element_bytes = self.kind.elt_size_in_bytes();
        let first = (wanted.rows.start - stored.rows.start) * stored.columns.len()
            + (wanted.columns.start - stored.columns.start);
        let rows = StridedRows {
            offset: part.offset + (first * element_bytes) as u64,
            width: wanted.columns.len() * element_bytes,
            stride: stored.columns.len() * element_bytes,
        };
        rows.read_into(host::bytes_mut(&mut values), MAX_RUN_BYTES, |run, offset| file.read_exact_at(run, offset))
            .in_file(&part.file)?;
        Ok(values)
    }
}

/// Rows of a file that are `width` bytes long and start `stride` bytes apart, the first at `offset`.
struct StridedRows {
    offset: u64,
    width: usize,
    stride: usize,
}

impl StridedRows {
    /// Fills `target` with rows. Each read takes a run of rows and the gaps between them, which are then dropped.
    fn read_into(
        &self,
        target: &mut [u8],
        max_run_bytes: usize,
        mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let Self { offset, width, stride } = *self;
        if width == stride {
            return read_at(target, offset);
        }
        let rows_per_run = (max_run_bytes / stride).max(1);
        let mut run = Vec::new();
        for (index, rows) in target.chunks_mut(rows_per_run * width).enumerate() {
            // The last row's gap may lie past the end of the file.
            run.resize((rows.len() / width - 1) * stride + width, 0);
            read_at(&mut run, offset + (index * rows_per_run * stride) as u64)?;
            for (row, stored) in rows.chunks_mut(width).zip(run.chunks(stride)) {
                row.copy_from_slice(&stored[..width]);
            }
        }
        Ok(())
    }
}

/// All the tensors of a model folder.
pub fn open_model(folder: &Path) -> Result<RawTensors> {
    open(folder, &MODEL_WEIGHTS)
}

/// The floating-point tensors of a PEFT adapter's folder.
pub fn open_adapter(folder: &Path) -> Result<Tensors> {
    Ok(floating_point(&open(folder, &ADAPTER_WEIGHTS)?))
}

/// The tensors that can be weights. Any others are buffers, or belong to a quantised model.
pub fn floating_point(tensors: &RawTensors) -> Tensors {
    let as_stored = |(name, tensor): (&String, &RawTensor)| {
        Some((name.clone(), tensor.read_as(safetensors::floating_point_kind(tensor.dtype)?)))
    };
    tensors.iter().filter_map(as_stored).collect()
}

fn open(folder: &Path, names: &WeightNames) -> Result<RawTensors> {
    let Some(entry) = names.entry_file(|name| folder.join(name).exists()) else {
        let WeightNames { safetensors, pytorch } = names;
        let problem = format!("has no weights: found neither {safetensors} nor {pytorch}, whole or sharded");
        return Err(Error::input(folder.display(), problem));
    };
    let mut tensors = RawTensors::new();
    for name in weight_files(folder, &entry)? {
        tensors.extend(open_file(&folder.join(name))?);
    }
    Ok(tensors)
}

fn open_file(file: &Path) -> Result<RawTensors> {
    refuse_lfs_pointer(file)?;
    if file.extension().is_some_and(|extension| extension == "safetensors") {
        return safetensors::index(file);
    }
    let mut tensors = RawTensors::new();
    for (name, pytorch::Entry { kind, shape, offset }) in pytorch::index(file)? {
        let bytes = (shape.iter().product::<usize>() * kind.elt_size_in_bytes()) as u64;
        tensors.insert(name, RawTensor { dtype: safetensors::dtype_of(kind), shape, file: file.into(), offset, bytes });
    }
    Ok(tensors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_slice_of_columns_is_read_exactly_and_in_few_runs() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let stride = random.usize(1..20);
            let rows = StridedRows { offset: random.u64(0..30), width: random.usize(1..=stride), stride };
            let count = random.usize(1..40);
            let max_run_bytes = random.usize(1..300);
            // The file ends with the last wanted byte.
            let length = rows.offset as usize + (count - 1) * stride + rows.width;
            let file: Vec<_> = (0..length).map(|_| random.u8(..)).collect();

            let mut target = vec![0; count * rows.width];
            let mut runs = Vec::new();
            let read_at = |run: &mut [u8], offset: u64| {
                run.copy_from_slice(&file[offset as usize..][..run.len()]);
                runs.push(run.len());
                Ok(())
            };
            rows.read_into(&mut target, max_run_bytes, read_at).unwrap();
            let expected = file[rows.offset as usize..].chunks(stride).flat_map(|row| &row[..rows.width]);
            assert!(target.iter().eq(expected));
            assert!(runs.len() <= (2 * count * stride).div_ceil(max_run_bytes), "{runs:?}");
            assert!(rows.width == stride || runs.iter().all(|&run| run <= max_run_bytes.max(rows.width)));
        }
    }
}
