//! libtorch's CPU flash attention, which knows no row boundaries and so is called for each tile.
//!
//! Its causal mask starts at the first key, so a window or a shared prefix needs an explicit mask.

use tch::{Device, Tensor};

use super::rows::Tile;
use super::{Attention, Heads, Saved};
use crate::device::TensorExt;

/// A batch of one, in fp32.
fn batched(heads: &Tensor) -> Tensor {
    heads.fp32().unsqueeze(0)
}

fn explicit_mask(attention: &Attention, tile: &Tile) -> Option<Tensor> {
    (!tile.is_plain_causal(attention.window)).then(|| tile.mask(attention.window, Device::Cpu))
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let output = Tensor::empty(heads.query.size(), heads.query.options());
    let log_totals = attention.rows.tiles(attention.window, false).into_iter().map(|tile| {
        let (Heads { query, key, value }, mask) = (tile.of(heads), explicit_mask(attention, &tile));
        let (part, log_total) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
            &batched(&query),
            &batched(&key),
            &batched(&value),
            0.0,
            mask.is_none(),
            mask.as_ref(),
            None,
        );
        tile.of_output(&output).assign(&part.get(0));
        log_total
    });
    Saved { extras: log_totals.collect(), output }
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let tiles = attention.rows.tiles(attention.window, false);
    let parts = tiles.into_iter().zip(&saved.extras).map(|(tile, log_total)| {
        let (Heads { query, key, value }, mask) = (tile.of(heads), explicit_mask(attention, &tile));
        let (query, key, value) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu_backward(
            &batched(&tile.of_output(grad)),
            &batched(&query),
            &batched(&key),
            &batched(&value),
            &batched(&tile.of_output(&saved.output)),
            log_total,
            0.0,
            mask.is_none(),
            mask.as_ref(),
            None,
        );
        (tile, Heads { query: query.get(0), key: key.get(0), value: value.get(0) })
    });
    Tile::collect(grads, parts);
}
