//! Attention computed straight from its definition, a tile at a time. The backward pass recomputes the softmax.

use tch::{Kind, Tensor};

use super::rows::{Tile, TileGradients};
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, empty};
use crate::ops::dropout::Dropout;
use crate::random::Key;

/// One tile in fp32, with its heads as `[kv_heads, group, ..]` so that a KV head broadcasts over its queries.
struct ScoredTile {
    heads: Heads,
    scale: f64,
    probabilities: Tensor,
    /// Only sinks need it.
    logsumexp: Option<Tensor>,
    dropout: Option<Tensor>,
}

impl ScoredTile {
    fn new(attention: &Attention, tile: &Tile, heads: &Heads) -> Self {
        let Heads { query, key, value } = tile.of(heads);
        let head_count = query.row_count();
        let scale = attention.scale;
        let grouped = |heads: &Tensor| heads.fp32().unflatten(0, [key.row_count() as i64, -1]);
        let heads = Heads { query: grouped(&query), key: grouped(&key), value: grouped(&value) };
        let scores = heads.query.matmul(&heads.key.mt()) * scale + tile.mask(attention.window, query.device());
        let dropout = attention.dropout.as_ref().map(|dropout| {
            let token_keys = &dropout.token_keys.rows(tile.queries.clone());
            let factors_of_head = |head: usize| {
                let site = Key::new(dropout.site.into(), "head").with((dropout.first_head + head) as u64).bits();
                Dropout { rate: dropout.rate, token_keys, site, first_column: tile.first_position }
                    .factors(tile.keys.len())
            };
            grouped(&Tensor::stack(&(0..head_count).map(factors_of_head).collect::<Vec<_>>(), 0))
        });
        let logsumexp = attention.sinks.map(|_| scores.logsumexp(-1, false));
        Self { heads, scale, probabilities: scores.softmax(-1, Kind::Float), logsumexp, dropout }
    }

    fn dropped(&self, scores: &Tensor) -> Tensor {
        match &self.dropout {
            Some(factors) => scores * factors,
            None => scores.shallow_clone(),
        }
    }
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let output = Tensor::empty(heads.query.size(), heads.query.options());
    let per_query = [output.row_count(), output.column_count()];
    let logsumexp = attention.sinks.map(|_| empty(per_query, (Kind::Float, output.device())));
    for tile in attention.rows.tiles(attention.window, true) {
        let scored = ScoredTile::new(attention, &tile, heads);
        let attended = scored.dropped(&scored.probabilities).matmul(&scored.heads.value);
        tile.of_output(&output).assign(&attended.flatten(0, 1));
        if let (Some(all), Some(own)) = (&logsumexp, scored.logsumexp) {
            tile.of_output(all).assign(&own.flatten(0, 1));
        }
    }
    Saved { output, extras: Vec::new(), logsumexp }
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let kept = attention.kept_by_keys(saved);
    let parts = attention.rows.tiles(attention.window, true).into_iter().map(|tile| {
        let scored = ScoredTile::new(attention, &tile, heads);
        let Heads { query, key, value } = &scored.heads;
        let probabilities = &scored.probabilities;
        let grad = tile.of_output(grad).fp32().reshape_as(query);
        let weighted = scored.dropped(&grad.matmul(&value.mt())) * probabilities;
        let mut grad_dot_output = weighted.sum_dim_intlist(-1, true, Kind::Float);
        if let Some(kept) = &kept {
            grad_dot_output = tile.of_output(kept).reshape_as(&grad_dot_output) * grad_dot_output;
        }
        let grad_scores = (&weighted - probabilities * grad_dot_output) * scored.scale;
        let sum_over_group = |heads: Tensor| heads.sum_dim_intlist(1, false, Kind::Float);
        let part = Heads {
            query: grad_scores.matmul(key).flatten(0, 1),
            key: sum_over_group(grad_scores.mt().matmul(query)),
            value: sum_over_group(scored.dropped(probabilities).mt().matmul(&grad)),
        };
        TileGradients { destination: tile.of(grads), values: part }
    });
    Tile::collect(grads, parts);
}
