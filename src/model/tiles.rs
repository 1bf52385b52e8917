//! Tiles: the parts in which a long micro-batch goes through a feed-forward block, when nothing of it is saved.

use std::ops::Range;

use tch::Tensor;

use super::batch::TokenSet;
use super::spec::ModelSpec;
use super::tensor_parallel::TensorParallel;
use crate::data::MicroBatch;
use crate::device::TensorExt;
use crate::mesh::{offset, overlap, split};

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

    /// Cuts `tokens` into at least one tile. Under sequence parallelism a tile has some of each tensor rank's tokens.
    pub fn cut(self, tokens: &TokenSet, tensor_parallel: &dyn TensorParallel) -> Vec<Tile> {
        let parts = tensor_parallel.token_parts();
        let part_length = tokens.count.div_ceil(parts);
        // The last part is short by fewer tokens than there are parts. With at least that many of each part in a tile,
        // only the last tile lacks any, and the ranks divide it just as they would a micro-batch of its size.
        let count = tokens.count.div_ceil(self.max_tokens).min(part_length / parts).max(1);
        let tile = |index: usize| {
            let rows = split(part_length, count, index);
            let of_part = |part: usize| overlap(&offset(&rows, part * part_length), &(0..tokens.count));
            let ranges = Vec::from_iter((0..parts).map(of_part).filter(|range| !range.is_empty()));
            let select = |values: &Tensor| match &ranges[..] {
                [] => values.rows(0..0),
                [only] => values.rows(only.clone()),
                _ => Tensor::cat(&Vec::from_iter(ranges.iter().map(|range| values.rows(range.clone()))), 0),
            };
            let count = ranges.iter().map(Range::len).sum();
            Tile {
                local_rows: overlap(&rows, &(0..tokens.local.len())),
                tokens: TokenSet {
                    count,
                    local: tensor_parallel.local_tokens(count),
                    dropout_keys: tokens.dropout_keys.as_ref().map(select),
                    segments: tokens.segments.as_ref().map(select),
                },
            }
        };
        (0..count).map(tile).collect()
    }
}
