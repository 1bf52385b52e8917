//! Chooses between the two CPU kernels. Both passes must choose the same, since the kernels save different things.

use tch::Tensor;

use super::{Attention, Heads, Saved, flash};
#[cfg(target_arch = "x86_64")]
use {super::blocks, crate::device::threads, crate::ops::matmul::packed::Simd};

/// The instruction set for [`blocks`], or None to use libtorch's kernel. That one divides a little work better among
/// many threads.
#[cfg(target_arch = "x86_64")]
fn simd_for(attention: &Attention, heads: &Heads) -> Option<Simd> {
    Simd::widest().filter(|_| blocks::task_count(attention, heads) >= threads::count())
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd_for(attention, heads) {
        return blocks::forward(simd, attention, heads);
    }
    flash::forward(attention, heads)
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd_for(attention, heads) {
        return blocks::backward(simd, attention, heads, saved, grad, grads);
    }
    flash::backward(attention, heads, saved, grad, grads);
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::*;
    use crate::ops::attention::{Rows, reference};
    use crate::ops::cases::relative_error;
    use crate::ops::segment::random_segments;

    /// Checks a kernel against the reference, on random rows, prefixes, windows and head sizes. It does so whichever
    /// kernel this machine would choose.
    fn check(
        forward: impl Fn(&Attention, &Heads) -> Saved,
        backward: impl Fn(&Attention, &Heads, &Saved, &Tensor, &Heads),
    ) {
        let mut random = fastrand::Rng::with_seed(11);
        for case in 0..40 {
            let segments = random_segments(&mut random, 1 + case % 4, if case % 3 == 0 { 900 } else { 130 });
            let end = segments[segments.len() - 1].tokens.end;
            let kv_heads = random.i64(1..3);
            let group = random.i64(1..4);
            let dim = random.i64(1..40);
            let normal = |heads| Tensor::randn([end as i64, heads, dim], (Kind::Float, Device::Cpu));
            let fresh = || Heads { query: normal(kv_heads * group), key: normal(kv_heads), value: normal(kv_heads) };
            let rows = Rows::new(&segments, Device::Cpu);
            let window = random.bool().then(|| random.usize(2..if case % 2 == 0 { 700 } else { 100 }));
            let attention = Attention { rows: &rows, scale: 0.3, window, dropout: None, sinks: None };
            let heads = rows.with_prefixes(&fresh());
            let grad = normal(kv_heads * group);
            let got = fresh();
            let want = fresh();

            let saved = forward(&attention, &heads);
            rows.summing_prefixes(&got, |grads| backward(&attention, &heads, &saved, &grad, grads));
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
                |attention, heads| blocks::forward(simd, attention, heads),
                |attention, heads, saved, grad, grads| blocks::backward(simd, attention, heads, saved, grad, grads),
            );
        }
    }
}
