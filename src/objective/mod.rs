//! What training minimises, as a function of the labels' log-probabilities.
//!
//! The head gives an objective those log-probabilities, and takes a weight for each label to start the backward pass.
//! Packing never splits an example between micro-batches, but each context rank scores only some of its labels.

mod dpo;
mod interface;
mod next_token;
mod pair_loss;
mod rows;

use crate::config::Config;
pub use interface::{Metrics, Objective, Rewards, Totals};
pub use rows::log_probs_by_row;

pub fn choose(config: &Config) -> Box<dyn Objective> {
    let sources = config.data.source_names();
    match &config.dpo {
        Some(settings) => Box::new(dpo::Dpo { settings: settings.clone(), sources }),
        None => Box::new(next_token::NextToken { sources }),
    }
}
