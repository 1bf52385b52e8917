//! Packing: assigns a step's rows to data-parallel ranks, and each rank's rows to unpadded micro-batches.
//!
//! Every rank derives the same packing from the rows' outlines, so each knows every shape without communication.

mod balance;
mod cost;
mod prefixes;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::{Row, RowOutline};
use crate::error::Result;
use crate::ops::attention::Segment;
use balance::{Item, balance, load, one_per_partition};
pub use cost::Cost;

/// Attention copies a shared prefix's keys for each row. To bound that memory, a micro-batch has at most this many keys
/// for each token of its budget.
pub const KEYS_PER_TOKEN: usize = 8;

/// Rows laid end to end, with no padding. It may be empty, so that all ranks have the same number of micro-batches.
#[derive(Clone, Debug, Default)]
pub struct MicroBatch {
    pub tokens: Vec<u32>,
    /// For each token, the index of its row among the step's rows.
    pub rows: Vec<usize>,
    pub positions: Vec<usize>,
    /// For each token, the length of its whole row. A shared prefix has that of one of its rows.
    pub row_lengths: Vec<usize>,
    pub segments: Vec<Segment>,
    /// The indices of the tokens that predict a label.
    pub labelled: Vec<usize>,
    /// The label that each of those predicts.
    pub targets: Vec<u32>,
    /// For each label, the index of its source, if that has a name. It is empty for rows that come from no data set.
    pub label_sources: Vec<Option<usize>>,
    /// The most tokens that any data-parallel rank has in its micro-batch at this place in the step.
    pub max_tokens_on_any_rank: usize,
}

#[derive(Clone)]
pub struct Packer {
    /// The number of data-parallel ranks.
    pub ranks: usize,
    /// The maximum number of tokens in a micro-batch. A longer row gets a micro-batch to itself.
    pub token_budget: usize,
    /// The maximum number of rows in a micro-batch.
    pub max_rows: usize,
    /// A pipeline needs a micro-batch for each stage to stay busy. A step with too few rows gets fewer.
    pub min_micro_batches: usize,
    pub share_prefixes: bool,
    /// Whether every token is computed, even those that no label depends on.
    pub computes_whole_rows: bool,
    /// A row with more tokens than this shares no prefix with a row that has at most this many.
    pub max_short_row_tokens: usize,
    /// The multiply-adds of the forward and the backward pass.
    pub cost: Cost,
}

/// One rank's part of a step, and the step's totals over all ranks.
pub struct PackedStep {
    pub micro_batches: Vec<MicroBatch>,
    pub tokens: usize,
    pub label_tokens: usize,
}

impl PackedStep {
    /// `sources` has the index of each row's source, if that has a name.
    pub(super) fn note_sources(&mut self, sources: &[Option<usize>]) {
        for batch in &mut self.micro_batches {
            batch.label_sources = batch.labelled.iter().map(|&token| sources[batch.rows[token]]).collect();
        }
    }
}

impl Packer {
    /// The number of tokens that need computing. No label depends on the output of the last label or of what follows it.
    fn computed_length(&self, row: &RowOutline) -> usize {
        if self.computes_whole_rows { row.length } else { row.labels.last }
    }

    /// Packs rows that are in memory.
    pub fn pack(&self, rows: &[Row], rank: usize) -> PackedStep {
        let outlines = Vec::from_iter(rows.iter().map(RowOutline::of));
        self.pack_outlines(&outlines, rank, |row| Ok(rows[row].clone())).expect("nothing is read")
    }

    /// `read_row` is called once with the index of each row that `rank` gets.
    pub(super) fn pack_outlines(
        &self,
        rows: &[RowOutline],
        rank: usize,
        mut read_row: impl FnMut(usize) -> Result<Row>,
    ) -> Result<PackedStep> {
        let items_by_rank = self.assign_to_ranks(rows);
        // All ranks run as many micro-batches as the one that needs the most.
        let needed =
            |items: &Vec<Item>| self.split_into_fewest(items).len().max(self.min_micro_batches.min(items.len()));
        let count = items_by_rank.iter().map(needed).max().unwrap_or(0);
        let split = |items: &Vec<Item>| {
            let mut batches = self.split_into(items, count).unwrap_or_else(|| self.split_into_fewest(items));
            batches.resize(count, Vec::new());
            batches
        };
        let batches_by_rank = Vec::from_iter(items_by_rank.iter().map(split));

        let mut micro_batches = Vec::new();
        for (index, items) in batches_by_rank[rank].iter().enumerate() {
            let max_tokens = batches_by_rank.iter().map(|batches| load(&batches[index])).max().unwrap_or(0);
            let batch = lay_out(items.clone(), &mut read_row)?;
            micro_batches.push(MicroBatch { max_tokens_on_any_rank: max_tokens as usize, ..batch });
        }
        Ok(PackedStep {
            micro_batches,
            tokens: rows.iter().map(|row| row.length).sum(),
            label_tokens: rows.iter().map(|row| row.labels.count).sum(),
        })
    }

    /// Each rank's rows. The ranks are balanced by cost, but the loads of the items that come back are in tokens.
    fn assign_to_ranks(&self, rows: &[RowOutline]) -> Vec<Vec<Item>> {
        let by_tokens = self.group_rows(rows);
        let mut by_cost = Vec::with_capacity(rows.len());
        for item in &by_tokens {
            let row = &rows[item.row];
            let prefix = self.cost.of_row(item.prefix as usize, 0);
            let suffix = self.cost.of_row(self.computed_length(row), row.labels.count) - prefix;
            by_cost.push(Item { prefix, suffix, ..*item });
        }
        let in_tokens = |items: &Vec<Item>| items.iter().map(|item| by_tokens[item.row]).collect();
        balance(&by_cost, self.ranks).iter().map(in_tokens).collect()
    }

    /// For each row in order: its group, and how many of its tokens lie inside and after that group's prefix.
    fn group_rows(&self, rows: &[RowOutline]) -> Vec<Item> {
        let alone =
            |(index, row)| Item { row: index, group: index, prefix: 0, suffix: self.computed_length(row) as u128 };
        let mut items = Vec::from_iter(rows.iter().enumerate().map(alone));
        if self.share_prefixes {
            prefixes::share(&mut items, rows, self.max_short_row_tokens);
        }
        items
    }

    /// Splits a rank's rows evenly into at most `count` micro-batches. None if those would exceed the budget.
    fn split_into(&self, items: &[Item], count: usize) -> Option<Vec<Vec<Item>>> {
        let budget = self.token_budget as u128;
        // A row that fills the budget by itself gets its own micro-batch.
        let (long, short): (Vec<Item>, Vec<Item>) = items.iter().partition(|item| item.unshared_load() >= budget);
        let remaining = count.checked_sub(long.len())?;
        if remaining == 0 && !short.is_empty() {
            return None;
        }
        let packed = if remaining >= short.len() { one_per_partition(&short) } else { balance(&short, remaining) };
        let max_keys = budget.saturating_mul(KEYS_PER_TOKEN as u128);
        for batch in &packed {
            let keys: u128 = batch.iter().map(Item::unshared_load).sum();
            if load(batch) > budget || keys > max_keys || batch.len() > self.max_rows {
                return None;
            }
        }
        let mut batches = one_per_partition(&long);
        batches.extend(packed);
        Some(batches)
    }

    /// Finds by bisection how few micro-batches can hold a rank's rows, and returns those.
    fn split_into_fewest(&self, items: &[Item]) -> Vec<Vec<Item>> {
        let mut too_few = 0;
        let mut best = one_per_partition(items);
        while too_few + 1 < best.len() {
            let count = too_few.midpoint(best.len());
            match self.split_into(items, count) {
                Some(batches) => best = batches,
                None => too_few = count,
            }
        }
        best
    }
}

/// Writes each group's prefix once, followed by the rest of each of its rows.
fn lay_out(mut items: Vec<Item>, mut read_row: impl FnMut(usize) -> Result<Row>) -> Result<MicroBatch> {
    items.sort_by_key(|item| (item.group, item.row));
    let mut batch = MicroBatch::default();
    for group in items.chunk_by(|a, b| a.group == b.group) {
        let prefix_length = if group.len() > 1 { group[0].prefix as usize } else { 0 };
        let prefix = batch.tokens.len()..batch.tokens.len() + prefix_length;
        for item in group {
            let row = read_row(item.row)?;
            if prefix_length > 0 && item.row == group[0].row {
                batch.push_segment(&row, item.row, 0..prefix_length, 0..0);
            }
            batch.push_segment(&row, item.row, prefix_length..(item.prefix + item.suffix) as usize, prefix.clone());
        }
    }
    Ok(batch)
}

impl MicroBatch {
    /// Appends the `positions` of the step's row at `index`. They also attend to `prefix`, a range of this micro-batch's tokens.
    fn push_segment(&mut self, row: &Row, index: usize, positions: Range<usize>, prefix: Range<usize>) {
        let start = self.tokens.len();
        for position in positions {
            if row.mask.get(position + 1).is_some_and(|&label| label != 0) {
                self.labelled.push(self.tokens.len());
                self.targets.push(row.tokens[position + 1]);
            }
            self.tokens.push(row.tokens[position]);
            self.rows.push(index);
            self.positions.push(position);
            self.row_lengths.push(row.tokens.len());
        }
        self.segments.push(Segment { tokens: start..self.tokens.len(), prefix });
    }
}
