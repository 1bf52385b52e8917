//! DPO's reference model. It only ever scores the pairs, before the model that is trained is loaded.

mod model;
mod scoring;

pub use model::Reference;
pub use scoring::{Scoring, Stopped, Wanted};
