//! Cuts attention into work for a CPU's threads, and chooses between the two kernels that do it. Both passes choose
//! alike, since only [`flash`] saves anything.

use std::ops::Range;

use tch::Tensor;

use super::rows::Tile;
use super::{Attention, Heads, Saved, flash};
use crate::device::TensorExt;
#[cfg(target_arch = "x86_64")]
use {super::blocks, crate::device::threads, crate::ops::matmul::packed::Vectors};

/// One KV head of one tile, with the query heads that share it.
pub struct HeadGroup {
    pub tile: Tile,
    pub kv_head: usize,
    pub query_heads: Range<usize>,
}

fn groups(attention: &Attention, heads: &Heads) -> Vec<HeadGroup> {
    let (kv_heads, size) = (heads.key.column_count(), heads.query.column_count() / heads.key.column_count());
    let of_tile = |tile: Tile| {
        let query_heads = move |kv_head| kv_head * size..(kv_head + 1) * size;
        (0..kv_heads).map(move |kv_head| HeadGroup { tile: tile.clone(), kv_head, query_heads: query_heads(kv_head) })
    };
    attention.rows.tiles(attention.window, false).into_iter().flat_map(of_tile).collect()
}

/// With fewer groups than threads, libtorch's kernel divides the work better.
#[cfg(target_arch = "x86_64")]
fn vectors_for(groups: &[HeadGroup]) -> Option<Vectors> {
    Vectors::widest().filter(|_| groups.len() >= threads::count())
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let groups = groups(attention, heads);
    #[cfg(target_arch = "x86_64")]
    if let Some(vectors) = vectors_for(&groups) {
        return blocks::forward(vectors, attention, groups, heads);
    }
    flash::forward(attention, groups, heads)
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let groups = groups(attention, heads);
    #[cfg(target_arch = "x86_64")]
    if let Some(vectors) = vectors_for(&groups) {
        return blocks::backward(vectors, attention, groups, heads, grad, grads);
    }
    flash::backward(attention, groups, heads, saved, grad, grads);
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::*;
    use crate::ops::attention::{Rows, Segment, reference};
    use crate::ops::cases::relative_error;

    /// Random rows, prefixes, windows and head sizes against the reference, whichever kernel this machine would choose.
    fn check(
        forward: impl Fn(&Attention, Vec<HeadGroup>, &Heads) -> Saved,
        backward: impl Fn(&Attention, Vec<HeadGroup>, &Heads, &Saved, &Tensor, &Heads),
    ) {
        let mut random = fastrand::Rng::with_seed(11);
        for case in 0..40 {
            let (mut segments, mut end) = (Vec::<Segment>::new(), 0);
            for _ in 0..random.usize(1..4) {
                let tokens = end..end + random.usize(1..if case == 0 { 900 } else { 130 });
                let prefix = segments.first().filter(|_| random.bool()).map_or(0..0, |first| first.tokens.clone());
                end = tokens.end;
                segments.push(Segment { tokens, prefix });
            }
            let (kv_heads, group, dim) = (random.i64(1..3), random.i64(1..4), random.i64(1..40));
            let normal = |heads| Tensor::randn([end as i64, heads, dim], (Kind::Float, Device::Cpu));
            let fresh = || Heads { query: normal(kv_heads * group), key: normal(kv_heads), value: normal(kv_heads) };
            let (rows, window) = (Rows::new(&segments, Device::Cpu), random.bool().then(|| random.usize(2..100)));
            let attention = Attention { rows: &rows, window, dropout: None };
            let (heads, grad, got, want) = (rows.with_prefixes(&fresh()), normal(kv_heads * group), fresh(), fresh());

            let groups = || groups(&attention, &heads);
            let saved = forward(&attention, groups(), &heads);
            rows.summing_prefixes(&got, |grads| backward(&attention, groups(), &heads, &saved, &grad, grads));
            rows.summing_prefixes(&want, |grads| reference::backward(&attention, &heads, &grad, grads));
            let output = reference::forward(&attention, &heads).output;
            for (got, want) in
                [(saved.output, output), (got.query, want.query), (got.key, want.key), (got.value, want.value)]
            {
                assert!(relative_error(&got, &want) < 2e-5, "case {case}");
            }
        }
    }

    #[test]
    fn libtorchs_kernel_matches_the_reference() {
        check(flash::forward, flash::backward);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_kernel_by_blocks_matches_the_reference() {
        for vectors in Vectors::available() {
            check(
                |attention, groups, heads| blocks::forward(vectors, attention, groups, heads),
                |attention, groups, heads, _, grad, grads| {
                    blocks::backward(vectors, attention, groups, heads, grad, grads)
                },
            );
        }
    }
}
