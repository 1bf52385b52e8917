//! Where a run's first weights come from: the base's files, an adapter's, or the seed.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use safetensors::Dtype;
use tch::{Kind, Tensor};

use super::lora::adapter_spellings;
use super::params::{FileTensor, FileView, Init, Parameter, ParameterTable, Role, Stacking};
use super::spec::{ExpertFiles, FileNames};
use crate::device::TensorExt;
use crate::error::{Error, Result};
use crate::hub::weights::mxfp4::{self, Mxfp4};
use crate::hub::weights::{self, BAND_ELEMENTS, RawTensor, RawTensors, StoredTensor, Tensors};
use crate::mesh::Slice;
use crate::random::Key;

/// Older files hold these constants, which transformers now computes.
const OBSOLETE_BUFFERS: [&str; 4] = ["inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"];

#[derive(Default)]
pub struct InitialWeights {
    /// Keyed by the names in the parameters' file views, as is `adapter`. A packed tensor is two entries here.
    base: Tensors,
    adapter: Tensors,
    pub expert_files: ExpertFiles,
    /// By the parameters' names, the views that differ from their own because of `expert_files`.
    views: HashMap<String, FileView>,
    /// The adapter's tensor that was read last, with its name. Each expert's B lies scattered over all of one.
    last_factors: RefCell<Option<(String, Tensor)>>,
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
        self.expert_files = detect_expert_files(table, names, &found);
        let parameters = Vec::from_iter(table.base().map(|parameter| names.as_stored(parameter, self.expert_files)));
        for (stored, _) in parameters.iter().zip(table.base()).filter(|(stored, own)| stored.file != own.file) {
            self.views.insert(stored.name.clone(), stored.file.clone());
        }
        for wanted in FileTensor::holding(parameters.iter()) {
            let name = name_in(&found, names.spellings(wanted.name));
            if names.may_be_mxfp4 && !found.contains_key(&name) && self.take_packed(&mut others, &wanted, folder)? {
                continue;
            }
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

    /// Takes the two tensors that stand for `wanted` in MXFP4, and returns whether the files have them.
    fn take_packed(&mut self, others: &mut RawTensors, wanted: &FileTensor, folder: &Path) -> Result<bool> {
        let names = mxfp4::names(wanted.name);
        let Some(shapes) = mxfp4::shapes(&wanted.shape).filter(|_| others.contains_key(&names[0])) else {
            return Ok(false);
        };
        for (name, shape) in names.into_iter().zip(shapes) {
            let is_as_expected = |tensor: &RawTensor| tensor.dtype == Dtype::U8 && tensor.shape == shape;
            let Some(tensor) = others.remove(&name).filter(is_as_expected) else {
                let problem =
                    format!("tensor {name} is missing, or is not the bytes of shape {shape:?} that MXFP4 needs");
                return Err(Error::input(folder.display(), problem));
            };
            self.base.insert(name, tensor.read_as(Kind::Uint8));
        }
        Ok(true)
    }

    /// The name and the type that the base's files give to the tensor that a file view names, if there are files.
    pub fn as_stored(&self, tensor: &str) -> Option<(&str, Kind)> {
        Some((self.stored_names.get(tensor)?, self.base[tensor].kind))
    }

    pub fn carried_bytes(&self) -> u64 {
        self.carried.values().map(|tensor| tensor.bytes).sum()
    }

    fn view_of<'a>(&'a self, parameter: &'a Parameter) -> &'a FileView {
        self.views.get(&parameter.name).unwrap_or(&parameter.file)
    }

    /// The tensors that `parameter` is read from: none, one, or the blocks and the scales of a packed one.
    fn stored(&self, parameter: &Parameter) -> Vec<&StoredTensor> {
        let tensor = &self.view_of(parameter).tensor;
        match self.base.get(tensor).or_else(|| self.adapter.get(tensor)) {
            Some(stored) => vec![stored],
            None => mxfp4::names(tensor).iter().filter_map(|name| self.base.get(name)).collect(),
        }
    }

    /// Whether `parameter` comes from a file, and not from the seed.
    pub fn is_stored(&self, parameter: &Parameter) -> bool {
        !self.stored(parameter).is_empty()
    }

    /// The files that `parameters` are read from.
    pub fn files_of<'a>(&self, parameters: impl Iterator<Item = &'a Parameter>) -> Vec<PathBuf> {
        let parts = parameters.flat_map(|parameter| self.stored(parameter)).flat_map(|stored| &stored.parts);
        BTreeSet::from_iter(parts.map(|part| &part.file)).into_iter().cloned().collect()
    }

    /// A slice of a parameter, as `[rows, columns]` on the CPU.
    pub fn read(&self, parameter: &Parameter, slice: &Slice) -> Result<Tensor> {
        let view = self.view_of(parameter);
        let read_with =
            |read_file: &dyn Fn(&Slice) -> Result<Tensor>| view.read_parameter(&parameter.shape, slice, read_file);
        let is_scattered = view.slot.is_some_and(|slot| slot.stacking == Stacking::InterleavedColumns);
        match self.stored(parameter)[..] {
            [] => Ok(self.draw(parameter, slice)),
            [factors] if is_scattered => {
                let whole = self.whole_factors(&view.tensor, factors)?;
                read_with(&|part| Ok(whole.rows(part.rows.clone()).columns(part.columns.clone())))
            }
            [stored] => read_with(&|part| stored.read(part)),
            [blocks, scales, ..] => read_with(&|part| Mxfp4 { blocks, scales }.read(part)),
        }
    }

    fn whole_factors(&self, name: &str, stored: &StoredTensor) -> Result<Tensor> {
        let values = match self.last_factors.take() {
            Some((last, values)) if last == name => values,
            _ => stored.read(&Slice::whole(&stored.shape))?,
        };
        self.last_factors.replace(Some((name.into(), values.shallow_clone())));
        Ok(values)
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

    /// The type of the base's largest tensor that is not packed, if it has files.
    pub fn base_kind(&self) -> Option<Kind> {
        let floating_point = self.base.values().filter(|stored| stored.kind != Kind::Uint8);
        floating_point.max_by_key(|stored| stored.shape.iter().product::<usize>()).map(|stored| stored.kind)
    }

    /// Empty for a base that is drawn from the seed.
    pub(super) fn base(&self) -> &Tensors {
        &self.base
    }
}

/// Goes by the first mixture's router and first expert. If no layout has those, the usual one is left to say what is
/// missing.
fn detect_expert_files(table: &ParameterTable, names: &FileNames, found: &Tensors) -> ExpertFiles {
    let Some(first) = table.base().find(|parameter| parameter.expert.is_some()) else { return ExpertFiles::default() };
    let is_found = |parameter: &Parameter, layout: ExpertFiles| {
        names.spellings(&names.as_stored(parameter, layout).file.tensor).iter().any(|name| found.contains_key(name))
    };
    let router = table.base().find(|parameter| parameter.role == Role::Router);
    let has_both =
        |&layout: &ExpertFiles| is_found(first, layout) && router.is_none_or(|router| is_found(router, layout));
    ExpertFiles::ALL.into_iter().find(has_both).unwrap_or_default()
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
