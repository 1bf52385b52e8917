//! Tiles: the parts in which a long micro-batch goes through a feed-forward block, when nothing of it is saved.

use std::ops::Range;

use tch::Tensor;

use super::spec::ModelSpec;
use super::tensor_parallel::TensorParallel;
use super::token_set::TokenSet;
use crate::data::MicroBatch;
use crate::device::TensorExt;
use crate::mesh::{offset, split};

#[derive(Clone, Copy)]
pub struct Tiling {
    /// The most tokens in a tile.
    pub max_tokens: usize,
}

pub struct Tile {
    /// Which of this rank's local tokens the tile has.
    pub local_rows: Range<usize>,
    /// The tile's tokens, as though they were a micro-batch.
    pub tokens: TokenSet,
}

impl Tiling {
    /// Tiles are large enough for the matrix products to run at full speed. Each expert gets only a part of the tokens.
    pub fn new(spec: &ModelSpec, on_gpu: bool) -> Self {
        let on_cpu = if spec.mixture().is_some() { 4096 } else { 1024 };
        Self { max_tokens: if on_gpu { 16_384 } else { on_cpu } }
    }

    /// The most tiles that any data-parallel or context rank has, in its micro-batch at this place in the step.
    pub fn max_count(self, batch: &MicroBatch, context_ranks: usize) -> usize {
        batch.max_tokens_on_any_rank.div_ceil(context_ranks).div_ceil(self.max_tokens).max(1)
    }

    /// Cuts `tokens` into at least one tile.
    pub fn cut(self, tokens: &TokenSet, tensor_parallel: TensorParallel) -> Vec<Tile> {
        let alignment = tensor_parallel.token_alignment();
        let units = tokens.count.div_ceil(alignment);
        let count = tokens.count.div_ceil(self.max_tokens).min(units).max(1);
        let tile = |index: usize| {
            let own_units = split(units, count, index);
            let range = own_units.start * alignment..tokens.count.min(own_units.end * alignment);
            let select = |values: &Tensor| values.rows(range.clone());
            let local = tensor_parallel.local_tokens(range.len());
            Tile {
                local_rows: offset(&(0..local.len()), tensor_parallel.local_tokens(range.start).len()),
                tokens: TokenSet {
                    count: range.len(),
                    local,
                    dropout_keys: tokens.dropout_keys.as_ref().map(select),
                    segments: tokens.segments.as_ref().map(select),
                },
            }
        };
        (0..count).map(tile).collect()
    }
}
