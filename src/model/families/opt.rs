//! OPT and Galactica.

use serde_json::json;

use super::common::{equal_heads, read_activation};
use crate::error::Result;
use crate::model::hf_config::{HfConfig, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCABULARY};
use crate::model::params::Partition;
use crate::model::spec::{
    AttentionSpec, BranchSpec, EmbeddingSpec, FileNames, HeadSpec, LayerSpec, LearnedPositions, MlpSpec, ModelSpec,
    NormSpec, ProjectionSpec, SublayerSpec,
};

/// OPT's table of positions starts with two rows that no position uses.
const POSITION_OFFSET: usize = 2;

pub fn opt(config: HfConfig) -> Result<ModelSpec> {
    config.only("layerdrop", &[json!(0)])?;
    config.only("layer_norm_elementwise_affine", &[json!(true)])?;
    let vocab_size = config.size("vocab_size", 50_272, MAX_VOCABULARY)?;
    let layer_count = config.size("num_hidden_layers", 12, MAX_LAYERS)?;
    let hidden = config.size("hidden_size", 768, MAX_HIDDEN)?;
    let heads = equal_heads(config, "num_attention_heads", 12, hidden)?;
    let embedding_width = config.size("word_embed_proj_dim", hidden, MAX_HIDDEN)?;
    let mlp_width = Partition::Even(config.size("ffn_dim", 3072, MAX_MLP_WIDTH)?);
    let max_positions = config.size("max_position_embeddings", 2048, MAX_POSITIONS)?;
    let is_pre_norm = config.or("do_layer_norm_before", true)?;
    let has_final_norm = is_pre_norm && !config.or("_remove_final_layer_norm", false)?;
    let has_biases = config.or("enable_bias", true)?;
    let activation = read_activation(config, "activation_function", "relu")?;
    let dropout = config.rate("dropout", 0.1)?;
    let attention_dropout = config.rate("attention_dropout", 0.0)?;

    let in_decoder = |module: &str| format!("model.decoder.{module}");
    let norm = |module: String| NormSpec::layer_norm(module, hidden, 1e-5);
    let layer = |index: usize| {
        let name = |module: &str| in_decoder(&format!("layers.{index}.{module}"));
        let mut attention = AttentionSpec::new(name("self_attn"), "out_proj", hidden, heads, has_biases);
        attention.dropout = attention_dropout;
        let mlp = MlpSpec::plain(name("fc1"), name("fc2"), hidden, mlp_width, activation, has_biases);
        let sublayer = |norm_name: &str, branch: BranchSpec| {
            let norm = Some(norm(name(norm_name)));
            let bare = SublayerSpec { dropout: Some(dropout), ..SublayerSpec::bare(branch) };
            if is_pre_norm {
                SublayerSpec { input_norm: norm, ..bare }
            } else {
                SublayerSpec { sum_norm: norm, ..bare }
            }
        };
        LayerSpec::new(sublayer("self_attn_layer_norm", attention.into()), sublayer("final_layer_norm", mlp.into()))
    };
    let projection = |module: &str, inputs: usize, outputs: usize| {
        (embedding_width != hidden).then(|| ProjectionSpec::replicated(in_decoder(module), inputs, outputs))
    };
    let padding_token = config.padding_token(Some(1), vocab_size)?;
    let final_norm = has_final_norm.then(|| norm(in_decoder("final_layer_norm")));
    Ok(ModelSpec {
        hidden,
        max_positions,
        embedding: EmbeddingSpec {
            projection: projection("project_in", embedding_width, hidden),
            positions: Some(LearnedPositions {
                module: in_decoder("embed_positions"),
                rows: max_positions + POSITION_OFFSET,
                offset: POSITION_OFFSET,
            }),
            ..EmbeddingSpec::new(in_decoder("embed_tokens"), vocab_size, embedding_width, padding_token)
        },
        layers: (0..layer_count).map(layer).collect(),
        head: HeadSpec {
            projection: projection("project_out", hidden, embedding_width),
            ..HeadSpec::new(final_norm, config.or("tie_word_embeddings", true)?)
        },
        ropes: Vec::new(),
        init_std: config.or("init_std", 0.02)?,
        file_names: FileNames::with_optional("model."),
        is_wrapped: false,
        balance_loss: 0.0,
        base: Default::default(),
    })
}
