//! Counter-based random numbers. Each is a pure function of the seed and of where it is used, so it is the same on
//! every mesh.
//!
//! A resumed run depends on these exact bits. They must stay the same in every release.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// `purpose` gives each use of the same seed an independent stream.
    pub fn new(seed: u64, purpose: &str) -> Self {
        purpose.bytes().fold(Self(0).with(seed), |key, byte| key.with(byte.into()))
    }

    /// Derives the key for item `index` of this stream, by SplitMix64's step and finalizer.
    #[inline]
    pub fn with(self, index: u64) -> Self {
        let mut bits = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    pub fn bits(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Uniform in `0..bound`.
    pub fn below(self, bound: usize) -> usize {
        ((u128::from(self.0) * bound as u128) >> 64) as usize
    }

    /// Uniform in (0, 1).
    pub fn uniform(self) -> f32 {
        open_unit(self.bits())
    }

    /// Standard normal, by the Box-Muller transform of the key's two halves.
    pub fn normal(self) -> f32 {
        let radius = (-2.0 * self.uniform().ln()).sqrt();
        let angle = std::f32::consts::TAU * open_unit(self.0 as u32);
        radius * angle.cos()
    }
}

/// Maps random bits to the open interval (0, 1).
fn open_unit(bits: u32) -> f32 {
    ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sequence_is_splitmix64() {
        assert_eq!(Key(0).with(0), Key(0xe220_a839_7b1d_cdaf));
        assert_eq!(Key(0).with(1), Key(0x6e78_9e6a_a1b9_65f4));
    }

    #[test]
    fn normal_values_have_unit_variance() {
        let values: Vec<_> = (0..100_000).map(|index| f64::from(Key::new(7, "test").with(index).normal())).collect();
        let moment = |power| values.iter().map(|value| value.powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() < 0.01);
        assert!((moment(2) - 1.0).abs() < 0.02);
        assert!((moment(4) - 3.0).abs() < 0.1);
    }
}
