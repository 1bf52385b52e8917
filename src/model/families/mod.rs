//! A family is a function from its `config.json` to a [`ModelSpec`]. An absent key takes transformers' default.

mod llama;
mod opt;
mod rope;
#[cfg(test)]
mod tests;

use super::hf_config::{HfConfig, MAX_POSITIONS};
use super::params::Parameter;
use super::spec::{LayerSpec, ModelSpec};
use crate::error::Result;
use crate::hub::{CONFIG, ModelFolder};

type Family = fn(HfConfig) -> Result<ModelSpec>;

/// Each `model_type`, with its family.
const FAMILIES: [(&str, Family); 5] = [
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("opt", opt::opt),
];
/// Sizes that are each within their bound may still multiply to more than the counts of bytes and FLOPs can hold.
const MAX_PARAMETERS: usize = 10_000_000_000_000;

/// Reads the spec of the model in `folder`.
pub fn read_spec(folder: &ModelFolder) -> Result<ModelSpec> {
    spec_from_config(HfConfig { file: &folder.dir.join(CONFIG), json: &folder.config()? })
}

pub fn spec_from_config(config: HfConfig) -> Result<ModelSpec> {
    let model_type: String = config.required("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(config.refuse("model_type", format!("{model_type:?} is not supported; these are: {known}")));
    };
    if config.table("quantization_config")?.is_some() {
        return Err(config.refuse(
            "quantization_config",
            "quantised weights cannot be trained; use the model that they were made from",
        ));
    }
    let spec = family(config)?;
    check(config, &spec)?;
    Ok(spec)
}

/// The checks that every family needs.
fn check(config: HfConfig, spec: &ModelSpec) -> Result<()> {
    for attention in spec.layers.iter().filter_map(LayerSpec::attention) {
        if !attention.heads.query.is_multiple_of(attention.heads.kv) {
            return Err(config.refuse("num_key_value_heads", "must divide num_attention_heads"));
        }
        if let Some(window) = attention.window {
            config.in_bounds("sliding_window", window, MAX_POSITIONS)?;
        }
    }
    let parameters: usize = spec.parameters().iter().map(Parameter::elements).sum();
    if parameters > MAX_PARAMETERS {
        let problem = format!(
            "with hidden_size, num_attention_heads, head_dim, intermediate_size (or ffn_dim), vocab_size and any \
             table of positions, it makes {parameters} parameters, and the limit is {MAX_PARAMETERS}"
        );
        return Err(config.refuse("num_hidden_layers", problem));
    }
    Ok(())
}
