//! Which keys each query of a micro-batch sees.
//!
//! A kernel gets a run of queries and a run of keys for each segment, aligned at their ends. Where segments share a
//! prefix, its keys and values are copied in front of each one's own for the call, and the copy is never saved.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Heads;
use crate::device::attention::Boundaries;
use crate::device::{TensorExt, empty, upload_indices, zeros};
use crate::mesh::runs;

/// A run of a micro-batch's tokens that attend causally to each other, and to all of an earlier run.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub tokens: Range<usize>,
    /// Empty where nothing is shared.
    pub prefix: Range<usize>,
}

pub struct Rows {
    /// Each segment's queries and keys.
    runs: Vec<(Range<usize>, Range<usize>)>,
    /// The token behind each key. Absent where nothing is shared, and the keys are the tokens.
    key_tokens: Option<Tensor>,
    pub(super) boundaries: Boundaries,
}

/// Queries of one segment, and the keys that they see. The last query stands at the last key.
#[derive(Clone)]
pub(super) struct Tile {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// The first key's position in its row.
    pub first_position: usize,
}

impl Rows {
    /// The segments cover the tokens, in order.
    pub fn new(segments: &[Segment], device: Device) -> Self {
        let mut next_key = 0;
        let runs = segments.iter().map(|segment| {
            let first_key = next_key;
            next_key += segment.prefix.len() + segment.tokens.len();
            (segment.tokens.clone(), first_key..next_key)
        });
        let keys = segments.iter().flat_map(|segment| segment.prefix.clone().chain(segment.tokens.clone()));
        let shares = segments.iter().any(|segment| !segment.prefix.is_empty());
        let runs: Vec<_> = runs.collect();
        let boundaries = Boundaries::new(&runs, device);
        Self { runs, key_tokens: shares.then(|| upload_indices(keys, device)), boundaries }
    }

    pub(super) fn with_prefixes(&self, heads: &Heads) -> Heads {
        let spread = |tokens: &Tensor| {
            self.key_tokens.as_ref().map_or_else(|| tokens.shallow_clone(), |index| tokens.index_select(0, index))
        };
        Heads { query: heads.query.shallow_clone(), key: spread(&heads.key), value: spread(&heads.value) }
    }

    /// Lets `fill` write a gradient for each key, and sums those of a prefix's copies into `grads`.
    pub(super) fn summing_prefixes(&self, grads: &Heads, fill: impl FnOnce(&Heads)) {
        let Some(index) = &self.key_tokens else { return fill(grads) };
        let [tokens, heads, dim] = [0, 1, 2].map(|axis| grads.key.size()[axis] as usize);
        let per_key = || empty([index.row_count(), heads, dim], grads.key.options());
        let copies = Heads { query: grads.query.shallow_clone(), key: per_key(), value: per_key() };
        fill(&copies);
        for (grad, copy) in [(&grads.key, copies.key), (&grads.value, copies.value)] {
            grad.assign(&zeros([tokens, heads, dim], (Kind::Float, grad.device())).index_add_(0, index, &copy.fp32()));
        }
    }

    /// Cuts the work into tiles. A tile that needs an explicit mask is kept short, so that no mask is quadratic.
    pub(super) fn tiles(&self, window: Option<usize>, always_masked: bool) -> Vec<Tile> {
        const MASKED_QUERIES: usize = 512;
        let mut tiles = Vec::new();
        for (queries, keys) in &self.runs {
            let whole = Tile { queries: queries.clone(), keys: keys.clone(), first_position: 0 };
            if !always_masked && whole.is_plain_causal(window) {
                tiles.push(whole);
                continue;
            }
            let prefix = keys.len() - queries.len();
            tiles.extend(runs(queries.len(), MASKED_QUERIES).map(|part| {
                let first_position = window.map_or(0, |window| (prefix + part.start + 1).saturating_sub(window));
                let queries = queries.start + part.start..queries.start + part.end;
                Tile { queries, keys: keys.start + first_position..keys.start + prefix + part.end, first_position }
            }));
        }
        tiles
    }
}

impl Tile {
    pub fn is_plain_causal(&self, window: Option<usize>) -> bool {
        self.queries.len() == self.keys.len() && window.is_none_or(|window| self.keys.len() <= window)
    }

    /// `[queries, keys]` in fp32, to add to the scores: 0 where a key is seen, else minus infinity.
    pub fn mask(&self, window: Option<usize>, device: Device) -> Tensor {
        let (queries, keys) = (self.queries.len() as i64, self.keys.len() as i64);
        let hidden = Tensor::full([queries, keys], f64::NEG_INFINITY, (Kind::Float, device));
        let future = hidden.triu(keys - queries + 1);
        window.map_or_else(|| future.shallow_clone(), |window| &future + hidden.tril(keys - queries - window as i64))
    }

    /// This tile's part of each tensor, as `[heads, tokens, head_dim]`.
    pub fn of(&self, heads: &Heads) -> Heads {
        let part = |tokens: &Tensor, range: &Range<usize>| tokens.rows(range.clone()).transpose(0, 1);
        Heads {
            query: part(&heads.query, &self.queries),
            key: part(&heads.key, &self.keys),
            value: part(&heads.value, &self.keys),
        }
    }

    /// This tile's part of an output or its gradient, as `[heads, tokens, head_dim]`.
    pub fn of_output(&self, output: &Tensor) -> Tensor {
        output.rows(self.queries.clone()).transpose(0, 1)
    }

    /// Fills `grads` from each tile's place in it and its gradients. Tiles may share keys, but not queries.
    pub fn collect(grads: &Heads, parts: impl Iterator<Item = (Heads, Heads)>) {
        drop((grads.key.shallow_clone().zero_(), grads.value.shallow_clone().zero_()));
        for (into, part) in parts {
            into.query.assign(&part.query);
            into.key.accumulate(&part.key);
            into.value.accumulate(&part.value);
        }
    }
}
