//! What each file of a model is for, and which files a model's weights are in.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use super::{CONFIG, TOKENIZER_CONFIG, read_object};
use crate::error::{Error, Result};

pub const TEMPLATE_FILE: &str = "chat_template.jinja";
pub const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
pub const NAMED_TEMPLATES_DIR: &str = "additional_chat_templates";
/// Their order goes into a tokenizer's identity, and so into the data cache's keys.
pub const TOKENIZER_FILES: [&str; 6] =
    ["tokenizer.json", "vocab.json", "merges.txt", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"];
pub const MODEL_WEIGHTS: WeightNames = WeightNames { safetensors: "model.safetensors", pytorch: "pytorch_model.bin" };
pub const ADAPTER_WEIGHTS: WeightNames =
    WeightNames { safetensors: "adapter_model.safetensors", pytorch: "adapter_model.bin" };

const INDEX_SUFFIX: &str = ".index.json";
const MAX_SIDE_FILE_BYTES: u64 = 4 << 20;
const BULK_EXTENSIONS: &str = "safetensors bin pt pth ckpt distcp h5 hdf5 msgpack onnx onnx_data gguf ggml ot tflite \
                               npy npz pkl jsonl csv parquet arrow zip tar gz log out";
const LEFTOVER_NAMES: &str = "trainer_state.json training_args.json adapter_config.json manifest.json latest \
                              zero_to_fp32.py validation.json";

/// The name of a weights file in each format. Sharded weights have an index instead, named `NAME.index.json`.
pub struct WeightNames {
    pub safetensors: &'static str,
    pub pytorch: &'static str,
}

impl WeightNames {
    /// The weights file or index to start from: the first that exists, in transformers' order of preference.
    pub fn entry_file(&self, exists: impl Fn(&str) -> bool) -> Option<String> {
        self.candidates().find(|name| exists(name))
    }

    fn candidates(&self) -> impl Iterator<Item = String> {
        [self.safetensors, self.pytorch].into_iter().flat_map(|name| [name.to_owned(), format!("{name}{INDEX_SUFFIX}")])
    }
}

/// Whether the token ids that the model gets depend on this file.
pub fn affects_tokens(name: &str) -> bool {
    TOKENIZER_FILES.contains(&name) || name == TEMPLATE_FILE || is_named_template(name)
}

pub fn is_named_template(name: &str) -> bool {
    name.split_once('/').is_some_and(|(dir, file)| dir == NAMED_TEMPLATES_DIR && file.ends_with(".jinja"))
}

/// Whether a fine-tuned model inherits this file of its base. It inherits all but weights, large files, data, logs and
/// a trainer's leftovers.
pub fn is_side_file(name: &str, size: u64) -> bool {
    if name == CONFIG || affects_tokens(name) || name.starts_with("tokenizer.model") || name == "tekken.json" {
        return true;
    }
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    let is_bulk = size > MAX_SIDE_FILE_BYTES || BULK_EXTENSIONS.split_whitespace().any(|bulk| bulk == extension);
    let is_leftover = LEFTOVER_NAMES.split_whitespace().any(|leftover| leftover == name)
        || name.ends_with("_results.json")
        || name.starts_with("events.out.");
    !(is_bulk || is_leftover || name.starts_with('.') || name.contains('/') || name.ends_with(INDEX_SUFFIX))
}

/// Whether a name from a server or a user stays inside the folder that it is joined to.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A clone made without Git LFS has a line of text in place of each large file.
pub fn refuse_lfs_pointer(path: &Path) -> Result<()> {
    const POINTER: &[u8] = b"version https://git-lfs";
    let mut start = [0; POINTER.len()];
    if File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == POINTER {
        return Err(Error::input(path.display(), "is only a Git LFS pointer; run `git lfs pull` in its folder"));
    }
    Ok(())
}

/// The shards that `entry` lists if it is an index, and otherwise `entry` itself.
pub fn weight_files(dir: &Path, entry: &str) -> Result<BTreeSet<String>> {
    if !entry.ends_with(INDEX_SUFFIX) {
        return Ok([entry.into()].into());
    }
    let path = dir.join(entry);
    let index = read_object(&path)?;
    let malformed = || Error::input(path.display(), "weight_map must map tensors to the names of files");
    let weight_map = index.get("weight_map").and_then(|map| map.as_object()).ok_or_else(malformed)?;
    weight_map.values().map(|name| name.as_str().map(str::to_owned).ok_or_else(malformed)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn side_files_exclude_weights_large_files_and_trainer_leftovers() {
        for name in ["LICENSE", "README.md", "generation_config.json", "additional_chat_templates/tool_use.jinja"] {
            assert!(is_side_file(name, 100), "{name}");
        }
        let others =
            ["training_args.bin", "trainer_state.json", "all_results.json", "onnx/config.json", ".gitattributes"];
        for name in MODEL_WEIGHTS.candidates().chain(others.map(String::from)) {
            assert!(!is_side_file(&name, 100), "{name}");
        }
        assert!(is_side_file("tokenizer.json", 30 << 20) && !is_side_file("paper.pdf", 30 << 20));
    }
}
