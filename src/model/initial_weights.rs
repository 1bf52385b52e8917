//! Where a run's first weights come from: the base's files, an adapter's, or the seed.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::lora::adapter_spellings;
use super::params::{FileTensor, FileView, Init, Parameter, ParameterTable};
use super::spec::FileNames;
use crate::device::TensorExt;
use crate::error::{Error, Result};
use crate::hub::weights::{self, BAND_ELEMENTS, RawTensors, StoredTensor, Tensors};
use crate::mesh::Slice;
use crate::random::Key;

/// Older files hold these constants, which transformers now computes.
const OBSOLETE_BUFFERS: [&str; 4] = ["inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"];

#[derive(Default)]
pub struct InitialWeights {
    /// Keyed by the names in the parameters' file views, as is `adapter`.
    base: Tensors,
    adapter: Tensors,
    /// For each key of `base`, the name in the files.
    stored_names: HashMap<String, String>,
    seed: u64,
    /// The other tensors in the base's files, in a family whose exports take those along.
    pub carried: RawTensors,
    /// The other tensors' names, in any other family.
    pub unused: Vec<String>,
}

impl InitialWeights {
    /// Draws every parameter from the seed.
    pub fn random(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Checks that the files hold every parameter. Where a folder is `None`, its parameters are drawn from the seed.
    pub fn open(
        table: &ParameterTable,
        names: &FileNames,
        base: Option<&Path>,
        adapter: Option<&Path>,
        seed: u64,
    ) -> Result<Self> {
        let mut weights = Self::random(seed);
        if let Some(folder) = base {
            weights.open_base(table, names, folder)?;
        }
        if let Some(folder) = adapter {
            let mut found = weights::open_adapter(folder)?;
            for wanted in FileTensor::holding(table.adapter()) {
                let name = name_in(&found, adapter_spellings(names, wanted.name));
                weights.adapter.insert(wanted.name.into(), take_tensor(&mut found, &name, &wanted.shape, folder)?);
            }
        }
        Ok(weights)
    }

    fn open_base(&mut self, table: &ParameterTable, names: &FileNames, folder: &Path) -> Result<()> {
        let mut others = weights::open_model(folder)?;
        let mut found = weights::floating_point(&others);
        for FileView { tensor, alias, .. } in table.base().map(|parameter| &parameter.file) {
            if let Some(alias) = alias {
                let embedding_name = name_in(&found, names.spellings(tensor));
                let head_name = name_in(&found, names.spellings(alias));
                merge_tied(&mut found, embedding_name, &head_name, folder)?;
                others.remove(&head_name);
            }
        }
        for wanted in FileTensor::holding(table.base()) {
            let name = name_in(&found, names.spellings(wanted.name));
            self.base.insert(wanted.name.into(), take_tensor(&mut found, &name, &wanted.shape, folder)?);
            others.remove(&name);
            self.stored_names.insert(wanted.name.into(), name);
        }
        if names.carries_other_tensors {
            self.carried = others;
        } else {
            let is_obsolete = |name: &String| OBSOLETE_BUFFERS.iter().any(|end| name.ends_with(end));
            self.unused = found.into_keys().filter(|name| !is_obsolete(name)).collect();
        }
        Ok(())
    }

    /// The name and the type that the base's files give to the tensor that a file view names, if there are files.
    pub fn as_stored(&self, tensor: &str) -> Option<(&str, Kind)> {
        Some((self.stored_names.get(tensor)?, self.base[tensor].kind))
    }

    pub fn carried_bytes(&self) -> u64 {
        self.carried.values().map(|tensor| tensor.bytes).sum()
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
                Init::LogOfUniform { min, max } => (min + (max - min) * key.uniform()).ln(),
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

/// The first of a tensor's `spellings` that the files have, or else the first of all.
fn name_in(found: &Tensors, mut spellings: Vec<String>) -> String {
    spellings.swap_remove(spellings.iter().position(|name| found.contains_key(name)).unwrap_or(0))
}

/// Moves a tensor out of `found`, and checks its shape and type.
fn take_tensor(found: &mut Tensors, name: &str, shape: &[usize], folder: &Path) -> Result<StoredTensor> {
    let refuse = |problem: String| Err(Error::input(folder.display(), format!("tensor {name} {problem}")));
    match found.remove(name) {
        Some(stored) if stored.shape != shape => {
            refuse(format!("has shape {:?}, but the config gives {shape:?}", stored.shape))
        }
        Some(stored) => Ok(stored),
        None => refuse("is missing from the weight files, or is not floating-point".into()),
    }
}

/// A tied embedding may be saved under its own name, under the head's, or under both.
fn merge_tied(found: &mut Tensors, embedding_name: String, head_name: &str, folder: &Path) -> Result<()> {
    let Some(head) = found.remove(head_name) else { return Ok(()) };
    let embedding = found.entry(embedding_name).or_insert_with(|| head.clone());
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
