//! Matrices that bitsandbytes saved in NF4.
//!
//! | Tensor | Holds |
//! |---|---|
//! | `NAME` | The codes of `[outputs, inputs]`, as bytes of any type |
//! | `NAME.absmax` | Each block's scale: in fp32, or under double quantisation as an 8-bit code |
//! | `NAME.nested_quant_map`, `NAME.nested_absmax` | The levels of those 8-bit codes, and the scales of their blocks |
//! | `NAME.quant_state.bitsandbytes__nf4` | The other settings, as the bytes of a JSON object |

use std::num::NonZeroU32;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use tch::{Kind, Tensor};

use super::{RawTensors, StoredTensor, Tensors};
use crate::device::host;
use crate::error::{Error, Result};
use crate::mesh::Slice;
use crate::ops::Kernels;
use crate::ops::nf4::{self, BLOCK_VALUES, Blocks};

const STATE: &str = ".quant_state.bitsandbytes__nf4";
const MAX_STATE_BYTES: usize = 1 << 12;
const SCALE_BYTES: usize = size_of::<f32>();
const NESTED_LEVELS: usize = 256;

/// All its tensors are vectors of bytes.
pub struct SavedMatrix {
    pub shape: Vec<usize>,
    codes: StoredTensor,
    scales: StoredTensor,
    nested: Option<NestedScales>,
}

struct NestedScales {
    levels: Vec<f32>,
    scales: Vec<f32>,
    block_size: usize,
    offset: f32,
}

#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: [NonZeroU32; 2],
    nested_blocksize: Option<usize>,
    #[serde(default)]
    nested_offset: f32,
}

pub fn is_saved(files: &RawTensors, name: &str) -> bool {
    files.contains_key(&format!("{name}{STATE}"))
}

/// The names of all the matrices that are saved so.
pub fn saved_names(files: &RawTensors) -> Vec<String> {
    files.keys().filter_map(|name| name.strip_suffix(STATE)).map(String::from).collect()
}

impl SavedMatrix {
    /// Takes the tensors of the matrix `name` out of `files`. It also returns those that its values depend on.
    pub fn take(files: &mut RawTensors, name: &str, folder: &Path) -> Result<(Self, Tensors)> {
        let refuse = |problem: String| Error::input(folder.display(), format!("tensor {name}{problem}"));
        files.remove(&format!("{name}.quant_map"));
        let mut taken = Tensors::new();
        let mut take = |suffix: &str, sizes: Range<usize>| {
            let name = format!("{name}{suffix}");
            let tensor = files.remove(&name).filter(|tensor| sizes.contains(&(tensor.bytes as usize)));
            let bytes =
                tensor.ok_or_else(|| refuse(format!("{suffix} is missing, or has not the size that NF4 needs")))?;
            taken.insert(name, bytes.read_as_bytes());
            Ok::<_, Error>(bytes.read_as_bytes())
        };
        let exactly = |bytes: usize| bytes..bytes + 1;

        let state: State = serde_json::from_slice(&read_all(&take(STATE, 0..MAX_STATE_BYTES)?)?)
            .map_err(|error| refuse(format!("{STATE}: {error}")))?;
        let [outputs, inputs] = state.shape.map(|size| size.get() as usize);
        if state.blocksize != BLOCK_VALUES || state.nested_blocksize == Some(0) {
            return Err(refuse(format!(" is not in NF4's blocks of {BLOCK_VALUES}, and no others are supported")));
        }
        let elements = outputs * inputs;
        let blocks = elements.div_ceil(BLOCK_VALUES);
        let mut nested = None;
        if let Some(block_size) = state.nested_blocksize {
            let levels = take(".nested_quant_map", exactly(NESTED_LEVELS * SCALE_BYTES))?;
            let scales = take(".nested_absmax", exactly(blocks.div_ceil(block_size) * SCALE_BYTES))?;
            nested = Some(NestedScales {
                levels: floats(&read_all(&levels)?),
                scales: floats(&read_all(&scales)?),
                block_size,
                offset: state.nested_offset,
            });
        }
        // The codes are padded to whole elements of the type that holds them.
        let codes = take("", elements.div_ceil(2)..elements.div_ceil(2) + size_of::<f32>())?;
        let scales = take(".absmax", exactly(if nested.is_some() { blocks } else { blocks * SCALE_BYTES }))?;
        Ok((Self { shape: vec![outputs, inputs], codes, scales, nested }, taken))
    }

    /// The whole matrix in fp32.
    pub fn unpack(&self) -> Result<Tensor> {
        let inputs = self.shape[1];
        let elements = self.shape[0] * inputs;
        let row_starts = Vec::from_iter((0..elements).step_by(inputs));
        let packed = self.read(0..elements.div_ceil(BLOCK_VALUES))?.pack_rows(&row_starts, inputs);
        Ok(nf4::unpack(&Kernels::Cpu, &packed, inputs, Kind::Float))
    }

    pub fn read(&self, blocks: Range<usize>) -> Result<Blocks> {
        let code_bytes = |block: usize| self.codes.shape[0].min(block * BLOCK_VALUES / 2);
        let codes = read(&self.codes, code_bytes(blocks.start)..code_bytes(blocks.end))?;
        let scales = match &self.nested {
            None => floats(&read(&self.scales, blocks.start * SCALE_BYTES..blocks.end * SCALE_BYTES)?),
            Some(NestedScales { levels, scales, block_size, offset }) => {
                let by_block = blocks.clone().zip(read(&self.scales, blocks.clone())?);
                by_block.map(|(block, code)| levels[usize::from(code)] * scales[block / block_size] + offset).collect()
            }
        };
        Ok(Blocks { first: blocks.start, scales, codes })
    }
}

fn read(bytes: &StoredTensor, range: Range<usize>) -> Result<Vec<u8>> {
    Ok(host::bytes(&bytes.read(&Slice { rows: 0..1, columns: range })?).to_vec())
}

fn read_all(bytes: &StoredTensor) -> Result<Vec<u8>> {
    read(bytes, 0..bytes.shape[0])
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(f32::from_le_bytes).collect()
}
