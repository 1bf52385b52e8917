//! A chart's axis: its range, its scale, and its ticks at round numbers.
//!
//! plotters 0.3.7 cannot replace this: it does not widen a range to end on ticks, gives a constant metric one tick, and
//! labels the ticks from 0 to 2e-5 as "0.0 0.0 0.00001 0.00002 0.00002".

/// Values that span this factor get a logarithmic axis, where the chart allows one.
pub const LOG_SPAN: f64 = 100.0;
/// The ticks are spaced so that the values span at most this many intervals.
const INTERVALS: f64 = 6.0;
/// Applied before `floor` and `ceil`, so that a rounding error does not move a whole number to its neighbour.
const EPSILON: f64 = 1e-6;
/// A larger value is drawn at the edge, so that no arithmetic on the range overflows.
const MAX_MAGNITUDE: f64 = 1e100;

pub struct Axis {
    low: f64,
    high: f64,
    pub logarithmic: bool,
    pub ticks: Vec<Tick>,
}

#[derive(Debug)]
pub struct Tick {
    pub value: f64,
    pub label: String,
}

impl Axis {
    /// An axis from 0 to the last step.
    pub fn steps(last: f64) -> Self {
        let high = last.max(1.0);
        Self::linear(0.0, high, round_interval(high).max(1.0))
    }

    /// A linear axis that covers `low..=high`, and starts and ends on a tick.
    pub fn values(low: f64, high: f64) -> Self {
        let mut low = low.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE);
        let mut high = high.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE);
        let magnitude = low.abs().max(high.abs());
        // A metric that is zero or nearly constant has no range of its own to put ticks in.
        if magnitude < 1.0 / MAX_MAGNITUDE {
            low = 0.0;
            high = 1.0;
        } else if high - low < magnitude * 1e-4 {
            low -= magnitude * 0.1;
            high += magnitude * 0.1;
        }
        let interval = round_interval(high - low);
        let first = (low / interval + EPSILON).floor();
        let last = (high / interval - EPSILON).ceil();
        Self::linear(first * interval, last * interval, interval)
    }

    /// An axis with ticks at powers of ten. `high` must be at least [`LOG_SPAN`] times `low`.
    pub fn logarithmic(low: f64, high: f64) -> Self {
        let low = low.clamp(1.0 / MAX_MAGNITUDE, MAX_MAGNITUDE / LOG_SPAN);
        let high = high.clamp(LOG_SPAN / MAX_MAGNITUDE, MAX_MAGNITUDE);
        let first_power = low.log10().floor() as i32;
        let last_power = high.log10().floor() as i32;
        let powers_per_tick = ((last_power - first_power) as usize).div_ceil(INTERVALS as usize).max(1);
        let mut ticks = Vec::new();
        for power in (first_power..=last_power).step_by(powers_per_tick) {
            let value = 10f64.powi(power);
            ticks.push(Tick { value, label: label(value, value, value) });
        }
        Self { low: 10f64.powi(first_power), high, logarithmic: true, ticks }
    }

    fn linear(low: f64, high: f64, interval: f64) -> Self {
        let first = (low / interval).round() as i64;
        let last = (high / interval + EPSILON).floor() as i64;
        let magnitude = low.abs().max(high.abs());
        let mut ticks = Vec::new();
        for multiple in first..=last {
            let value = multiple as f64 * interval;
            ticks.push(Tick { value, label: label(value, interval, magnitude) });
        }
        Self { low, high, logarithmic: false, ticks }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub fn fraction(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        (scale(value.clamp(self.low, self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))
    }
}

/// The distance between ticks for values that cover `span`. It is 1, 2 or 5 times a power of ten.
fn round_interval(span: f64) -> f64 {
    let min_interval = span / INTERVALS;
    let power = 10f64.powf(min_interval.log10().floor());
    let candidates = [power, 2.0 * power, 5.0 * power];
    candidates.into_iter().find(|&interval| interval >= min_interval).unwrap_or(10.0 * power)
}

/// Formats `value` with just enough decimals to tell apart ticks that are `interval` apart. The unit (none, "k", "M" or
/// an exponent) is chosen to suit `magnitude`, the largest absolute value on the axis.
fn label(value: f64, interval: f64, magnitude: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let exponent_of = |number: f64| (number.log10() + EPSILON).floor() as i32;
    let (exponent, unit) = match exponent_of(magnitude) {
        -2..=3 => (0, String::new()),
        4..=5 => (3, "k".into()),
        6..=8 => (6, "M".into()),
        exponent => (exponent, format!("e{exponent}")),
    };
    let decimals = (exponent - exponent_of(interval)).max(0) as usize;
    format!("{:.decimals$}{unit}", value / 10f64.powi(exponent))
}
