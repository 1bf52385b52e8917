//! fp16's dynamic loss scale, which keeps small gradients from rounding to zero.

use serde::{Deserialize, Serialize};

const INITIAL_SCALE: f64 = 65_536.0;
const STEPS_BEFORE_GROWTH: u64 = 2000;
/// A gradient that overflows even here is not finite at any scale.
const MIN_SCALE: f64 = 1.0 / 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub value: f64,
    /// Steps since `value` last changed.
    good_steps: u64,
}

impl LossScale {
    pub fn new(initial: Option<f64>) -> Self {
        Self { value: initial.unwrap_or(INITIAL_SCALE), good_steps: 0 }
    }

    /// The scale to do an overflowed step again with, if a lower one could help.
    pub fn after_overflow(self) -> Option<Self> {
        (self.value > MIN_SCALE).then(|| Self::new(Some(self.value / 2.0)))
    }

    pub fn after_good_step(self) -> Self {
        if self.good_steps + 1 == STEPS_BEFORE_GROWTH {
            Self::new(Some(self.value * 2.0))
        } else {
            Self { good_steps: self.good_steps + 1, ..self }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_halves_grows_back_and_gives_up() {
        let lowered = LossScale::new(None).after_good_step().after_overflow().unwrap();
        let after = |steps| (0..steps).fold(lowered, |scale, _| scale.after_good_step()).value;
        assert_eq!([after(0), after(1999), after(2000)], [32_768.0, 32_768.0, 65_536.0]);
        assert_eq!(
            std::iter::successors(Some(lowered), |scale| scale.after_overflow()).last().unwrap().value,
            MIN_SCALE
        );
    }
}
