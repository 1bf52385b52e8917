//! GPT-NeoX and Pythia: partial RoPE, layer norm, and attention and the MLP side by side.

use super::common::{equal_heads, read_activation};
use super::rope::RopeReader;
use crate::error::Result;
use crate::model::hf_config::{HfConfig, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCABULARY};
use crate::model::params::Partition;
use crate::model::spec::{
    AttentionSpec, EmbeddingSpec, FileNames, HeadSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Prefix, SublayerSpec,
};

pub fn gpt_neox(config: HfConfig) -> Result<ModelSpec> {
    let hidden = config.size("hidden_size", 6144, MAX_HIDDEN)?;
    let heads = equal_heads(config, "num_attention_heads", 64, hidden)?;
    let mlp_width = Partition::Even(config.size("intermediate_size", 24_576, MAX_MLP_WIDTH)?);
    let activation = read_activation(config, "hidden_act", "gelu")?;
    let reader = RopeReader {
        theta_key: "rotary_emb_base",
        partial_factor_key: "rotary_pct",
        partial_factor: Some(0.25),
        ..RopeReader::new(config, heads.dim, config.size("max_position_embeddings", 2048, MAX_POSITIONS)?)
    };
    let scaled = reader.read()?;
    let eps = config.rate("layer_norm_eps", 1e-5)?;
    let has_attention_biases = config.or("attention_bias", true)?;
    let is_parallel = config.or("use_parallel_residual", true)?;
    let attention_dropout = config.rate("attention_dropout", 0.0)?;
    let dropout = Some(config.rate("hidden_dropout", 0.0)?);

    let layer = |index: usize| {
        let name = |module: &str| format!("gpt_neox.layers.{index}.{module}");
        let norm = |module: &str| NormSpec::layer_norm(name(module), hidden, eps);
        let mut attention = AttentionSpec::new(name("attention"), "dense", hidden, heads, has_attention_biases);
        attention.rope = Some(0);
        attention.dropout = attention_dropout;
        attention.fuse_inputs("query_key_value", heads.query);
        let mlp =
            MlpSpec::plain(name("mlp.dense_h_to_4h"), name("mlp.dense_4h_to_h"), hidden, mlp_width, activation, true);
        LayerSpec::new(
            SublayerSpec { dropout, ..SublayerSpec::pre_norm(norm("input_layernorm"), attention) },
            SublayerSpec { dropout, is_parallel, ..SublayerSpec::pre_norm(norm("post_attention_layernorm"), mlp) },
        )
    };
    let vocab_size = config.size("vocab_size", 50_432, MAX_VOCABULARY)?;
    let final_norm = NormSpec::layer_norm("gpt_neox.final_layer_norm".into(), hidden, eps);
    Ok(ModelSpec {
        hidden,
        max_positions: scaled.max_positions,
        embedding: EmbeddingSpec {
            dropout,
            ..EmbeddingSpec::new("gpt_neox.embed_in".into(), vocab_size, hidden, None)
        },
        layers: (0..config.size("num_hidden_layers", 44, MAX_LAYERS)?).map(layer).collect(),
        head: HeadSpec::new(Some(final_norm), config.or("tie_word_embeddings", false)?),
        ropes: vec![scaled.rope],
        init_std: config.or("initializer_range", 0.02)?,
        file_names: FileNames {
            usual: vec![Prefix { module: "lm_head.", stored: "embed_out." }],
            ..FileNames::with_optional("gpt_neox.")
        },
        is_wrapped: false,
        balance_loss: 0.0,
        base: Default::default(),
    })
}
