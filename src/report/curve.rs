//! A metric over the steps, thinned to what a chart can show.

/// A point every few pixels. With more, one run's noise covers its neighbours.
const POINTS: usize = 120;

/// Some neighbouring steps. `low` and `high` keep a spike that `mean` would hide.
pub struct Point {
    pub step: f64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Default)]
pub struct Curve {
    pub points: Vec<Point>,
    /// The newest value, even if it is not finite.
    pub last: Option<f64>,
}

impl Curve {
    pub fn new(mut values: Vec<(u64, f64)>) -> Self {
        let last = values.last().map(|&(_, value)| value);
        values.retain(|(_, value)| value.is_finite());
        let widest = values.len().div_ceil(POINTS).max(1);
        let (mut points, mut start) = (Vec::new(), 0);
        while start < values.len() {
            // Groups start small, since the first steps change fastest.
            let group = &values[start..values.len().min(start + (start / 10).clamp(1, widest))];
            let share = 1.0 / group.len() as f64;
            let each = || group.iter().map(|&(_, value)| value);
            let (low, high) = (each().fold(f64::INFINITY, f64::min), each().fold(f64::NEG_INFINITY, f64::max));
            points.push(Point {
                step: group.iter().map(|&(step, _)| step as f64 * share).sum(),
                mean: each().map(|value| value * share).sum::<f64>().clamp(low, high),
                low,
                high,
            });
            start += group.len();
        }
        Self { points, last }
    }
}
