//! What training minimises, as a function of the labels' log-probabilities.
//!
//! The head gives an objective those log-probabilities, and takes a weight for each label to start the backward pass.
//! Packing never splits a row between micro-batches, but each context rank scores only some of its labels.

mod interface;
mod next_token;

pub use interface::{Metrics, Objective, Totals};
pub use next_token::NextToken;
