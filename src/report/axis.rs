//! An axis: its range, its scale, and round numbers to mark on it.

/// Values that span this factor get a logarithmic axis, where the chart allows one.
pub const LOG_SPAN: f64 = 100.0;
const INTERVALS: f64 = 6.0;
/// Keeps a rounding error from carrying a whole number over to the next.
const SLACK: f64 = 1e-6;
/// Beyond this a value is drawn at the edge, so that no arithmetic on the range overflows.
const LIMIT: f64 = 1e100;

pub struct Axis {
    low: f64,
    high: f64,
    pub logarithmic: bool,
    /// Each mark's value and label.
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From 0 to the last step.
    pub fn steps(last: f64) -> Self {
        let high = last.max(1.0);
        Self::linear(0.0, high, round_interval(high).max(1.0))
    }

    /// Covers `low..=high`, and starts and ends on a mark.
    pub fn values(low: f64, high: f64) -> Self {
        let (mut low, mut high) = (low.clamp(-LIMIT, LIMIT), high.clamp(-LIMIT, LIMIT));
        let size = low.abs().max(high.abs());
        if size < 1.0 / LIMIT {
            (low, high) = (0.0, 1.0);
        } else if high - low < size * 1e-4 {
            (low, high) = (low - size * 0.1, high + size * 0.1);
        }
        let interval = round_interval(high - low);
        let (first, last) = ((low / interval + SLACK).floor(), (high / interval - SLACK).ceil());
        Self::linear(first * interval, last * interval, interval)
    }

    /// Marks powers of ten. `high` must be at least [`LOG_SPAN`] times `low`.
    pub fn logarithmic(low: f64, high: f64) -> Self {
        let (low, high) = (low.clamp(1.0 / LIMIT, LIMIT / LOG_SPAN), high.clamp(LOG_SPAN / LIMIT, LIMIT));
        let (first, last) = (low.log10().floor() as i32, high.log10().floor() as i32);
        let powers = (first..=last).step_by(((last - first) as usize).div_ceil(INTERVALS as usize).max(1));
        let ticks = powers.map(|power| 10f64.powi(power)).map(|value| (value, label(value, value, value))).collect();
        Self { low: 10f64.powi(first), high, logarithmic: true, ticks }
    }

    fn linear(low: f64, high: f64, interval: f64) -> Self {
        let marks = (low / interval).round() as i64..=(high / interval + SLACK).floor() as i64;
        let size = low.abs().max(high.abs());
        let ticks = marks.map(|mark| mark as f64 * interval).map(|value| (value, label(value, interval, size)));
        Self { low, high, logarithmic: false, ticks: ticks.collect() }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub fn fraction(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        (scale(value.clamp(self.low, self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))
    }
}

/// 1, 2 or 5 times a power of ten.
fn round_interval(span: f64) -> f64 {
    let least = span / INTERVALS;
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|round| *round >= least).unwrap_or(10.0 * power)
}

/// Just the digits that tell marks `interval` apart, in a unit that suits an axis which reaches `size`.
fn label(value: f64, interval: f64, size: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let exponent_of = |number: f64| (number.log10() + SLACK).floor() as i32;
    let (exponent, unit) = match exponent_of(size) {
        -2..=3 => (0, String::new()),
        4..=5 => (3, "k".into()),
        6..=8 => (6, "M".into()),
        exponent => (exponent, format!("e{exponent}")),
    };
    let decimals = (exponent - exponent_of(interval)).max(0) as usize;
    format!("{:.decimals$}{unit}", value / 10f64.powi(exponent))
}
