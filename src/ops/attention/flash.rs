//! libtorch's CPU flash attention, which takes no `cu_seqlens` and so is called once for each tile.
//!
//! Its causal mask starts at the first key, so a window or a shared prefix needs an explicit mask.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::rows::{Tile, TileGradients};
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, empty, threads};

/// The heads as a batch of one, in fp32.
fn batched(heads: &Tensor) -> Tensor {
    heads.fp32().unsqueeze(0)
}

/// One KV head of one tile, with the query heads that share it.
struct HeadGroup {
    tile: Tile,
    kv_head: usize,
    query_heads: Range<usize>,
}

fn groups(attention: &Attention, heads: &Heads) -> Vec<HeadGroup> {
    let kv_heads = heads.key.column_count();
    let group_size = heads.query.column_count() / kv_heads;
    let mut groups = Vec::new();
    for tile in attention.rows.tiles(attention.window, false) {
        for kv_head in 0..kv_heads {
            let query_heads = kv_head * group_size..(kv_head + 1) * group_size;
            groups.push(HeadGroup { tile: tile.clone(), kv_head, query_heads });
        }
    }
    groups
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
    if tasks.len() < threads::count() {
        Box::new(tasks.into_iter().map(work))
    } else {
        Box::new(threads::map_in_batches(tasks.into_iter(), work))
    }
}

/// Each task makes its own mask, since all the masks of a long row together would take quadratic memory.
fn mask(tile: &Tile, window: Option<usize>) -> Option<Tensor> {
    (!tile.is_plain_causal(window)).then(|| tile.mask(window, Device::Cpu))
}

/// A group's views of the tensors.
struct ForwardTask {
    heads: Heads,
    output: Tensor,
    tile: Tile,
}

struct BackwardTask {
    heads: Heads,
    grad: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    tile: Tile,
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let groups = groups(attention, heads);
    let output = Tensor::empty(heads.query.size(), heads.query.options());
    let &Attention { window, scale, .. } = attention;
    let tasks = groups.iter().map(|group| ForwardTask {
        heads: group.of(heads),
        output: group.of_output(&output),
        tile: group.tile.clone(),
    });
    let logsumexps = map(tasks.collect(), |ForwardTask { heads, output, tile }| {
        let mask = mask(&tile, window);
        let (part, logsumexp) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
            &batched(&heads.query),
            &batched(&heads.key),
            &batched(&heads.value),
            0.0,
            mask.is_none(),
            mask.as_ref(),
            Some(scale),
        );
        output.assign(&part.get(0));
        logsumexp
    });
    let extras = Vec::from_iter(logsumexps);
    let logsumexp = attention.sinks.map(|_| {
        let all = empty([output.row_count(), output.column_count()], (Kind::Float, Device::Cpu));
        for (group, own) in groups.iter().zip(&extras) {
            group.of_output(&all).assign(&own.get(0));
        }
        all
    });
    Saved { output, extras, logsumexp }
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let &Attention { window, scale, .. } = attention;
    let groups = groups(attention, heads);
    let destinations: Vec<_> = groups.iter().map(|group| group.of(grads)).collect();
    let tasks = groups.into_iter().zip(&saved.extras).map(|(group, logsumexp)| BackwardTask {
        heads: group.of(heads),
        grad: group.of_output(grad),
        output: group.of_output(&saved.output),
        logsumexp: logsumexp.shallow_clone(),
        tile: group.tile,
    });
    let parts = map(tasks.collect(), |BackwardTask { heads, grad, output, logsumexp, tile }| {
        let mask = mask(&tile, window);
        let (query, key, value) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu_backward(
            &batched(&grad),
            &batched(&heads.query),
            &batched(&heads.key),
            &batched(&heads.value),
            &batched(&output),
            &logsumexp,
            0.0,
            mask.is_none(),
            mask.as_ref(),
            Some(scale),
        );
        Heads { query: query.get(0), key: key.get(0), value: value.get(0) }
    });
    let tiles = destinations.into_iter().zip(parts).map(|(destination, values)| TileGradients { destination, values });
    Tile::collect(grads, tiles);
}
