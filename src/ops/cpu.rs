//! What the CPU kernels share.
//!
//! The kernels are plain loops that the compiler vectorises, once for each instruction set that `multiversion`
//! chooses among at run time. They compute in fp32, and half-precision tensors are converted on the way in and out.

use tch::{Kind, Tensor};

use crate::device::TensorExt;

/// The rows in one task, which is the unit of work that a thread takes.
pub const ROWS_PER_TASK: usize = 16;
/// The elements of a flat buffer in one task.
pub const ELEMENTS_PER_TASK: usize = 1 << 15;
/// A reduction keeps this many independent partial results, so that it can be vectorised.
const LANES: usize = 16;

/// The sum of `term` over pairs of elements.
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a_blocks, a_rest) = a.as_chunks::<LANES>();
    let (b_blocks, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).sum::<f32>()
}

#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    sum_pairs(values, values, |value, _| term(value))
}

#[inline(always)]
pub fn max(row: &[f32]) -> f32 {
    let (blocks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = if block[lane] > lanes[lane] { block[lane] } else { lanes[lane] };
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// `e^x` to about 2 units in the last place, with no branch or call, so that loops over it vectorise.
///
/// It is 0 below -60, because smaller results soon become subnormal numbers, which slow a matmul down many times over.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let bounded = x.clamp(-60.0, 60.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let exponent = shifted - ROUNDER;
    let r = bounded - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power_of_two }
}

/// A function's value and its derivative, at one point.
pub struct Point {
    pub value: f32,
    pub slope: f32,
}

#[inline(always)]
pub fn sigmoid(x: f32) -> Point {
    let value = 1.0 / (1.0 + exp(-x));
    Point { value, slope: value * (1.0 - value) }
}

#[inline(always)]
pub fn silu(x: f32) -> Point {
    let gate = sigmoid(x).value;
    Point { value: x * gate, slope: gate * (1.0 + x * (1.0 - gate)) }
}

/// `sums += a * b`, element by element.
#[inline(always)]
pub fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum += a * b;
    }
}

/// `sums += factor * values`.
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// Lets an fp32 kernel overwrite a tensor of any precision.
pub struct Fp32Output<'a> {
    /// The destination itself if that is fp32, and otherwise a buffer of its shape.
    pub values: Tensor,
    destination: &'a Tensor,
}

impl<'a> Fp32Output<'a> {
    pub fn new(destination: &'a Tensor) -> Self {
        let values = match destination.kind() {
            Kind::Float => destination.shallow_clone(),
            _ => Tensor::empty(destination.size(), (Kind::Float, destination.device())),
        };
        Self { values, destination }
    }

    pub fn finish(self) {
        if self.destination.kind() != Kind::Float {
            self.destination.assign(&self.values);
        }
    }
}

/// Lets an fp32 kernel change a tensor of any precision in place.
pub fn in_fp32(tensor: &Tensor, change: impl FnOnce(&mut Tensor)) {
    let mut fp32 = tensor.fp32();
    change(&mut fp32);
    if tensor.kind() != Kind::Float {
        tensor.assign(&fp32);
    }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_accurate_and_propagates_nan() {
        for x in (-60_000..60_000).map(|step| step as f32 / 1000.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) - exact).abs() < 3e-7 * exact, "{x}");
        }
        assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) == 0.0);
    }
}
