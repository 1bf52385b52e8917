//! Where a run's first weights come from: the base's files, an adapter's, or the seed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::params::{FileTensor, Init, Parameter, ParameterTable};
use crate::device::TensorExt;
use crate::error::{Error, Result};
use crate::hub::weights::{self, BAND_ELEMENTS, StoredTensor, Tensors};
use crate::mesh::Slice;
use crate::random::Key;

pub struct InitialWeights {
    /// Keyed by the names in the parameters' file views, as is `adapter`.
    base: Tensors,
    adapter: Tensors,
    seed: u64,
    /// Tensors in the base's files that the model has no place for.
    pub unused: Vec<String>,
}

impl InitialWeights {
    /// Checks that the files hold every parameter. Where a folder is `None`, its parameters are drawn from the seed.
    pub fn open(table: &ParameterTable, base: Option<&Path>, adapter: Option<&Path>, seed: u64) -> Result<Self> {
        let mut source = Self { base: Tensors::new(), adapter: Tensors::new(), seed, unused: Vec::new() };
        if let Some(folder) = base {
            let mut found = weights::open_model(folder)?;
            for parameter in table.base() {
                if let Some(alias) = &parameter.file.alias {
                    merge_tied(&mut found, &parameter.file.tensor, alias, folder)?;
                }
            }
            source.base = take_tensors(&mut found, FileTensor::holding(table.base()), folder)?;
            source.unused = found.into_keys().filter(|name| !name.ends_with("inv_freq")).collect();
        }
        if let Some(folder) = adapter {
            let mut found = weights::open_adapter(folder)?;
            source.adapter = take_tensors(&mut found, FileTensor::holding(table.adapter()), folder)?;
        }
        Ok(source)
    }

    fn stored(&self, parameter: &Parameter) -> Option<&StoredTensor> {
        self.base.get(&parameter.file.tensor).or_else(|| self.adapter.get(&parameter.file.tensor))
    }

    /// Whether `parameter` comes from a file, and not from the seed.
    pub fn is_stored(&self, parameter: &Parameter) -> bool {
        self.stored(parameter).is_some()
    }

    /// The files that `parameters` are read from.
    pub fn files_of<'a>(&self, parameters: impl Iterator<Item = &'a Parameter>) -> Vec<PathBuf> {
        let parts = parameters.filter_map(|parameter| self.stored(parameter)).flat_map(|stored| &stored.parts);
        BTreeSet::from_iter(parts.map(|part| part.file.clone())).into_iter().collect()
    }

    /// A slice of a parameter, as `[rows, columns]` on the CPU.
    pub fn read(&self, parameter: &Parameter, slice: &Slice) -> Result<Tensor> {
        match self.stored(parameter) {
            Some(stored) => parameter.read_from_file(slice, &|part| stored.read(part)),
            None => Ok(self.draw(parameter, slice)),
        }
    }

    /// Each value depends only on the seed, the parameter's name and its global row and column, and so on no mesh.
    fn draw(&self, parameter: &Parameter, slice: &Slice) -> Tensor {
        let key = Key::new(self.seed, &parameter.name);
        let width = slice.columns.len();
        let value_at = |index: usize| {
            let row = slice.rows.start + index / width;
            let column = slice.columns.start + index % width;
            let key = key.with(row as u64).with(column as u64);
            match parameter.init {
                Init::Constant(value) => value,
                Init::Normal { std } => std * key.normal(),
                Init::Uniform { bound } => bound * (2.0 * key.uniform() - 1.0),
            }
        };
        let values: Vec<_> = (0..slice.len()).into_par_iter().map(value_at).collect();
        Tensor::from_slice(&values).view([slice.rows.len() as i64, width as i64])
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
    match name.strip_prefix("model.") {
        Some(bare) if !found.contains_key(name) && found.contains_key(bare) => bare.into(),
        _ => name.into(),
    }
}

/// Moves the `wanted` tensors out of `found`, and checks their shapes and types.
fn take_tensors(found: &mut Tensors, wanted: Vec<FileTensor>, folder: &Path) -> Result<Tensors> {
    let take = |FileTensor { name, shape, .. }| {
        let refuse = |problem: String| Err(Error::input(folder.display(), format!("tensor {name} {problem}")));
        match found.remove(&name_in(found, name)) {
            Some(stored) if stored.shape != shape => {
                refuse(format!("has shape {:?}, but the config gives {shape:?}", stored.shape))
            }
            Some(stored) if matches!(stored.kind, Kind::Float | Kind::BFloat16 | Kind::Half | Kind::Double) => {
                Ok((name.to_owned(), stored))
            }
            _ => refuse("is missing from the weight files, or is not floating-point".into()),
        }
    };
    wanted.into_iter().map(take).collect()
}

/// A tied embedding may be saved under its own name, under the head's, or under both.
fn merge_tied(found: &mut Tensors, embedding_name: &str, head_name: &str, folder: &Path) -> Result<()> {
    let Some(head) = found.remove(head_name) else { return Ok(()) };
    let embedding = found.entry(name_in(found, embedding_name)).or_insert_with(|| head.clone());
    if embedding.shape == head.shape && agree_at_both_ends(embedding, &head)? {
        return Ok(());
    }
    let problem = format!("{head_name} differs from the embedding; set tie_word_embeddings to false in config.json");
    Err(Error::input(folder.display(), problem))
}

/// Compares only the first and the last rows, since every rank does this. That is enough: a head that was trained
/// differs throughout, and one that was given new tokens differs in its last rows.
fn agree_at_both_ends(embedding: &StoredTensor, head: &StoredTensor) -> Result<bool> {
    let Slice { rows, columns } = Slice::whole(&head.shape);
    let count = (BAND_ELEMENTS / columns.len().max(1)).min(rows.end);
    for rows in [0..count, rows.end - count..rows.end] {
        let sample = Slice { rows, columns: columns.clone() };
        if !embedding.read(&sample)?.fp32().equal(&head.read(&sample)?.fp32()) {
            return Ok(false);
        }
    }
    Ok(true)
}
