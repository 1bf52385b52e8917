//! What an adapter trains, with every name in full.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The tokens of each table, by its module's full name.
pub type TrainedTokens = BTreeMap<String, Vec<usize>>;

/// Checkpoints store this, so its fields keep their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// PEFT's `use_rslora`: the scale divides by the rank's square root, and not by the rank.
    pub rank_stabilised: bool,
    pub dropout: f64,
    /// The targets' full names.
    pub modules: BTreeSet<String>,
    /// The targets that have another rank, and those that have another alpha.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ranks: BTreeMap<String, usize>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub alphas: BTreeMap<String, f64>,
    /// The full names of the modules that are trained whole.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub saved_modules: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub trained_tokens: TrainedTokens,
    /// Whether a tied head and its embedding are trained differently, and so become two tables.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unties_head: bool,
}
