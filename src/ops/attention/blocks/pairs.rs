//! Cuts attention into pairs of a run of queries and a run of keys, which fit a core's cache whatever the row's length.

use std::ops::Range;

use crate::device::attention::Sequence;
use crate::mesh::{offset, overlap};

/// The most tokens in a run.
const RUN_TOKENS: usize = 288;

/// Some queries of one sequence.
#[derive(Clone)]
pub struct QueryRun<'a> {
    sequence: &'a Sequence,
    index: usize,
    window: Option<usize>,
}

/// A run of queries, with a run of keys of which they see some.
pub struct Pair<'a> {
    pub run: &'a QueryRun<'a>,
    pub keys: Range<usize>,
}

impl<'a> QueryRun<'a> {
    /// The later runs of a sequence see more keys, and come first, so that the threads finish together.
    pub fn all(sequences: &'a [Sequence], window: Option<usize>) -> Vec<Self> {
        let of_sequence = |sequence: &'a Sequence| {
            (0..sequence.queries.len().div_ceil(RUN_TOKENS)).map(move |index| Self { sequence, index, window })
        };
        let mut runs = Vec::from_iter(sequences.iter().flat_map(of_sequence));
        runs.sort_by_key(|run| std::cmp::Reverse(run.queries().len() * run.seen_by(&run.queries()).len()));
        runs
    }

    pub fn queries(&self) -> Range<usize> {
        let all = &self.sequence.queries;
        overlap(&offset(&(0..RUN_TOKENS), all.start + self.index * RUN_TOKENS), all)
    }

    /// The key of a query's own token. The last query is aligned with the last key.
    fn own_key(&self, query: usize) -> usize {
        self.sequence.keys.end - (self.sequence.queries.end - query)
    }

    /// The keys that any of the `queries` sees.
    pub fn seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        let first = self.window.map_or(0, |window| (self.own_key(queries.start) + 1).saturating_sub(window));
        first.max(self.sequence.keys.start)..self.own_key(queries.end - 1) + 1
    }

    /// The pair with the run of keys that lies `distance` runs before the queries' own, if they see any of those.
    ///
    /// The pairs of different query runs at one distance have no key in common.
    pub fn pair_at(&self, distance: usize) -> Option<Pair<'_>> {
        let queries = self.queries();
        let end = (self.own_key(queries.start) + RUN_TOKENS).saturating_sub(distance * RUN_TOKENS);
        let keys = overlap(&(end.saturating_sub(RUN_TOKENS)..end), &self.seen_by(&queries));
        (!keys.is_empty()).then_some(Pair { run: self, keys })
    }
}

impl Pair<'_> {
    /// The pair's keys that any of the `queries` sees.
    pub fn seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        overlap(&self.run.seen_by(queries), &self.keys)
    }
}
