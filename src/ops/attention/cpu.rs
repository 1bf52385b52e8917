//! Chooses between the two CPU kernels. Both passes choose alike, since only [`flash`] saves anything.

use tch::Tensor;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::{Attention, Heads, Saved, flash};

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    #[cfg(target_arch = "x86_64")]
    if avx2::suits(attention, heads) {
        return avx2::forward(attention, heads);
    }
    flash::forward(attention, heads)
}

pub fn backward(attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    #[cfg(target_arch = "x86_64")]
    if avx2::suits(attention, heads) {
        return avx2::backward(attention, heads, grad, grads);
    }
    flash::backward(attention, heads, saved, grad, grads);
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::*;
    use crate::ops::attention::{Rows, Segment, reference};
    use crate::ops::cases::relative_error;

    type Forward = fn(&Attention, &Heads) -> Saved;
    type Backward = fn(&Attention, &Heads, &Saved, &Tensor, &Heads);

    /// Random rows, prefixes, windows and head sizes against the reference, whichever kernel this machine would choose.
    fn check(forward: Forward, backward: Backward) {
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

            let saved = forward(&attention, &heads);
            rows.summing_prefixes(&got, |grads| backward(&attention, &heads, &saved, &grad, grads));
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
    fn the_avx2_kernel_matches_the_reference() {
        check(avx2::forward, |attention, heads, _, grad, grads| avx2::backward(attention, heads, grad, grads));
    }
}
