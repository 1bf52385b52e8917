//! Granite: Llama with four constant multipliers.

use super::decoder::{Decoder, LLAMA};
use super::rope::RopeReader;
use crate::error::Result;
use crate::model::hf_config::HfConfig;
use crate::model::spec::{AttentionSpec, ModelSpec};

pub fn granite(config: HfConfig) -> Result<ModelSpec> {
    let decoder = Decoder::read(config, LLAMA)?;
    let rope = RopeReader::new(config, decoder.heads.dim, decoder.max_positions).read()?;
    let has_attention_biases = config.or("attention_bias", false)?;
    let has_mlp_biases = config.or("mlp_bias", false)?;
    let scale = config.positive("attention_multiplier", 1.0)?;
    let branch_scale = config.or("residual_multiplier", 1.0)?;
    let mut spec = decoder.model(vec![rope], |index| {
        let attention = AttentionSpec { scale, ..decoder.attention(index, has_attention_biases) };
        let mut layer = decoder.layer(index, attention, decoder.mlp(index, has_mlp_biases));
        for sublayer in &mut layer.sublayers {
            sublayer.branch_scale = branch_scale;
        }
        layer
    })?;
    spec.embedding.tokens.scale = config.or("embedding_multiplier", 1.0)?;
    spec.head.logit_scale = config.positive("logits_scaling", 1.0)?.recip();
    Ok(spec)
}
