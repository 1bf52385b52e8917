//! RoPE's frequencies, for each scaling that a config can name.

use std::f64::consts::TAU;
use std::ops::Range;

use serde_json::{Value, json};

use crate::error::Result;
use crate::model::hf_config::{HfConfig, MAX_POSITIONS};
use crate::model::spec::Rope;

pub struct ScaledRope {
    pub rope: Rope,
    /// `max_position_embeddings`, or more where the scaling stretches the model beyond that.
    pub max_positions: usize,
}

pub fn read_rope(config: HfConfig, head_dim: usize, mut max_positions: usize) -> Result<ScaledRope> {
    if !head_dim.is_multiple_of(2) {
        return Err(config.refuse("head_dim", "must be even for RoPE"));
    }
    let settings = rope_settings(config)?;
    let theta = settings.positive("rope_theta", config.positive("rope_theta", 10_000.0)?)?;
    let original_key = "original_max_position_embeddings";
    let original_positions: f64 = config.or(original_key, settings.or(original_key, max_positions as f64)?)?;
    if !(1.0..=MAX_POSITIONS as f64).contains(&original_positions) {
        return Err(config.refuse(original_key, format!("must be from 1 to {MAX_POSITIONS}")));
    }

    let mut attention_factor = 1.0;
    let frequencies = match settings.or("rope_type", settings.or("type", "default".to_owned())?)?.as_str() {
        "default" => interpolated(theta, head_dim, 1.0, |_, _| 0.0),
        "linear" => interpolated(theta, head_dim, settings.required("factor")?, |_, _| 1.0),
        "llama3" => {
            let low: f64 = settings.required("low_freq_factor")?;
            let high: f64 = settings.required("high_freq_factor")?;
            interpolated(theta, head_dim, settings.required("factor")?, |_, frequency| {
                let rotations = original_positions * frequency / TAU;
                (high - rotations) / (high - low)
            })
        }
        "yarn" => {
            let factor = settings.or("factor", max_positions as f64 / original_positions)?;
            let ramp = yarn_ramp(settings, head_dim, theta, original_positions)?;
            attention_factor = yarn_attention_factor(settings, factor)?;
            max_positions = max_positions.max((factor * original_positions) as usize);
            interpolated(theta, head_dim, factor, |pair, _| (pair as f64 - ramp.start) / (ramp.end - ramp.start))
        }
        other => {
            let problem = format!("{other:?} is not supported; default, linear, llama3 and yarn are");
            return Err(settings.refuse("rope_type", problem));
        }
    };
    if max_positions > MAX_POSITIONS {
        return Err(settings.refuse("factor", format!("stretches the model past {MAX_POSITIONS} positions")));
    }
    if !frequencies.iter().all(|frequency| frequency.is_finite()) {
        return Err(settings.refuse("rope_theta", "with this scaling gives no finite frequencies"));
    }
    Ok(ScaledRope { rope: Rope { frequencies, attention_factor }, max_positions })
}

/// transformers 4 writes `rope_scaling` beside `rope_theta`, and version 5 puts everything in `rope_parameters`.
fn rope_settings(config: HfConfig) -> Result<HfConfig> {
    let table = config.table("rope_scaling")?.or(config.table("rope_parameters")?);
    let settings = table.unwrap_or(HfConfig { json: &Value::Null, ..config });
    config.only("partial_rotary_factor", &[json!(1)])?;
    settings.only("partial_rotary_factor", &[json!(1)])?;
    settings.only("full_attention", &[])?;
    settings.only("sliding_attention", &[])?;
    Ok(settings)
}

/// Every scaling blends each frequency with that frequency divided by `factor`. `weight` gives the weight of the
/// latter, from the pair's index and its unscaled frequency, and is clamped to between 0 and 1.
fn interpolated(theta: f64, head_dim: usize, factor: f64, weight: impl Fn(usize, f64) -> f64) -> Vec<f32> {
    let frequency_of = |pair: usize| {
        // This is computed in fp32, as transformers does it, since far positions magnify the last bit.
        let unscaled = f64::from((theta as f32).powf(2.0 * pair as f32 / head_dim as f32).recip());
        let weight = weight(pair, unscaled).clamp(0.0, 1.0);
        (unscaled * (1.0 - weight + weight / factor)) as f32
    };
    (0..head_dim / 2).map(frequency_of).collect()
}

/// The pairs over which YaRN goes from keeping a frequency to interpolating it fully.
fn yarn_ramp(settings: HfConfig, head_dim: usize, theta: f64, original_positions: f64) -> Result<Range<f64>> {
    let pair_with_rotations =
        |rotations: f64| head_dim as f64 * (original_positions / (rotations * TAU)).ln() / (2.0 * theta.ln());
    let mut first = pair_with_rotations(settings.or("beta_fast", 32.0)?);
    let mut last = pair_with_rotations(settings.or("beta_slow", 1.0)?);
    if settings.or("truncate", true)? {
        first = first.floor();
        last = last.ceil();
    }
    first = first.max(0.0);
    last = last.min(head_dim as f64 - 1.0);
    if first == last {
        last += 0.001;
    }
    Ok(first..last)
}

fn yarn_attention_factor(settings: HfConfig, factor: f64) -> Result<f64> {
    let with_mscale = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let mscale = settings.or("mscale", 0.0)?;
    let mscale_all_dim = settings.or("mscale_all_dim", 0.0)?;
    let has_both = mscale != 0.0 && mscale_all_dim != 0.0;
    let default = if has_both { with_mscale(mscale) / with_mscale(mscale_all_dim) } else { with_mscale(1.0) };
    settings.or("attention_factor", default)
}
