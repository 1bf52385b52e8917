//! The names of the files and folders inside a checkpoint.

pub const MANIFEST_FILE: &str = "manifest.json";
pub const CONFIG_FILE: &str = "config.toml";
/// Holds the base model's config, tokenizer and other small files.
pub const BASE_FOLDER: &str = "base";
/// Where `checkpoint.export` puts a loadable model.
pub const MODEL_FOLDER: &str = "model";

pub fn shard_file(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}
