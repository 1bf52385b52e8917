//! Where a run's first weights come from: the base's files, an adapter's, or the seed.

use std::path::Path;

use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::Model;
use super::architecture::UNTIED_HEAD;
use super::parameters::{Fill, Piece};
use crate::device::TensorExt;
use crate::error::{Error, Result};
use crate::hub::weights::{self, BAND_ELEMENTS, StoredTensor, Tensors};
use crate::mesh::Slice;
use crate::random::Key;

pub struct Source {
    base: Tensors,
    adapter: Tensors,
    seed: u64,
    /// Tensors in the base's files that the model has no place for.
    pub unused: Vec<String>,
}

impl Source {
    /// Checks that the files fill every parameter. What has no folder is drawn from the seed.
    pub fn open(model: &Model, base: Option<&Path>, adapter: Option<&Path>, seed: u64) -> Result<Self> {
        let mut source = Self { base: Tensors::new(), adapter: Tensors::new(), seed, unused: Vec::new() };
        if let Some(folder) = base {
            let mut found = weights::open_model(folder)?;
            if model.architecture.tied {
                merge_tied(&mut found, &model.architecture.token_table(), folder)?;
            }
            source.base = claim(&mut found, model.base_tensors(), folder)?;
            source.unused = found.into_keys().filter(|name| !name.ends_with("inv_freq")).collect();
        }
        if let Some(folder) = adapter {
            source.adapter = claim(&mut weights::open_adapter(folder)?, model.trained_tensors(), folder)?;
        }
        Ok(source)
    }

    pub fn stored(&self, name: &str) -> Option<&StoredTensor> {
        self.base.get(name).or_else(|| self.adapter.get(name))
    }

    /// A box of a piece's global tensor, as `[rows, columns]` on the CPU.
    pub fn read(&self, piece: &Piece, slice: &Slice) -> Result<Tensor> {
        if let Some(stored) = self.stored(&piece.name) {
            return stored.read(slice);
        }
        let (key, width) = (Key::new(self.seed, &piece.name), slice.columns.len());
        let draw = |index: usize| {
            let key =
                key.with((slice.rows.start + index / width) as u64).with((slice.columns.start + index % width) as u64);
            match piece.fill {
                Fill::Constant(value) => value,
                Fill::Normal { std } => std * key.normal(),
                Fill::Uniform { bound } => bound * (2.0 * key.uniform() - 1.0),
            }
        };
        let values: Vec<_> = (0..slice.len()).into_par_iter().map(draw).collect();
        Ok(Tensor::from_slice(&values).view([slice.rows.len() as i64, width as i64]))
    }

    /// The type of the base's largest tensor, if it has files.
    pub fn base_kind(&self) -> Option<Kind> {
        self.base.values().max_by_key(|stored| stored.shape.iter().product::<usize>()).map(|stored| stored.kind)
    }

    /// Empty for a base that is drawn from the seed.
    pub(super) fn base(&self) -> &Tensors {
        &self.base
    }
}

/// The name that a tensor has in the files. A bare decoder is saved without the `model.` prefix.
fn name_in(found: &Tensors, name: &str) -> String {
    name.strip_prefix("model.")
        .filter(|bare| !found.contains_key(name) && found.contains_key(*bare))
        .unwrap_or(name)
        .into()
}

/// Moves the wanted tensors out of `found`.
fn claim(found: &mut Tensors, wanted: Vec<Piece>, folder: &Path) -> Result<Tensors> {
    let claim_one = |Piece { name, shape, .. }| {
        let refuse = |problem: String| Err(Error::input(folder.display(), format!("tensor {name} {problem}")));
        match found.remove(&name_in(found, &name)) {
            Some(stored) if stored.shape != shape => {
                refuse(format!("has shape {:?}, but the config gives {shape:?}", stored.shape))
            }
            Some(stored) if matches!(stored.kind, Kind::Float | Kind::BFloat16 | Kind::Half | Kind::Double) => {
                Ok((name, stored))
            }
            _ => refuse("is missing from the weight files, or is not floating-point".into()),
        }
    };
    wanted.into_iter().map(claim_one).collect()
}

/// A tied table may be saved under either of its names, or under both.
fn merge_tied(found: &mut Tensors, table: &str, folder: &Path) -> Result<()> {
    let Some(head) = found.remove(&format!("{UNTIED_HEAD}.weight")) else { return Ok(()) };
    let table = found.entry(name_in(found, &format!("{table}.weight"))).or_insert_with(|| head.clone());
    if table.shape == head.shape && agree_at_both_ends(table, &head)? {
        return Ok(());
    }
    let problem =
        format!("{UNTIED_HEAD}.weight differs from the token table; set tie_word_embeddings to false in config.json");
    Err(Error::input(folder.display(), problem))
}

/// Every rank asks this, so it reads only samples. A head that was trained differs throughout, and one that was given
/// new tokens in its last rows.
fn agree_at_both_ends(table: &StoredTensor, head: &StoredTensor) -> Result<bool> {
    let Slice { rows, columns } = Slice::whole(&head.shape);
    let count = (BAND_ELEMENTS / columns.len().max(1)).min(rows.end);
    for rows in [0..count, rows.end - count..rows.end] {
        let sample = Slice { rows, columns: columns.clone() };
        if !table.read(&sample)?.fp32().equal(&head.read(&sample)?.fp32()) {
            return Ok(false);
        }
    }
    Ok(true)
}
