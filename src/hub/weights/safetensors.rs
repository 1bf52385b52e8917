//! Safetensors headers. The data is read and written by the caller, a chunk at a time.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::Kind;

use super::{StoredTensor, Tensors};
use crate::error::{Error, FileContext, Result};

/// The format sets this limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, as a little-endian `u64`.
const PREFIX_BYTES: u64 = 8;
const KINDS: [(Dtype, Kind); 4] =
    [(Dtype::F32, Kind::Float), (Dtype::BF16, Kind::BFloat16), (Dtype::F16, Kind::Half), (Dtype::F64, Kind::Double)];

/// The file's floating-point tensors. Any others are skipped, since they are buffers or belong to a quantised model.
pub fn index(path: &Path) -> Result<Tensors> {
    let mut file = File::open(path).in_file(path)?;
    let file_bytes = file.metadata().in_file(path)?.len();
    let malformed = || Error::input(path.display(), "is not a safetensors file, or is cut short");
    let mut prefix = [0; PREFIX_BYTES as usize];
    file.read_exact(&mut prefix).map_err(|_| malformed())?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES.min(file_bytes) {
        return Err(malformed());
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header).in_file(path)?;
    let metadata: Metadata = serde_json::from_slice(&header).in_file(path)?;
    let data_start = PREFIX_BYTES + header_bytes;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if file_bytes != expected {
        return Err(Error::input(
            path.display(),
            format!("has {file_bytes} bytes, but its header promises {expected}"),
        ));
    }
    let mut tensors = Tensors::new();
    for (name, info) in metadata.tensors() {
        let Some(&(_, kind)) = KINDS.iter().find(|(dtype, _)| *dtype == info.dtype) else { continue };
        let (start, _) = info.data_offsets;
        tensors.insert(name, StoredTensor::contiguous(path, data_start + start as u64, kind, info.shape.clone()));
    }
    Ok(tensors)
}

/// The bytes that come before the data in a file that holds these tensors in this order.
pub fn header(tensors: impl Iterator<Item = (String, Vec<usize>)>, kind: Kind) -> Vec<u8> {
    let &(dtype, _) = KINDS.iter().find(|(_, known)| *known == kind).expect("weights are floating-point");
    let mut end = 0;
    let mut infos = Vec::new();
    for (name, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * kind.elt_size_in_bytes();
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let metadata =
        Metadata::new(Some([("format".into(), "pt".into())].into()), infos).expect("the offsets follow the shapes");
    let mut json = serde_json::to_vec(&metadata).expect("a header is plain data");
    json.resize(json.len().next_multiple_of(8), b' ');
    [(json.len() as u64).to_le_bytes().to_vec(), json].concat()
}
