//! One decoder serves every family. This is the description that it is built from.

use super::rotary::Rotary;
use crate::data::{Cost, ModelLimits};
use crate::ops::activation::Activation;
use crate::ops::norm::NormKind;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: usize,
    pub hidden: usize,
    /// The token table's width. Where it is not `hidden`, projections lead in and out.
    pub embedding_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub mlp_width: usize,
    pub max_positions: usize,
    pub positions: Positions,
    /// Each layer's attention window.
    pub windows: Vec<Option<usize>>,
    pub norm: NormKind,
    pub norm_eps: f64,
    pub norm_place: NormPlace,
    pub final_norm: bool,
    /// Each query and key head is normalised before it is rotated.
    pub head_norms: bool,
    pub activation: Activation,
    pub biases: Biases,
    /// The head is the token table.
    pub tied: bool,
    /// As in transformers, looking this token up adds nothing to the table's gradient.
    pub padding_token: Option<usize>,
    /// On each sublayer's output, in a family that has it.
    pub dropout: Option<f64>,
    pub attention_dropout: f64,
    pub init_std: f64,
    pub names: &'static Names,
}

#[derive(Clone, Debug)]
pub enum Positions {
    Rotary(Rotary),
    /// A table whose row for position 0 is `offset`.
    Learned {
        offset: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormPlace {
    /// On a sublayer's input.
    Before,
    /// On the sum of a sublayer's input and output.
    After,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// The Hugging Face module names that differ between families.
#[derive(Debug)]
pub struct Names {
    /// What holds everything but `lm_head`.
    pub decoder: &'static str,
    pub final_norm: &'static str,
    // The rest are inside a layer.
    pub attention_norm: &'static str,
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    /// One for each of the activation's inputs.
    pub mlp_inputs: &'static [&'static str],
    pub mlp_output: &'static str,
}

/// In the order of the fused matrix. Keys and queries are adjacent, so that one call rotates both; and queries come
/// last, so that ranks which share a KV head but not a query count keep that head at the same offset.
pub const VALUE_KEY_QUERY: [&str; 3] = ["self_attn.v_proj", "self_attn.k_proj", "self_attn.q_proj"];
pub const UNTIED_HEAD: &str = "lm_head";

/// How far up the model something is: the embedding is 0, and each sublayer one more.
pub type Depth = usize;

impl Architecture {
    pub fn module(&self, name: &str) -> String {
        format!("{}.{name}", self.names.decoder)
    }

    pub fn layer_module(&self, layer: usize, name: &str) -> String {
        self.module(&format!("layers.{layer}.{name}"))
    }

    pub fn token_table(&self) -> String {
        self.module("embed_tokens")
    }

    pub fn head_table(&self) -> String {
        if self.tied { self.token_table() } else { UNTIED_HEAD.into() }
    }

    pub fn is_projected(&self) -> bool {
        self.embedding_width != self.hidden
    }

    /// The depths of a layer's attention and of its MLP.
    pub fn depths(layer: usize) -> [Depth; 2] {
        [2 * layer + 1, 2 * layer + 2]
    }

    /// Every linear module but the head, from the bottom up.
    pub fn linear_modules(&self) -> Vec<(String, Depth)> {
        let projection = |name, depth| self.is_projected().then(|| (self.module(name), depth));
        let in_layers = (0..self.layers).flat_map(|layer| {
            let [attention, mlp] = Self::depths(layer);
            let attention =
                VALUE_KEY_QUERY.iter().chain([&self.names.attention_output]).map(move |name| (name, attention));
            let mlp = self.names.mlp_inputs.iter().chain([&self.names.mlp_output]).map(move |name| (name, mlp));
            attention.chain(mlp).map(move |(name, depth)| (self.layer_module(layer, name), depth))
        });
        projection("project_in", 0)
            .into_iter()
            .chain(in_layers)
            .chain(projection("project_out", 2 * self.layers + 1))
            .collect()
    }

    /// The elements of one layer's matrices.
    pub fn layer_size(&self) -> usize {
        self.hidden
            * (2 * (self.heads + self.kv_heads) * self.head_dim + (self.activation.inputs() + 1) * self.mlp_width)
    }

    pub fn head_size(&self) -> usize {
        self.vocab_size * self.embedding_width
    }

    pub fn cost(&self) -> Cost {
        Cost {
            per_token: (self.layers * self.layer_size()) as u64,
            per_token_pair: (self.layers * 2 * self.heads * self.head_dim) as u64,
            per_label: self.head_size() as u64,
        }
    }

    pub fn limits(&self) -> ModelLimits {
        ModelLimits { vocab_size: self.vocab_size, max_positions: self.max_positions }
    }
}
