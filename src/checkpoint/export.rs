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
use crate::model::{Architecture, Lora, Model, Piece, Source, base_hash};
use crate::parallel::zero::State;
use crate::remote;

/// transformers' own default for the size of a shard, until version 5.
const MAX_FILE_BYTES: usize = 5_000_000_000;
const PARTIAL: &str = "partial";
const REPLACED: &str = "replaced";

type Read<'a> = &'a dyn Fn(&Piece, &Slice) -> Result<Tensor>;

/// The folder `to` appears whole or not at all, and replaces any that is there. `dtype` defaults to the base's.
pub fn export(checkpoint: &Checkpoint, to: &Path, merge: bool, dtype: Option<Dtype>) -> Result<()> {
    let to = std::path::absolute(to).in_file(to)?;
    let (partial, replaced) = (hidden_sibling(&to, PARTIAL), hidden_sibling(&to, REPLACED));
    remove_unfinished_export(&to);
    let publish = || {
        fs::create_dir_all(&partial).while_trying("create", &partial)?;
        write_folder(checkpoint, &partial, merge, dtype.unwrap_or(checkpoint.progress().setting.base.dtype))?;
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
    let (config, side_files) = (checkpoint.config()?, checkpoint.side_files());
    let model = Model {
        architecture: Architecture::read(&side_files, None)?,
        lora: checkpoint.progress().setting.lora.clone(),
    };
    checkpoint.check_fits(&model)?;
    for name in file_names(&side_files.dir)?.into_iter().filter(|name| name != CONFIG) {
        let from = side_files.dir.join(&name);
        Staged::write(&to.join(name), &fs::read(&from).in_file(&from)?)?;
    }
    let trained = |piece: &Piece, slice: &Slice| checkpoint.read_unchecked(&piece.name, State::Weight, slice);
    match &model.lora {
        None if merge => return Err(Error::config("--merge", "this checkpoint has no LoRA adapter to merge")),
        None => write_model(to, &model.base_tensors(), dtype, &trained)?,
        Some(lora) if merge => {
            let base = open_base(checkpoint, &config, &model)?;
            write_model(to, &model.base_tensors(), dtype, &|piece, slice| {
                merged(checkpoint, &base, lora, piece, slice)
            })?;
        }
        Some(lora) => {
            // With a config.json beside it, transformers would look for a whole model here.
            let base = loadable_base(checkpoint, &config);
            let peft = lora.peft_config(&model.architecture, &base, config.model.revision.as_deref());
            write_json(&to.join(ADAPTER_CONFIG), &peft)?;
            return write_file(&to.join("adapter_model.safetensors"), &model.trained_tensors(), dtype, &trained);
        }
    }
    write_json(&to.join(CONFIG), &with_dtype(side_files.config()?, dtype))
}

/// transformers cannot open a `scheme://` path, so such a base is named by the run's copy of it.
fn loadable_base(checkpoint: &Checkpoint, config: &Config) -> String {
    if remote::is_remote(&config.model.path) {
        checkpoint.progress().setting.base.folder.display().to_string()
    } else {
        config.model.path.clone()
    }
}

fn open_base(checkpoint: &Checkpoint, config: &Config, model: &Model) -> Result<Source> {
    let recorded = &checkpoint.progress().setting.base;
    let folder = match config.model.init {
        Init::Random => checkpoint.side_files(),
        Init::Pretrained if recorded.folder.is_dir() => ModelFolder { dir: recorded.folder.clone(), revision: None },
        Init::Pretrained => ModelFolder::fetch(&config.model.path, config.model.revision.as_deref(), Need::Weights)?,
    };
    let source =
        Source::open(model, (config.model.init == Init::Pretrained).then_some(&folder.dir), None, config.train.seed)?;
    if base_hash(&World::alone(), &folder, &source)? != recorded.hash {
        return Err(Error::input(&config.model.path, "is no longer the model that this adapter was trained on"));
    }
    Ok(source)
}

/// Whole rows of a base tensor, plus its adapter's `scale B A`.
fn merged(checkpoint: &Checkpoint, base: &Source, lora: &Lora, piece: &Piece, band: &Slice) -> Result<Tensor> {
    let weight = base.read(piece, band)?;
    let Some(module) = piece.name.strip_suffix(".weight").filter(|module| lora.modules.contains(*module)) else {
        return Ok(weight);
    };
    let [down, up] = Lora::tensor_names(module);
    let down = checkpoint.read_unchecked(
        &down,
        State::Weight,
        &Slice { rows: 0..lora.rank, columns: band.columns.clone() },
    )?;
    let up =
        checkpoint.read_unchecked(&up, State::Weight, &Slice { rows: band.rows.clone(), columns: 0..lora.rank })?;
    Ok(weight.fp32() + up.mm(&down) * lora.scale())
}

/// Sets the key in transformers 5's spelling, and in version 4's where the base has that.
fn with_dtype(mut config: Value, dtype: Dtype) -> Value {
    let name = match dtype {
        Dtype::Fp32 => "float32",
        Dtype::Bf16 => "bfloat16",
        Dtype::Fp16 => "float16",
    };
    config["dtype"] = json!(name);
    config.get_mut("torch_dtype").into_iter().for_each(|old| *old = json!(name));
    config
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    Staged::write(path, format!("{value:#}\n").as_bytes())
}

fn write_model(folder: &Path, tensors: &[Piece], dtype: Dtype, read: Read) -> Result<()> {
    write_shards(folder, tensors, dtype, MAX_FILE_BYTES, read)
}

fn write_shards(folder: &Path, tensors: &[Piece], dtype: Dtype, max_bytes: usize, read: Read) -> Result<()> {
    let bytes = |piece: &Piece| piece.slice.len() * dtype.kind().elt_size_in_bytes();
    let mut files = vec![Vec::new()];
    for piece in tensors {
        let filled: usize = files[files.len() - 1].iter().map(bytes).sum();
        if filled > 0 && filled + bytes(piece) > max_bytes {
            files.push(Vec::new());
        }
        files.last_mut().expect("there is a file").push(piece.clone());
    }
    if files.len() == 1 {
        return write_file(&folder.join("model.safetensors"), tensors, dtype, read);
    }
    let mut weight_map = Map::new();
    for (index, tensors) in files.iter().enumerate() {
        let name = format!("model-{:05}-of-{:05}.safetensors", index + 1, files.len());
        write_file(&folder.join(&name), tensors, dtype, read)?;
        weight_map.extend(tensors.iter().map(|piece| (piece.name.clone(), json!(name))));
    }
    let index = json!({"metadata": {"total_size": tensors.iter().map(bytes).sum::<usize>()}, "weight_map": weight_map});
    write_json(&folder.join("model.safetensors.index.json"), &index)
}

fn write_file(path: &Path, tensors: &[Piece], dtype: Dtype, read: Read) -> Result<()> {
    let mut file = File::create(path).while_trying("write", path)?;
    let header =
        safetensors::header(tensors.iter().map(|piece| (piece.name.clone(), piece.shape.clone())), dtype.kind());
    file.write_all(&header).while_trying("write", path)?;
    for piece in tensors {
        for band in piece.slice.bands(BAND_ELEMENTS) {
            let values = read(piece, &band)?.to_kind(dtype.kind());
            if values.isfinite().all().to_kind(Kind::Int64).int64_value(&[]) == 0 {
                return Err(Error::Failed(format!(
                    "tensor {} is not finite in {dtype}; a wider output.dtype may hold it",
                    piece.name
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
    use crate::model::toy;

    #[test]
    fn a_model_too_large_for_one_file_reads_back_from_its_shards() {
        let (model, folder) = (Model { architecture: toy("qwen2"), lora: None }, tempfile::tempdir().unwrap());
        let random = Source::open(&model, None, None, 1).unwrap();
        write_shards(folder.path(), &model.base_tensors(), Dtype::Bf16, 8000, &|piece, slice| {
            random.read(piece, slice)
        })
        .unwrap();
        assert!(file_names(folder.path()).unwrap().len() > 3);
        let stored = Source::open(&model, Some(folder.path()), None, 2).unwrap();
        for piece in model.base_tensors() {
            let corner =
                Slice { rows: piece.slice.rows.end / 2..piece.slice.rows.end, columns: 1..piece.slice.columns.end - 1 };
            assert!(
                stored
                    .read(&piece, &corner)
                    .unwrap()
                    .equal(&random.read(&piece, &corner).unwrap().to_kind(Kind::BFloat16))
            );
        }
    }
}
