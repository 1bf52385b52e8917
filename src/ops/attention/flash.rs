//! libtorch's CPU flash attention, which knows no row boundaries and so is called for each tile.
//!
//! Its causal mask starts at the first key, so a window or a shared prefix needs an explicit mask.

use tch::{Device, Tensor};

use super::cpu::HeadGroup;
use super::rows::Tile;
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, threads};

/// A batch of one, in fp32.
fn batched(heads: &Tensor) -> Tensor {
    heads.fp32().unsqueeze(0)
}

impl HeadGroup {
    fn of(&self, heads: &Heads) -> Heads {
        let Heads { query, key, value } = self.tile.of(heads);
        let kv_head = self.kv_head..self.kv_head + 1;
        Heads {
            query: query.rows(self.query_heads.clone()),
            key: key.rows(kv_head.clone()),
            value: value.rows(kv_head),
        }
    }

    fn of_output(&self, output: &Tensor) -> Tensor {
        self.tile.of_output(output).rows(self.query_heads.clone())
    }
}

/// Gives each thread whole tasks if there are enough. If not, libtorch divides each task among the threads.
fn map<'a, T: Send + 'a, R: Send + 'a>(
    tasks: Vec<T>,
    work: impl Fn(T) -> R + Sync + 'a,
) -> Box<dyn Iterator<Item = R> + 'a> {
    match tasks.len() < threads::count() {
        true => Box::new(tasks.into_iter().map(work)),
        false => Box::new(threads::in_waves(tasks.into_iter(), work)),
    }
}

/// Each task makes its own, since all of a long row's together would be quadratic.
fn mask(tile: &Tile, window: Option<usize>) -> Option<Tensor> {
    (!tile.is_plain_causal(window)).then(|| tile.mask(window, Device::Cpu))
}

pub fn forward(attention: &Attention, groups: Vec<HeadGroup>, heads: &Heads) -> Saved {
    let (output, window) = (Tensor::empty(heads.query.size(), heads.query.options()), attention.window);
    let tasks = groups.into_iter().map(|group| (group.of(heads), group.of_output(&output), group.tile));
    let log_totals = map(tasks.collect(), |(Heads { query, key, value }, output, tile)| {
        let mask = mask(&tile, window);
        let (part, logsumexp) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
            &batched(&query),
            &batched(&key),
            &batched(&value),
            0.0,
            mask.is_none(),
            mask.as_ref(),
            None,
        );
        output.assign(&part.get(0));
        logsumexp
    });
    Saved { extras: log_totals.collect(), output }
}

pub fn backward(
    attention: &Attention,
    groups: Vec<HeadGroup>,
    heads: &Heads,
    saved: &Saved,
    grad: &Tensor,
    grads: &Heads,
) {
    let window = attention.window;
    let places: Vec<_> = groups.iter().map(|group| group.of(grads)).collect();
    let tasks = groups.into_iter().zip(&saved.extras).map(|(group, logsumexp)| {
        (
            group.of(heads),
            [grad, &saved.output].map(|tokens| group.of_output(tokens)),
            logsumexp.shallow_clone(),
            group.tile,
        )
    });
    let parts = map(tasks.collect(), |(Heads { query, key, value }, [grad, output], logsumexp, tile)| {
        let mask = mask(&tile, window);
        let (query, key, value) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu_backward(
            &batched(&grad),
            &batched(&query),
            &batched(&key),
            &batched(&value),
            &batched(&output),
            &logsumexp,
            0.0,
            mask.is_none(),
            mask.as_ref(),
            None,
        );
        Heads { query: query.get(0), key: key.get(0), value: value.get(0) }
    });
    Tile::collect(grads, places.into_iter().zip(parts));
}
