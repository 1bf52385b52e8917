//! Settings that families with otherwise different configs read alike.

use crate::error::Result;
use crate::model::hf_config::{HfConfig, MAX_HEAD_DIM, MAX_HEADS};
use crate::model::params::Heads;
use crate::ops::activation::Activation;

pub fn read_activation(config: HfConfig, key: &str, default: &str) -> Result<Activation> {
    match config.or(key, default.to_owned())?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "relu" => Ok(Activation::Relu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        other => Err(config.refuse(key, format!("{other:?} is not supported"))),
    }
}

/// The heads of a family in which they divide the hidden size, and each has its own keys. `key` has their count.
pub fn equal_heads(config: HfConfig, key: &str, default: usize, hidden: usize) -> Result<Heads> {
    let count = config.size(key, default, MAX_HEADS)?;
    if !hidden.is_multiple_of(count) {
        return Err(config.refuse(key, "must divide the hidden size"));
    }
    let dim = config.at_most(&format!("hidden_size / {key}"), hidden / count, MAX_HEAD_DIM)?;
    Ok(Heads { query: count, kv: count, dim })
}
