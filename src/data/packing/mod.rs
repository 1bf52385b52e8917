//! A step's rows, dealt to data-parallel ranks and to unpadded micro-batches.
//!
//! Every rank derives the same deal from the same rows, so each knows every shape without asking.

mod balance;
mod prefixes;
#[cfg(test)]
mod tests;

use super::Row;
use crate::ops::attention::Segment;
use balance::{Item, balance, load};

/// Attention copies a shared prefix's keys for each row. A micro-batch has at most this many for each token of its
/// budget.
pub const KEYS_PER_TOKEN: usize = 8;

/// One flat run of tokens. It may be empty, so that all ranks have the same number of them.
#[derive(Clone, Debug, Default)]
pub struct MicroBatch {
    pub tokens: Vec<u32>,
    /// Each token's row, by its place in the step.
    pub rows: Vec<usize>,
    pub positions: Vec<usize>,
    pub segments: Vec<Segment>,
    /// The tokens that predict a label.
    pub labelled: Vec<usize>,
    pub targets: Vec<u32>,
}

/// The multiply-adds of a forward pass, by what they grow with.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub per_token: u64,
    pub per_token_pair: u64,
    pub per_label: u64,
}

#[derive(Clone)]
pub struct Packer {
    pub ranks: usize,
    /// The most tokens in a micro-batch of more than one row.
    pub token_budget: usize,
    /// A pipeline wants one for each stage, where the rows allow.
    pub min_micro_batches: usize,
    pub share_prefixes: bool,
    pub cost: Cost,
}

/// One rank's part of a step, and the step's totals over all ranks.
pub struct PackedStep {
    pub micro_batches: Vec<MicroBatch>,
    pub tokens: usize,
    pub label_tokens: usize,
}

impl Cost {
    pub fn of_row(&self, tokens: usize, labels: usize) -> u64 {
        let tokens = tokens as u64;
        self.per_token * tokens + self.per_token_pair * (tokens * (tokens + 1) / 2) + self.per_label * labels as u64
    }
}

fn label_count(row: &Row) -> usize {
    row.mask.iter().filter(|&&label| label != 0).count()
}

/// The tokens that need computing: nothing depends on the last label or on what follows it.
fn computed_length(row: &Row) -> usize {
    row.mask.iter().rposition(|&label| label != 0).expect("every row has a label")
}

impl Packer {
    pub fn pack(&self, rows: &[Row], rank: usize) -> PackedStep {
        let by_tokens = prefixes::items(rows, self.share_prefixes);
        let by_cost = by_tokens.iter().map(|item| {
            let (row, shared) = (&rows[item.row], self.cost.of_row(item.shared as usize, 0));
            Item { shared, own: self.cost.of_row(computed_length(row), label_count(row)) - shared, ..*item }
        });
        let hands = balance(&by_cost.collect::<Vec<_>>(), self.ranks);
        let hands: Vec<Vec<_>> =
            hands.iter().map(|hand| hand.iter().map(|item| by_tokens[item.row]).collect()).collect();

        let count = hands
            .iter()
            .map(|hand| self.fewest_bins(hand).len().max(self.min_micro_batches.min(hand.len())))
            .max()
            .unwrap_or(0);
        let mut bins = self.bins(&hands[rank], count).unwrap_or_else(|| self.fewest_bins(&hands[rank]));
        bins.resize(count, Vec::new());
        PackedStep {
            micro_batches: bins.into_iter().map(|bin| lay_out(bin, rows)).collect(),
            tokens: rows.iter().map(|row| row.tokens.len()).sum(),
            label_tokens: rows.iter().map(label_count).sum(),
        }
    }

    /// A rank's rows in `count` even micro-batches, if those keep to the budget.
    fn bins(&self, hand: &[Item], count: usize) -> Option<Vec<Vec<Item>>> {
        let budget = self.token_budget as u64;
        let keys = |bin: &[Item]| bin.iter().map(|item| item.shared + item.own).sum::<u64>();
        let (long, short): (Vec<Item>, Vec<Item>) = hand.iter().partition(|item| item.shared + item.own >= budget);
        let room = count.checked_sub(long.len()).filter(|&room| room > 0 || short.is_empty())?;
        let packed =
            if room >= short.len() { short.iter().map(|&item| vec![item]).collect() } else { balance(&short, room) };
        packed
            .iter()
            .all(|bin| load(bin) <= budget && keys(bin) <= budget.saturating_mul(KEYS_PER_TOKEN as u64))
            .then(|| long.iter().map(|&item| vec![item]).chain(packed).collect())
    }

    fn fewest_bins(&self, hand: &[Item]) -> Vec<Vec<Item>> {
        let (mut too_few, mut best) = (0, hand.iter().map(|&item| vec![item]).collect::<Vec<_>>());
        while too_few + 1 < best.len() {
            let count = too_few.midpoint(best.len());
            match self.bins(hand, count) {
                Some(bins) => best = bins,
                None => too_few = count,
            }
        }
        best
    }
}

/// Each family's prefix once, followed by the rest of each of its rows.
fn lay_out(mut bin: Vec<Item>, rows: &[Row]) -> MicroBatch {
    bin.sort_by_key(|item| (item.family, item.row));
    let mut batch = MicroBatch::default();
    for family in bin.chunk_by(|a, b| a.family == b.family) {
        let (shared, start) = (if family.len() > 1 { family[0].shared as usize } else { 0 }, batch.tokens.len());
        if shared > 0 {
            batch.append(rows, family[0].row, 0..shared, 0..0);
        }
        for item in family {
            batch.append(rows, item.row, shared..computed_length(&rows[item.row]), start..start + shared);
        }
    }
    batch
}

impl MicroBatch {
    fn append(
        &mut self,
        rows: &[Row],
        index: usize,
        positions: std::ops::Range<usize>,
        prefix: std::ops::Range<usize>,
    ) {
        let (row, start) = (&rows[index], self.tokens.len());
        for position in positions {
            if row.mask[position + 1] != 0 {
                self.labelled.push(self.tokens.len());
                self.targets.push(row.tokens[position + 1]);
            }
            self.tokens.push(row.tokens[position]);
            self.rows.push(index);
            self.positions.push(position);
        }
        self.segments.push(Segment { tokens: start..self.tokens.len(), prefix });
    }
}
