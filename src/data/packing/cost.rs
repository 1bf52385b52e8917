//! How the cost of a row grows with its tokens and labels.

use std::ops::Add;

/// An amount, such as of multiply-adds, split by what it grows with.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub per_token: u64,
    pub per_token_pair: u64,
    pub per_label: u64,
}

impl Cost {
    pub fn each_token(amount: usize) -> Self {
        Self { per_token: amount as u64, ..Self::default() }
    }

    pub fn each_token_pair(amount: usize) -> Self {
        Self { per_token_pair: amount as u64, ..Self::default() }
    }

    pub fn each_label(amount: usize) -> Self {
        Self { per_label: amount as u64, ..Self::default() }
    }

    pub fn of_row(&self, tokens: usize, labels: usize) -> u64 {
        let tokens = tokens as u64;
        self.per_token * tokens + self.per_token_pair * (tokens * (tokens + 1) / 2) + self.per_label * labels as u64
    }

    /// [`Self::of_row`] in floating point, which no row can overflow.
    pub fn estimate(&self, tokens: f64, labels: f64) -> f64 {
        let pairs = tokens * (tokens + 1.0) / 2.0;
        self.per_token as f64 * tokens + self.per_token_pair as f64 * pairs + self.per_label as f64 * labels
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            per_token: self.per_token + other.per_token,
            per_token_pair: self.per_token_pair + other.per_token_pair,
            per_label: self.per_label + other.per_label,
        }
    }
}
