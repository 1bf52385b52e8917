//! What the families with experts read alike.

use super::decoder::Decoder;
use crate::error::Result;
use crate::model::hf_config::{MAX_EXPERTS, MAX_MLP_WIDTH, MAX_TOTAL_EXPERTS};
use crate::model::spec::{ExpertsSpec, MixtureSpec, RouterSpec};
use crate::ops::expert_activation::Gating;
use crate::ops::routing::Routing;

/// The spellings of the number of experts. transformers takes most families' under more than one.
const COUNT_KEYS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// A family's keys, and transformers' defaults for them.
#[derive(Clone, Copy)]
pub struct MixtureDefaults {
    pub experts: usize,
    pub top_k_key: &'static str,
    pub top_k: usize,
    pub width_key: &'static str,
    pub width: usize,
}

pub const MIXTRAL: MixtureDefaults = MixtureDefaults {
    experts: 8,
    top_k_key: "num_experts_per_tok",
    top_k: 2,
    width_key: "intermediate_size",
    width: 14_336,
};

/// A config's experts. [`Self::mixture`] gives Mixtral's of those sizes, which a family then changes.
#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    pub width: usize,
    pub routing: Routing,
}

impl Experts {
    pub fn read(decoder: &Decoder, defaults: MixtureDefaults) -> Result<Self> {
        let config = decoder.config;
        let mut given = COUNT_KEYS.into_iter().filter(|key| !config.json[key].is_null());
        let key = given.next().unwrap_or(COUNT_KEYS[0]);
        let count = config.size(key, defaults.experts, MAX_EXPERTS)?;
        if let Some(other) = given.find(|other| config.json[other] != config.json[key]) {
            return Err(config.refuse(other, format!("differs from {key}, which means the same")));
        }
        if count * decoder.layer_count > MAX_TOTAL_EXPERTS {
            return Err(config.refuse(key, format!("times num_hidden_layers must be at most {MAX_TOTAL_EXPERTS}")));
        }
        Ok(Self {
            count,
            width: config.size(defaults.width_key, defaults.width, MAX_MLP_WIDTH)?,
            routing: Routing::softmax(config.size(defaults.top_k_key, defaults.top_k, count)?),
        })
    }

    /// Reads whether the weights of a token's experts are scaled to sum to 1, in a family that has the choice.
    pub fn normalising_if_set(mut self, decoder: &Decoder, by_default: bool) -> Result<Self> {
        self.routing.normalises = decoder.config.or("norm_topk_prob", by_default)?;
        Ok(self)
    }

    /// The mixture of the layer at `index`, whose router and experts have these names within that layer.
    pub fn mixture_named(&self, decoder: &Decoder, index: usize, router: &str, experts: &str) -> MixtureSpec {
        MixtureSpec {
            router: RouterSpec::new(decoder.in_layer(index, router), decoder.hidden, self.count, self.routing),
            expert_norm: None,
            experts: ExpertsSpec {
                module: decoder.in_layer(index, experts),
                count: self.count,
                hidden: decoder.hidden,
                width: self.width,
                gating: Gating { function: decoder.activation, clamp: None },
                is_gpt_oss: false,
            },
            shared: None,
        }
    }

    pub fn mixture(&self, decoder: &Decoder, index: usize) -> MixtureSpec {
        self.mixture_named(decoder, index, "mlp.gate", "mlp.experts")
    }
}
