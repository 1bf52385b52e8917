//! The spec of a whole model.

use std::collections::HashMap;

use super::ends::{EmbeddingSpec, HeadSpec};
use super::layer::{LayerSpec, SublayerSpec};
use super::primitives::Declarations;
use crate::data::ModelLimits;
use crate::model::params::{FileView, Parameter, Unit, weight_name};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    /// The width of the residual stream.
    pub hidden: usize,
    pub max_positions: usize,
    pub embedding: EmbeddingSpec,
    pub layers: Vec<LayerSpec>,
    pub head: HeadSpec,
    /// Each distinct rotary embedding that the layers use. A micro-batch's angles are computed once for each.
    pub ropes: Vec<Rope>,
    /// The standard deviation of a random matrix's elements.
    pub init_std: f64,
    /// Where the files keep each parameter that they do not store under its own name and shape, by that name.
    pub file_views: HashMap<String, FileView>,
}

#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, for each pair of a head's elements.
    pub frequencies: Vec<f32>,
    /// What the cosines and sines are multiplied by. It is 1 except under YaRN.
    pub attention_factor: f64,
}

impl ModelSpec {
    /// Every parameter of the Hugging Face model, once, from the bottom up. All are marked as trained.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut declarations =
            Declarations { parameters: Vec::new(), unit: Unit::Embedding, init_std: self.init_std as f32 };
        self.embedding.declare(&mut declarations, self.hidden);
        for (index, layer) in self.layers.iter().enumerate() {
            declarations.unit = Unit::Layer(index);
            for sublayer in layer.sublayers() {
                sublayer.declare(&mut declarations);
            }
        }
        self.head.declare(&mut declarations, &self.embedding);

        let mut parameters = declarations.parameters;
        for parameter in &mut parameters {
            if let Some(view) = self.file_views.get(&parameter.name) {
                parameter.file = view.clone();
            }
            if self.head.is_tied && parameter.unit == Unit::Embedding {
                parameter.file.alias = Some(weight_name(&self.head.module));
            }
        }
        parameters
    }

    /// The name of the parameter that gives the logits.
    pub fn head_weight(&self) -> String {
        weight_name(if self.head.is_tied { &self.embedding.module } else { &self.head.module })
    }

    pub fn limits(&self) -> ModelLimits {
        ModelLimits { vocab_size: self.embedding.vocab_size, max_positions: self.max_positions }
    }

    pub fn has_dropout(&self) -> bool {
        self.layers.iter().flat_map(LayerSpec::sublayers).any(SublayerSpec::has_dropout)
    }

    /// Replaces the rate of every dropout that the family has.
    pub fn set_dropout(&mut self, rate: f64) {
        for layer in &mut self.layers {
            layer.mixer.set_dropout(rate);
            layer.feed_forward.set_dropout(rate);
        }
    }
}
