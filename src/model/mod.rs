//! The decoder. It sees local shapes and the two tensor-parallel [`Seams`], and knows nothing of ZeRO or pipelines.

mod architecture;
mod attention;
mod base_hash;
pub mod embedding;
mod families;
pub mod head;
mod hf_config;
pub mod layer;
mod linear;
mod lora;
mod mlp;
mod norm;
mod parameters;
mod pass;
mod rotary;
mod share;
mod source;

use std::ops::Range;

pub use architecture::Architecture;
pub use base_hash::base_hash;
use embedding::Embedding;
use head::Head;
use layer::Layer;
pub use lora::Lora;
use parameters::Builder;
pub use parameters::{Block, Contribution, Piece, Sharing, Slot, SlotId, Weights};
pub use pass::{Batch, Pass, Seams, Stream};
pub use share::Share;
pub use source::Source;

use crate::config::Switch;

/// The whole model that a run trains.
#[derive(Clone)]
pub struct Model {
    pub architecture: Architecture,
    pub lora: Option<Lora>,
}

/// A module that runs as one, with the blocks of weights that it uses.
pub struct Unit<T> {
    pub module: T,
    pub blocks: Vec<Block>,
    /// False where neither it nor anything below it is trained.
    pub has_backward: bool,
}

/// Consecutive layers, with the embedding or the head if they reach that end.
pub struct Section {
    pub embedding: Option<Unit<Embedding>>,
    pub layers: Vec<Unit<Layer>>,
    pub head: Option<Unit<Head>>,
}

impl Section {
    /// Each block, once for each unit that uses it.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let layers = self.layers.iter().map(|unit| &unit.blocks);
        let ends = self.embedding.iter().map(|unit| &unit.blocks).chain(self.head.iter().map(|unit| &unit.blocks));
        layers.chain(ends).flatten().copied()
    }
}

impl Model {
    /// One tensor rank's share of some runs of layers, and the slots that they need.
    pub fn build(&self, share: Share, runs: &[Range<usize>]) -> (Vec<Section>, Vec<Slot>) {
        let (architecture, lora) = (&self.architecture, self.lora.as_ref());
        let lowest_adapted =
            |lora: &Lora| architecture.linear_modules().into_iter().find(|(name, _)| lora.modules.contains(name));
        let lowest_trained = lora.and_then(lowest_adapted).map_or(0, |(_, depth)| depth);
        let mut builder = Builder { architecture, lora, share, block: Block::Input, slots: Vec::new(), lowest_trained };
        let section = |layers: &Range<usize>| Section {
            embedding: (layers.start == 0).then(|| Unit {
                module: Embedding::new(&mut builder),
                blocks: self.embedding_blocks(),
                has_backward: lowest_trained == 0,
            }),
            layers: Vec::from_iter(layers.clone().map(|layer| Unit {
                module: Layer::new(&mut builder, layer),
                blocks: vec![Block::Layer(layer)],
                has_backward: lowest_trained <= Architecture::depths(layer)[1],
            })),
            head: (layers.end == architecture.layers).then(|| Unit {
                module: Head::new(&mut builder),
                blocks: self.head_blocks(),
                has_backward: true,
            }),
        };
        (runs.iter().map(section).collect(), builder.slots)
    }

    pub fn embedding_blocks(&self) -> Vec<Block> {
        vec![Block::TokenTable, Block::Input]
    }

    pub fn head_blocks(&self) -> Vec<Block> {
        [Block::Output].into_iter().chain(self.architecture.tied.then_some(Block::TokenTable)).collect()
    }

    /// One tensor rank's share of the whole model.
    pub fn slots(&self, share: Share) -> Vec<Slot> {
        self.build(share, std::slice::from_ref(&(0..self.architecture.layers))).1
    }

    /// Every tensor that training changes, whole.
    pub fn trained_tensors(&self) -> Vec<Piece> {
        let slots = self.slots(Share::new(&self.architecture, 1, 0));
        slots.into_iter().filter(|slot| slot.id.trained).flat_map(|slot| slot.pieces).collect()
    }

    pub fn trained_elements(&self) -> usize {
        self.trained_tensors().iter().map(|piece| piece.slice.len()).sum()
    }

    /// Every tensor of the Hugging Face model, whole.
    pub fn base_tensors(&self) -> Vec<Piece> {
        Self { architecture: self.architecture.clone(), lora: None }.trained_tensors()
    }

    /// The arithmetic of training on one row that is all labels, without any recomputation.
    pub fn training_flops(&self, tokens: usize) -> f64 {
        let cost = self.architecture.cost();
        // Each matrix has a forward product, one for its input's gradient and, if it is trained, one for its own.
        let base = (cost.per_token + cost.per_label) as usize;
        let per_token = if self.lora.is_some() { 2 * base + 3 * self.trained_elements() } else { 3 * base };
        2.0 * tokens as f64 * (per_token as f64 + 3.0 * cost.per_token_pair as f64 * (tokens + 1) as f64 / 2.0)
    }

    /// Dropout gives each row's prefix its own mask, so then there is nothing to share.
    pub fn shares_prefixes(&self, setting: Switch) -> bool {
        setting != Switch::Set(false) && !self.has_dropout()
    }

    pub fn has_dropout(&self) -> bool {
        let rates = [
            self.architecture.dropout,
            Some(self.architecture.attention_dropout),
            self.lora.as_ref().map(|lora| lora.dropout),
        ];
        rates.into_iter().flatten().any(|rate| rate > 0.0)
    }
}

/// A tiny model of a family, with sizes that divide badly.
#[cfg(test)]
pub fn toy(model_type: &str) -> Architecture {
    let json = serde_json::json!({
        "model_type": model_type, "vocab_size": 37, "hidden_size": 12, "word_embed_proj_dim": 8,
        "intermediate_size": 20, "ffn_dim": 20, "num_hidden_layers": 8,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4, "tie_word_embeddings": true,
    });
    Architecture::from_config(hf_config::HfConfig { file: "config.json".as_ref(), json: &json }).unwrap()
}
