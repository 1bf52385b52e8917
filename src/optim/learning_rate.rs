//! The learning rate of each step, as transformers' `get_*_schedule_with_warmup` gives it.

use crate::config::{LrSchedule, Optimizer};

/// `step` counts from 1, and `total` is the run's length.
pub fn learning_rate(settings: &Optimizer, step: u64, total: u64) -> f64 {
    // The nudge keeps 0.29 of 100 steps from rounding down to 28.
    let by_ratio = settings.warmup_ratio.map(|ratio| (ratio * total as f64 + 1e-9) as u64);
    let warmup = settings.warmup_steps.or(by_ratio).unwrap_or(0);
    let done = step - 1;
    if done < warmup {
        return settings.lr * done as f64 / warmup as f64;
    }
    let progress = (done - warmup) as f64 / total.saturating_sub(warmup).max(1) as f64;
    let decay = match settings.schedule {
        LrSchedule::Constant => return settings.lr,
        LrSchedule::Linear => 1.0 - progress,
        LrSchedule::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
    };
    settings.min_lr + (settings.lr - settings.min_lr) * decay
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_learning_rate_warms_up_from_zero_and_decays_to_the_floor() {
        let root_half = 0.5_f64.sqrt();
        for (schedule, min_lr, want) in [
            (LrSchedule::Constant, 0.0, [0.0, 2.0, 4.0, 4.0, 4.0, 4.0]),
            (LrSchedule::Linear, 0.0, [0.0, 2.0, 4.0, 3.0, 2.0, 1.0]),
            (LrSchedule::Cosine, 2.0, [0.0, 2.0, 4.0, 3.0 + root_half, 3.0, 3.0 - root_half]),
        ] {
            let settings = Optimizer { lr: 4.0, min_lr, schedule, warmup_ratio: Some(0.45), ..Optimizer::default() };
            assert!(
                (1..=6).zip(want).all(|(step, want)| (learning_rate(&settings, step, 6) - want).abs() < 1e-12),
                "{schedule}"
            );
        }
        let settings = Optimizer { lr: 29.0, warmup_ratio: Some(0.29), ..Optimizer::default() };
        assert_eq!(learning_rate(&settings, 29, 100), 28.0);
    }
}
