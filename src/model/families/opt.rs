//! OPT and Galactica.

use std::collections::HashMap;

use serde_json::json;

use crate::error::Result;
use crate::model::hf_config::{
    HfConfig, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCABULARY,
};
use crate::model::params::{Heads, Partition};
use crate::model::spec::{
    AttentionSpec, BranchSpec, EmbeddingSpec, HeadSpec, LayerSpec, LearnedPositions, MlpSpec, ModelSpec, NormPlace,
    NormSpec, ProjectionSpec, SublayerSpec,
};
use crate::ops::activation::Activation;
use crate::ops::norm::NormKind;

/// OPT's table of positions starts with two rows that no position uses.
const POSITION_OFFSET: usize = 2;

pub fn opt(config: HfConfig) -> Result<ModelSpec> {
    config.only("activation_function", &[json!("relu"), json!("gelu")])?;
    config.only("layerdrop", &[json!(0)])?;
    config.only("layer_norm_elementwise_affine", &[json!(true)])?;
    let vocab_size = config.size("vocab_size", 50_272, MAX_VOCABULARY)?;
    let layer_count = config.size("num_hidden_layers", 12, MAX_LAYERS)?;
    let hidden = config.size("hidden_size", 768, MAX_HIDDEN)?;
    let heads = read_heads(config, hidden)?;
    let embedding_width = config.size("word_embed_proj_dim", hidden, MAX_HIDDEN)?;
    let mlp_width = Partition::Even(config.size("ffn_dim", 3072, MAX_MLP_WIDTH)?);
    let max_positions = config.size("max_position_embeddings", 2048, MAX_POSITIONS)?;
    let is_pre_norm = config.or("do_layer_norm_before", true)?;
    let has_final_norm = is_pre_norm && !config.or("_remove_final_layer_norm", false)?;
    let has_biases = config.or("enable_bias", true)?;
    let activation = if config.json["activation_function"] == "gelu" { Activation::Gelu } else { Activation::Relu };
    let dropout = config.rate("dropout", 0.1)?;
    let attention_dropout = config.rate("attention_dropout", 0.0)?;

    let in_decoder = |module: &str| format!("model.decoder.{module}");
    let norm = |module: String| NormSpec { module, width: hidden, kind: NormKind::Layer, eps: 1e-5 };
    let layer = |index: usize| {
        let name = |module: &str| in_decoder(&format!("layers.{index}.{module}"));
        let mut attention = AttentionSpec::new(name("self_attn"), "out_proj", hidden, heads, has_biases);
        attention.dropout = attention_dropout;
        let mlp = MlpSpec {
            inputs: vec![ProjectionSpec::column_parallel(name("fc1"), hidden, mlp_width, has_biases)],
            activation,
            output: ProjectionSpec::row_parallel(name("fc2"), mlp_width, hidden, has_biases),
        };
        let sublayer = |norm_name: &str, branch: BranchSpec| SublayerSpec {
            norm: norm(name(norm_name)),
            norm_place: if is_pre_norm { NormPlace::Pre } else { NormPlace::Post },
            branch,
            dropout: Some(dropout),
        };
        LayerSpec {
            mixer: sublayer("self_attn_layer_norm", BranchSpec::Attention(Box::new(attention))),
            feed_forward: sublayer("final_layer_norm", BranchSpec::Mlp(mlp)),
        }
    };
    let projection = |module: &str, inputs: usize, outputs: usize| {
        (embedding_width != hidden).then(|| ProjectionSpec::replicated(in_decoder(module), inputs, outputs))
    };
    Ok(ModelSpec {
        hidden,
        max_positions,
        embedding: EmbeddingSpec {
            module: in_decoder("embed_tokens"),
            vocab_size,
            width: embedding_width,
            padding_token: config.padding_token(Some(1), vocab_size)?,
            projection: projection("project_in", embedding_width, hidden),
            positions: Some(LearnedPositions {
                module: in_decoder("embed_positions"),
                rows: max_positions + POSITION_OFFSET,
                offset: POSITION_OFFSET,
            }),
        },
        layers: (0..layer_count).map(layer).collect(),
        head: HeadSpec {
            norm: has_final_norm.then(|| norm(in_decoder("final_layer_norm"))),
            projection: projection("project_out", hidden, embedding_width),
            module: "lm_head".into(),
            is_tied: config.or("tie_word_embeddings", true)?,
        },
        ropes: Vec::new(),
        init_std: config.or("init_std", 0.02)?,
        file_views: HashMap::new(),
    })
}

fn read_heads(config: HfConfig, hidden: usize) -> Result<Heads> {
    let count = config.size("num_attention_heads", 12, MAX_HEADS)?;
    if !hidden.is_multiple_of(count) {
        return Err(config.refuse("num_attention_heads", "must divide hidden_size"));
    }
    let dim = config.at_most("hidden_size / num_attention_heads", hidden / count, MAX_HEAD_DIM)?;
    Ok(Heads { query: count, kv: count, dim })
}
