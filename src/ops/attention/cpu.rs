//! Cuts attention into work for a CPU's threads, and chooses between the two kernels that do it. Both passes must
//! choose the same kernel, since only [`flash`] saves anything for the backward pass.

use std::ops::Range;

use tch::Tensor;

use super::rows::Tile;
use super::{Attention, Heads, Saved, flash};
use crate::device::TensorExt;
#[cfg(target_arch = "x86_64")]
use {super::blocks, crate::device::threads, crate::ops::matmul::packed::Simd};

/// One KV head of one tile, with the query heads that share it.
pub struct HeadGroup {
    pub tile: Tile,
    pub kv_head: usize,
    pub query_heads: Range<usize>,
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

/// The instruction set for [`blocks`], or None to use libtorch's kernel. That one divides the work better when there
/// are fewer groups than threads, and it has the log-sum-exps that sinks need.
#[cfg(target_arch = "x86_64")]
fn simd_for(attention: &Attention, groups: &[HeadGroup]) -> Option<Simd> {
    if groups.len() < threads::count() || attention.sinks.is_some() { None } else { Simd::widest() }
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let groups = groups(attention, heads);
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd_for(attention, &groups) {
        return blocks::forward(simd, attention, groups, heads);
    }
    flash::forward(attention, groups, heads)
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let groups = groups(attention, heads);
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd_for(attention, &groups) {
        return blocks::backward(simd, attention, groups, heads, grad, grads);
    }
    flash::backward(attention, groups, heads, saved, grad, grads);
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::*;
    use crate::ops::attention::{Rows, Segment, reference};
    use crate::ops::cases::relative_error;

    /// Checks a kernel against the reference, on random rows, prefixes, windows and head sizes. It does so whichever
    /// kernel this machine would choose.
    fn check(
        forward: impl Fn(&Attention, Vec<HeadGroup>, &Heads) -> Saved,
        backward: impl Fn(&Attention, Vec<HeadGroup>, &Heads, &Saved, &Tensor, &Heads),
    ) {
        let mut random = fastrand::Rng::with_seed(11);
        for case in 0..40 {
            let mut segments = Vec::<Segment>::new();
            let mut end = 0;
            for _ in 0..random.usize(1..4) {
                let tokens = end..end + random.usize(1..if case == 0 { 900 } else { 130 });
                let prefix = match segments.first() {
                    Some(first) if random.bool() => first.tokens.clone(),
                    _ => 0..0,
                };
                end = tokens.end;
                segments.push(Segment { tokens, prefix });
            }
            let kv_heads = random.i64(1..3);
            let group = random.i64(1..4);
            let dim = random.i64(1..40);
            let normal = |heads| Tensor::randn([end as i64, heads, dim], (Kind::Float, Device::Cpu));
            let fresh = || Heads { query: normal(kv_heads * group), key: normal(kv_heads), value: normal(kv_heads) };
            let rows = Rows::new(&segments, Device::Cpu);
            let window = random.bool().then(|| random.usize(2..100));
            let attention = Attention { rows: &rows, scale: 0.3, window, dropout: None, sinks: None };
            let heads = rows.with_prefixes(&fresh());
            let grad = normal(kv_heads * group);
            let got = fresh();
            let want = fresh();

            let groups = || groups(&attention, &heads);
            let saved = forward(&attention, groups(), &heads);
            rows.summing_prefixes(&got, |grads| backward(&attention, groups(), &heads, &saved, &grad, grads));
            let plain = reference::forward(&attention, &heads);
            rows.summing_prefixes(&want, |grads| reference::backward(&attention, &heads, &plain, &grad, grads));
            for (got, want) in
                [(saved.output, plain.output), (got.query, want.query), (got.key, want.key), (got.value, want.value)]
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
    fn the_blocked_kernel_matches_the_reference() {
        for simd in Simd::available() {
            check(
                |attention, groups, heads| blocks::forward(simd, attention, groups, heads),
                |attention, groups, heads, _, grad, grads| {
                    blocks::backward(simd, attention, groups, heads, grad, grads)
                },
            );
        }
    }
}
