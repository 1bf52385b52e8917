//! How the cost of a row grows with its tokens and labels.

use std::ops::Add;

/// An amount, such as of multiply-adds, split by what it grows with.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub per_token: u64,
    /// For each token, and each token of its row up to itself.
    pub per_token_pair: u64,
    /// The same, but only for the last `window` of those.
    pub per_pair_in_window: u64,
    pub window: usize,
    pub per_label: u64,
}

impl Cost {
    pub fn each_token(amount: usize) -> Self {
        Self { per_token: amount as u64, ..Self::default() }
    }

    /// For each query and each key that it sees, with or without a sliding `window`.
    pub fn each_token_pair(amount: usize, window: Option<usize>) -> Self {
        match window {
            Some(window) => Self { per_pair_in_window: amount as u64, window, ..Self::default() },
            None => Self { per_token_pair: amount as u64, ..Self::default() },
        }
    }

    pub fn each_label(amount: usize) -> Self {
        Self { per_label: amount as u64, ..Self::default() }
    }

    /// A few rows of millions of tokens would overflow 64 bits.
    pub fn of_row(&self, tokens: usize, labels: usize) -> u128 {
        let pairs_within = |window: usize| {
            let ramp = tokens.min(window) as u128;
            ramp * (ramp + 1) / 2 + ramp * (tokens as u128 - ramp)
        };
        u128::from(self.per_token) * tokens as u128
            + u128::from(self.per_token_pair) * pairs_within(tokens)
            + u128::from(self.per_pair_in_window) * pairs_within(self.window)
            + u128::from(self.per_label) * labels as u128
    }

    /// The same for a row in which this fraction of the tokens are labels.
    pub fn estimate(&self, tokens: usize, label_fraction: f64) -> f64 {
        self.of_row(tokens, 0) as f64 + self.per_label as f64 * tokens as f64 * label_fraction
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            per_token: self.per_token + other.per_token,
            per_token_pair: self.per_token_pair + other.per_token_pair,
            per_pair_in_window: self.per_pair_in_window + other.per_pair_in_window,
            // No family has two sizes of window. One that did would get an upper bound.
            window: self.window.max(other.window),
            per_label: self.per_label + other.per_label,
        }
    }
}
