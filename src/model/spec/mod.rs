//! A model as data: a list of layer specs, between an embedding and a head.
//!
//! A family fills these in from its `config.json`. Each spec declares its parameters, and `layers/` has the module that
//! computes it.

mod ends;
mod layer;
mod model;
mod primitives;

pub use ends::{EmbeddingSpec, HeadSpec, LearnedPositions};
pub use layer::{AttentionSpec, BranchSpec, LayerSpec, MlpSpec, NormPlace, QkNorms, SublayerSpec};
pub use model::{ModelSpec, Rope};
pub use primitives::{NormSpec, ProjectionSpec};
