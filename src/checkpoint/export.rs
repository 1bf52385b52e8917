//! From any checkpoint to a Hugging Face model or a PEFT adapter, a band of one tensor at a time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use super::disk::{file_names, sync_folder};
use super::reader::Checkpoint;
use crate::comm::World;
use crate::config::{Config, Dtype, Init};
use crate::device::{TensorExt, host};
use crate::error::{Error, FileContext, Result};
use crate::files::{Staged, discard};
use crate::hub::weights::{BAND_ELEMENTS, safetensors};
use crate::hub::{ADAPTER_CONFIG, CONFIG, ModelFolder, Need};
use crate::mesh::Slice;
use crate::model::params::{FileTensor, Parameter, ParameterTable};
use crate::model::{InitialWeights, Model, base_hash, read_spec};
use crate::parallel::zero::State;
use crate::remote;

/// transformers' own default for the size of a shard, until version 5.
const MAX_FILE_BYTES: usize = 5_000_000_000;
const PARTIAL: &str = "partial";
const REPLACED: &str = "replaced";

/// Reads a slice of a parameter.
type Read<'a> = &'a dyn Fn(&Parameter, &Slice) -> Result<Tensor>;

/// The folder `to` appears whole or not at all, and replaces any that is there. `dtype` defaults to the base's.
pub fn export(checkpoint: &Checkpoint, to: &Path, merge: bool, dtype: Option<Dtype>) -> Result<()> {
    let to = std::path::absolute(to).in_file(to)?;
    let partial = hidden_sibling(&to, PARTIAL);
    let replaced = hidden_sibling(&to, REPLACED);
    remove_unfinished_export(&to);
    let publish = || {
        fs::create_dir_all(&partial).while_trying("create", &partial)?;
        write_folder(checkpoint, &partial, merge, dtype.unwrap_or(checkpoint.progress().provenance.base.dtype))?;
        sync_folder(&partial)?;
        if to.exists() {
            fs::rename(&to, &replaced).while_trying("replace", &to)?;
        }
        fs::rename(&partial, &to).inspect_err(|_| drop(fs::rename(&replaced, &to))).while_trying("write", &to)?;
        to.parent().map_or(Ok(()), sync_folder)
    };
    let result = publish();
    remove_unfinished_export(&to);
    result
}

fn hidden_sibling(folder: &Path, suffix: &str) -> PathBuf {
    folder.with_file_name(format!(".{}.{suffix}", folder.file_name().unwrap_or_default().display()))
}

/// Removes what an export to `to` leaves beside it if it is killed.
pub fn remove_unfinished_export(to: &Path) {
    discard(&hidden_sibling(to, PARTIAL));
    discard(&hidden_sibling(to, REPLACED));
}

fn write_folder(checkpoint: &Checkpoint, to: &Path, merge: bool, dtype: Dtype) -> Result<()> {
    let config = checkpoint.config()?;
    let side_files = checkpoint.side_files();
    let model = Model::new(read_spec(&side_files)?, checkpoint.progress().provenance.lora.clone());
    checkpoint.check_fits(&model)?;
    for name in file_names(&side_files.dir)?.into_iter().filter(|name| name != CONFIG) {
        let from = side_files.dir.join(&name);
        Staged::write(&to.join(name), &fs::read(&from).in_file(&from)?)?;
    }
    let table = &model.parameters;
    let trained = |parameter: &Parameter, slice: &Slice| read_trained(checkpoint, parameter, slice);
    match &model.lora {
        None if merge => return Err(Error::config("--merge", "this checkpoint has no LoRA adapter to merge")),
        None => write_model(to, table, dtype, MAX_FILE_BYTES, &trained)?,
        Some(_) if merge => {
            let base = open_base(checkpoint, &config, &model)?;
            let merged = |parameter: &Parameter, slice: &Slice| read_merged(checkpoint, &base, table, parameter, slice);
            write_model(to, table, dtype, MAX_FILE_BYTES, &merged)?;
        }
        Some(lora) => {
            let base = loadable_base(checkpoint, &config);
            let peft = lora.peft_config(&model.spec, &base, config.model.revision.as_deref());
            write_json(&to.join(ADAPTER_CONFIG), &peft)?;
            // An adapter gets no config.json, since transformers would then look for a whole model here.
            let tensors = FileTensor::holding(table.adapter());
            return write_file(&to.join("adapter_model.safetensors"), &tensors, dtype, &trained);
        }
    }
    write_json(&to.join(CONFIG), &with_dtype(side_files.config()?, dtype))
}

/// transformers cannot open a `scheme://` path, so such a base is named by the run's copy of it.
fn loadable_base(checkpoint: &Checkpoint, config: &Config) -> String {
    if remote::is_remote(&config.model.path) {
        checkpoint.progress().provenance.base.folder.display().to_string()
    } else {
        config.model.path.clone()
    }
}

fn open_base(checkpoint: &Checkpoint, config: &Config, model: &Model) -> Result<InitialWeights> {
    let recorded = &checkpoint.progress().provenance.base;
    let folder = match config.model.init {
        Init::Random => checkpoint.side_files(),
        Init::Pretrained if recorded.folder.is_dir() => ModelFolder { dir: recorded.folder.clone(), revision: None },
        Init::Pretrained => ModelFolder::fetch(&config.model.path, config.model.revision.as_deref(), Need::Weights)?,
    };
    let source = InitialWeights::open(
        &model.parameters,
        (config.model.init == Init::Pretrained).then_some(&folder.dir),
        None,
        config.train.seed,
    )?;
    if base_hash(&World::alone(), &folder, &source)? != recorded.hash {
        return Err(Error::input(&config.model.path, "is no longer the model that this adapter was trained on"));
    }
    Ok(source)
}

fn read_trained(checkpoint: &Checkpoint, parameter: &Parameter, slice: &Slice) -> Result<Tensor> {
    checkpoint.read_unchecked(&parameter.name, State::Weight, slice)
}

/// A slice of a base parameter, plus `scale B A` if it has an adapter.
fn read_merged(
    checkpoint: &Checkpoint,
    base: &InitialWeights,
    table: &ParameterTable,
    parameter: &Parameter,
    slice: &Slice,
) -> Result<Tensor> {
    let weight = base.read(parameter, slice)?;
    let Some(adapter) = table.adapter_of(&parameter.name) else { return Ok(weight) };
    let a = read_trained(checkpoint, &adapter.a, &Slice { rows: 0..adapter.rank(), columns: slice.columns.clone() })?;
    let b = read_trained(checkpoint, &adapter.b, &Slice { rows: slice.rows.clone(), columns: 0..adapter.rank() })?;
    Ok(weight.fp32() + b.mm(&a) * adapter.scale)
}

/// Sets the key in transformers 5's spelling, and in version 4's where the base has that.
fn with_dtype(mut config: Value, dtype: Dtype) -> Value {
    let name = match dtype {
        Dtype::Fp32 => "float32",
        Dtype::Bf16 => "bfloat16",
        Dtype::Fp16 => "float16",
    };
    config["dtype"] = json!(name);
    if let Some(old_spelling) = config.get_mut("torch_dtype") {
        *old_spelling = json!(name);
    }
    config
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    Staged::write(path, format!("{value:#}\n").as_bytes())
}

/// Writes the base model's tensors, in as many files as it takes to keep each within `max_file_bytes`.
fn write_model(folder: &Path, table: &ParameterTable, dtype: Dtype, max_file_bytes: usize, read: Read) -> Result<()> {
    let mut files: Vec<Vec<FileTensor>> = Vec::new();
    let mut last_file_bytes = 0;
    let mut total_bytes = 0;
    for tensor in FileTensor::holding(table.base()) {
        let bytes = tensor.elements() * dtype.kind().elt_size_in_bytes();
        if files.is_empty() || last_file_bytes + bytes > max_file_bytes {
            files.push(Vec::new());
            last_file_bytes = 0;
        }
        files.last_mut().expect("there is a file").push(tensor);
        last_file_bytes += bytes;
        total_bytes += bytes;
    }
    if let [only] = &files[..] {
        return write_file(&folder.join("model.safetensors"), only, dtype, read);
    }
    let mut weight_map = Map::new();
    for (index, tensors) in files.iter().enumerate() {
        let name = format!("model-{:05}-of-{:05}.safetensors", index + 1, files.len());
        write_file(&folder.join(&name), tensors, dtype, read)?;
        weight_map.extend(tensors.iter().map(|tensor| (tensor.name.to_owned(), json!(name))));
    }
    let index = json!({"metadata": {"total_size": total_bytes}, "weight_map": weight_map});
    write_json(&folder.join("model.safetensors.index.json"), &index)
}

fn write_file(path: &Path, tensors: &[FileTensor], dtype: Dtype, read: Read) -> Result<()> {
    let mut file = File::create(path).while_trying("write", path)?;
    let shapes = tensors.iter().map(|tensor| (tensor.name.to_owned(), tensor.shape.clone()));
    file.write_all(&safetensors::header(shapes, dtype.kind())).while_trying("write", path)?;
    for tensor in tensors {
        for band in Slice::whole(&tensor.shape).bands(BAND_ELEMENTS) {
            let values = tensor.read(&band, read)?.to_kind(dtype.kind());
            if values.isfinite().all().to_kind(Kind::Int64).int64_value(&[]) == 0 {
                return Err(Error::Failed(format!(
                    "tensor {} is not finite in {dtype}; a wider output.dtype may hold it",
                    tensor.name
                )));
            }
            file.write_all(host::bytes(&values)).while_trying("write", path)?;
        }
    }
    file.sync_all().while_trying("write", path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::weights::open_model;
    use crate::model::params::FileView;
    use crate::model::testing::toy;

    #[test]
    fn a_model_reads_back_from_several_files_in_its_own_layout() {
        // The first MLP's two inputs are stored as one transposed tensor.
        let mut spec = toy("qwen2");
        for (name, range_in_group) in [("gate_proj", 0..20), ("up_proj", 20..40)] {
            let view =
                FileView { tensor: "gate_up".into(), alias: None, is_transposed: true, group_size: 40, range_in_group };
            spec.file_views.insert(format!("model.layers.0.mlp.{name}.weight"), view);
        }
        let table = Model::new(spec, None).parameters;
        let folder = tempfile::tempdir().unwrap();
        let random = InitialWeights::open(&table, None, None, 1).unwrap();
        write_model(folder.path(), &table, Dtype::Bf16, 8000, &|parameter, slice| random.read(parameter, slice))
            .unwrap();
        assert!(file_names(folder.path()).unwrap().len() > 3);
        assert_eq!(open_model(folder.path()).unwrap()["gate_up"].shape, [12, 40]);

        let stored = InitialWeights::open(&table, Some(folder.path()), None, 2).unwrap();
        for parameter in table.base() {
            let Slice { rows, columns } = Slice::whole(&parameter.shape);
            let corner = Slice { rows: rows.end / 2..rows.end, columns: 1..columns.end - 1 };
            let written = random.read(parameter, &corner).unwrap().to_kind(Kind::BFloat16);
            assert!(stored.read(parameter, &corner).unwrap().fp32().equal(&written.fp32()));
        }
    }
}
