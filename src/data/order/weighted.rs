//! Steps that hold a fixed share of each source. A resumed run depends on this exact order.

use super::passes::Passes;
use crate::random::Key;

/// A share that is this near to a whole number of rows is that number, as 0.3 of 10 is.
const ROUNDING: f64 = 1e-9;

#[derive(Clone)]
pub struct Weighted {
    sources: Vec<Drawn>,
}

#[derive(Clone)]
struct Drawn {
    share: f64,
    /// The number of its first row among all the sources' rows.
    first_row: usize,
    passes: Passes,
    taken: u64,
}

impl Weighted {
    pub fn new(rows: &[usize], shares: &[f64], shuffle: Option<Key>) -> Self {
        let source = |index: usize| Drawn {
            share: shares[index],
            first_row: rows[..index].iter().sum(),
            passes: Passes::new(rows[index], shuffle.map(|key| key.with(index as u64))),
            taken: 0,
        };
        Self { sources: (0..rows.len()).map(source).collect() }
    }

    pub fn restart(&mut self) {
        self.sources.iter_mut().for_each(|source| source.taken = 0);
    }

    /// Each source's share of a step's `rows`, rounded down. The rest go to those that are furthest behind their share.
    fn counts(&self, rows: usize) -> Vec<u64> {
        let exact = |source: &Drawn| source.share * rows as f64;
        let mut counts = Vec::from_iter(self.sources.iter().map(|source| (exact(source) + ROUNDING) as u64));
        let total = self.sources.iter().map(|source| source.taken).sum::<u64>() + rows as u64;
        let lag = |index: usize| {
            self.sources[index].share * total as f64 - (self.sources[index].taken + counts[index]) as f64
        };
        let may_round_up = |index: usize| exact(&self.sources[index]) - counts[index] as f64 > ROUNDING;
        let mut by_need = Vec::from_iter(0..counts.len());
        by_need.sort_by(|&a, &b| may_round_up(b).cmp(&may_round_up(a)).then(lag(b).total_cmp(&lag(a))));
        let left = rows as u64 - counts.iter().sum::<u64>();
        for &index in &by_need[..left as usize] {
            counts[index] += 1;
        }
        counts
    }

    /// Passes over a step of this many `rows`.
    pub fn skip(&mut self, rows: usize) {
        for (count, source) in self.counts(rows).into_iter().zip(&mut self.sources) {
            source.taken += count;
        }
    }

    pub fn take(&mut self, rows: usize) -> Vec<usize> {
        let mut step = Vec::with_capacity(rows);
        for (count, source) in self.counts(rows).into_iter().zip(&mut self.sources) {
            let size = source.passes.rows as u64;
            for taken in source.taken..source.taken + count {
                step.push(source.first_row + source.passes.row(taken / size, (taken % size) as usize));
            }
            source.taken += count;
        }
        step
    }
}
