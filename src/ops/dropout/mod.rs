//! Dropout whose mask is a function of the token, the site and the global column. Nothing is saved, and neither the
//! mesh nor recomputation can change it.
//!
//! ```text
//! bits[t, c] = hash(token_keys[t] ^ hash(site + first_column + c))
//! y[t, c]    = x[t, c] / (1 - rate) if bits[t, c] >= rate * 2^32, else 0    x, y: [tokens, width]
//! ```

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;
pub(super) use cuda::Mask;

/// The multipliers in the two rounds of [`hash`].
const FIRST_MULTIPLIER: u32 = 0x21f0_aaad;
const SECOND_MULTIPLIER: u32 = 0x735a_2d97;

pub struct Dropout<'a> {
    pub rate: f64,
    /// `[tokens]` in int64. Each has 32 random bits, derived from the seed, the step, the row and the position.
    pub token_keys: &'a Tensor,
    /// Random bits that identify this dropout within the model.
    pub site: u32,
    /// The global index of the input's first column.
    pub first_column: usize,
}

impl Dropout<'_> {
    /// This serves as the backward pass too, which applies the same mask to the gradient.
    pub fn apply(&self, kernels: &Kernels, x: &Tensor) -> Tensor {
        match kernels {
            Kernels::Cpu if x.numel() > 0 => cpu::apply(self, &x.fp32()).to_kind(x.kind()),
            Kernels::Cuda(gpu) => cuda::apply(&**gpu, self, x),
            _ => (self.factors(x.column_count()) * x).to_kind(x.kind()),
        }
    }

    /// `[tokens, width]` in fp32: 0 where an element is dropped, and otherwise `1 / (1 - rate)`.
    pub fn factors(&self, width: usize) -> Tensor {
        let columns = Tensor::arange(width as i64, (Kind::Int64, self.token_keys.device())) + self.first_column as i64;
        let column_keys = hash_tensor((columns + i64::from(self.site)).bitwise_and(i64::from(u32::MAX)));
        let bits = hash_tensor(self.token_keys.unsqueeze(1).bitwise_xor_tensor(&column_keys));
        bits.ge(i64::from(self.threshold())).fp32() * f64::from(self.scale())
    }

    /// An element is dropped if its bits are below this.
    fn threshold(&self) -> u32 {
        (self.rate * 2_f64.powi(32)) as u32
    }

    fn scale(&self) -> f32 {
        (1.0 - self.rate).recip() as f32
    }
}

/// A 32-bit hash. Its multipliers are below 2^31, so that the reference can compute it in int64.
#[inline(always)]
fn hash(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(FIRST_MULTIPLIER);
    let bits = (bits ^ (bits >> 15)).wrapping_mul(SECOND_MULTIPLIER);
    bits ^ (bits >> 15)
}

fn hash_tensor(bits: Tensor) -> Tensor {
    let xor_shift = |bits: Tensor, shift: i64| bits.bitwise_xor_tensor(&bits.bitwise_right_shift_tensor_scalar(shift));
    let multiply = |bits: Tensor, multiplier: u32| (bits * i64::from(multiplier)).bitwise_and(i64::from(u32::MAX));
    let bits = multiply(xor_shift(bits, 16), FIRST_MULTIPLIER);
    let bits = multiply(xor_shift(bits, 15), SECOND_MULTIPLIER);
    xor_shift(bits, 15)
}
