//! Llama, and the families that differ from it in a few fields.

use std::collections::HashMap;

use serde_json::json;

use super::rope::read_rope;
use crate::error::Result;
use crate::model::hf_config::{
    HfConfig, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCABULARY,
};
use crate::model::params::{Heads, Partition};
use crate::model::spec::{
    AttentionSpec, BranchSpec, EmbeddingSpec, HeadSpec, LayerSpec, MlpSpec, ModelSpec, NormPlace, NormSpec,
    ProjectionSpec, QkNorms, SublayerSpec,
};
use crate::ops::activation::Activation;
use crate::ops::norm::NormKind;

/// transformers' defaults for the keys that a config leaves out.
struct Defaults {
    vocab_size: usize,
    mlp_width: usize,
    max_positions: usize,
    /// `None` means as many as there are query heads.
    kv_heads: Option<usize>,
    /// `None` means the hidden size divided by the heads.
    head_dim: Option<usize>,
}

const LLAMA: Defaults =
    Defaults { vocab_size: 32_000, mlp_width: 11_008, max_positions: 2048, kv_heads: None, head_dim: None };
const MISTRAL: Defaults = Defaults { mlp_width: 14_336, max_positions: 131_072, kv_heads: Some(8), ..LLAMA };
const QWEN2: Defaults =
    Defaults { vocab_size: 151_936, mlp_width: 22_016, max_positions: 32_768, kv_heads: Some(32), ..LLAMA };
const QWEN3: Defaults = Defaults { head_dim: Some(128), ..QWEN2 };

/// How a family's layers differ from the first Llama's.
#[derive(Default)]
struct Variant {
    has_qkv_biases: bool,
    has_output_bias: bool,
    has_mlp_biases: bool,
    has_qk_norms: bool,
    /// Each layer's attention window. It is empty if no layer has one.
    windows: Vec<Option<usize>>,
}

pub fn llama(config: HfConfig) -> Result<ModelSpec> {
    let variant = Variant { has_mlp_biases: config.or("mlp_bias", false)?, ..attention_biases(config)? };
    decoder(config, LLAMA, variant)
}

pub fn mistral(config: HfConfig) -> Result<ModelSpec> {
    // With this key transformers would load the model as another type, Ministral.
    config.only("layer_types", &[])?;
    let windows = vec![config.nullable("sliding_window", 4096)?; layer_count(config)?];
    decoder(config, MISTRAL, Variant { windows, ..Variant::default() })
}

pub fn qwen2(config: HfConfig) -> Result<ModelSpec> {
    decoder(config, QWEN2, Variant { has_qkv_biases: true, windows: qwen_windows(config)?, ..Variant::default() })
}

pub fn qwen3(config: HfConfig) -> Result<ModelSpec> {
    decoder(config, QWEN3, Variant { has_qk_norms: true, windows: qwen_windows(config)?, ..attention_biases(config)? })
}

fn decoder(config: HfConfig, defaults: Defaults, variant: Variant) -> Result<ModelSpec> {
    config.only("hidden_act", &[json!("silu"), json!("swish")])?;
    let vocab_size = config.size("vocab_size", defaults.vocab_size, MAX_VOCABULARY)?;
    let hidden = config.size("hidden_size", 4096, MAX_HIDDEN)?;
    let heads = read_heads(config, &defaults, hidden)?;
    let mlp_width = Partition::Even(config.size("intermediate_size", defaults.mlp_width, MAX_MLP_WIDTH)?);
    let max_positions = config.size("max_position_embeddings", defaults.max_positions, MAX_POSITIONS)?;
    let scaled_rope = read_rope(config, heads.dim, max_positions)?;
    let eps = config.rate("rms_norm_eps", 1e-6)?;
    let attention_dropout = config.rate("attention_dropout", 0.0)?;

    let norm = |module: String, width: usize| NormSpec { module, width, kind: NormKind::Rms, eps };
    let layer = |index: usize| {
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let mut attention = AttentionSpec::new(name("self_attn"), "o_proj", hidden, heads, variant.has_qkv_biases);
        attention.output.has_bias = variant.has_output_bias;
        attention.rope = Some(0);
        attention.window = variant.windows.get(index).copied().flatten();
        attention.dropout = attention_dropout;
        attention.qk_norms = variant.has_qk_norms.then(|| QkNorms {
            query: norm(name("self_attn.q_norm"), heads.dim),
            key: norm(name("self_attn.k_norm"), heads.dim),
        });
        let mlp_input =
            |module| ProjectionSpec::column_parallel(name(module), hidden, mlp_width, variant.has_mlp_biases);
        let mlp = MlpSpec {
            inputs: vec![mlp_input("mlp.gate_proj"), mlp_input("mlp.up_proj")],
            activation: Activation::SwiGlu,
            output: ProjectionSpec::row_parallel(name("mlp.down_proj"), mlp_width, hidden, variant.has_mlp_biases),
        };
        let sublayer = |norm_name: &str, branch: BranchSpec| SublayerSpec {
            norm: norm(name(norm_name), hidden),
            norm_place: NormPlace::Pre,
            branch,
            dropout: None,
        };
        LayerSpec {
            mixer: sublayer("input_layernorm", BranchSpec::Attention(Box::new(attention))),
            feed_forward: sublayer("post_attention_layernorm", BranchSpec::Mlp(mlp)),
        }
    };
    Ok(ModelSpec {
        hidden,
        max_positions: scaled_rope.max_positions,
        embedding: EmbeddingSpec {
            module: "model.embed_tokens".into(),
            vocab_size,
            width: hidden,
            padding_token: config.padding_token(None, vocab_size)?,
            projection: None,
            positions: None,
        },
        layers: (0..layer_count(config)?).map(layer).collect(),
        head: HeadSpec {
            norm: Some(norm("model.norm".into(), hidden)),
            projection: None,
            module: "lm_head".into(),
            is_tied: config.or("tie_word_embeddings", false)?,
        },
        ropes: vec![scaled_rope.rope],
        init_std: config.or("initializer_range", 0.02)?,
        file_views: HashMap::new(),
    })
}

fn layer_count(config: HfConfig) -> Result<usize> {
    config.size("num_hidden_layers", 32, MAX_LAYERS)
}

fn read_heads(config: HfConfig, defaults: &Defaults, hidden: usize) -> Result<Heads> {
    let query = config.size("num_attention_heads", 32, MAX_HEADS)?;
    // A family's default applies only to an absent key. A null always means as many as there are query heads.
    let is_absent = config.json.get("num_key_value_heads").is_none();
    let default_kv = if is_absent { defaults.kv_heads.unwrap_or(query) } else { query };
    Ok(Heads {
        query,
        dim: config.size("head_dim", defaults.head_dim.unwrap_or(hidden / query), MAX_HEAD_DIM)?,
        kv: config.size("num_key_value_heads", default_kv, MAX_HEADS)?,
    })
}

fn attention_biases(config: HfConfig) -> Result<Variant> {
    let has_biases = config.or("attention_bias", false)?;
    Ok(Variant { has_qkv_biases: has_biases, has_output_bias: has_biases, ..Variant::default() })
}

fn qwen_windows(config: HfConfig) -> Result<Vec<Option<usize>>> {
    let layers = layer_count(config)?;
    let window = if config.or("use_sliding_window", false)? { config.nullable("sliding_window", 4096)? } else { None };
    let first_windowed = config.at_most("max_window_layers", config.or("max_window_layers", 28)?, MAX_LAYERS)?;
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| if layer >= first_windowed { window } else { None }).collect());
    };
    let window_of = |layer: usize| match types.get(layer).map(String::as_str) {
        Some("full_attention") => Ok(None),
        Some("sliding_attention") if window.is_some() => Ok(window),
        other => Err(config.refuse(
            "layer_types",
            format!("layer {layer} is {}, which this config cannot have", other.unwrap_or("missing")),
        )),
    };
    (0..layers).map(window_of).collect()
}
