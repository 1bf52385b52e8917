//! Safetensors headers. The data is read and written by the caller, a chunk at a time.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::Kind;

use super::{RawTensor, RawTensors};
use crate::error::{Error, FileContext, Result};

/// The format sets this limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, as a little-endian `u64`.
const PREFIX_BYTES: u64 = 8;
const KINDS: [(Dtype, Kind); 10] = [
    (Dtype::F32, Kind::Float),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::F16, Kind::Half),
    (Dtype::F64, Kind::Double),
    (Dtype::I64, Kind::Int64),
    (Dtype::I32, Kind::Int),
    (Dtype::I16, Kind::Int16),
    (Dtype::I8, Kind::Int8),
    (Dtype::U8, Kind::Uint8),
    (Dtype::BOOL, Kind::Bool),
];

/// What a header says of one tensor, apart from where it lies.
#[derive(Clone)]
pub struct HeaderEntry {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
}

impl HeaderEntry {
    pub fn new(name: String, shape: Vec<usize>, kind: Kind) -> Self {
        Self { name, shape, dtype: dtype_of(kind) }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

pub(super) fn dtype_of(kind: Kind) -> Dtype {
    let &(dtype, _) = KINDS.iter().find(|(_, known)| *known == kind).expect("weight files have no other types");
    dtype
}

/// `None` unless it is a type that weights are trained from.
pub(super) fn floating_point_kind(dtype: Dtype) -> Option<Kind> {
    let &(_, kind) = KINDS.iter().find(|(known, _)| *known == dtype)?;
    matches!(kind, Kind::Float | Kind::BFloat16 | Kind::Half | Kind::Double).then_some(kind)
}

/// All the file's tensors.
pub(super) fn index(path: &Path) -> Result<RawTensors> {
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
    let mut tensors = RawTensors::new();
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in metadata.tensors() {
        let offset = data_start + *start as u64;
        let bytes = (end - start) as u64;
        tensors.insert(name, RawTensor { dtype: *dtype, shape: shape.clone(), file: path.into(), offset, bytes });
    }
    Ok(tensors)
}

/// The bytes that come before the data in a file that holds these tensors in this order.
pub fn header(entries: impl Iterator<Item = HeaderEntry>) -> Vec<u8> {
    let mut end = 0;
    let mut infos = Vec::new();
    for entry in entries {
        let start = end;
        end += entry.bytes();
        infos.push((entry.name, TensorInfo { dtype: entry.dtype, shape: entry.shape, data_offsets: (start, end) }));
    }
    let metadata =
        Metadata::new(Some([("format".into(), "pt".into())].into()), infos).expect("the offsets follow the shapes");
    let mut json = serde_json::to_vec(&metadata).expect("a header is plain data");
    json.resize(json.len().next_multiple_of(8), b' ');
    [(json.len() as u64).to_le_bytes().to_vec(), json].concat()
}
