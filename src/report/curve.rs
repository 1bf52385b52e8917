//! A metric over the steps, downsampled to what a chart can show.

/// This gives a point every few pixels. With more, one run's noise would hide the other runs.
const POINTS: usize = 120;

/// A metric's value at one step.
pub struct Sample {
    pub step: u64,
    pub value: f64,
}

/// A summary of some neighbouring steps. `low` and `high` keep a spike that `mean` would hide.
pub struct Point {
    pub step: f64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

impl Point {
    fn summarise(samples: &[Sample]) -> Self {
        let weight = 1.0 / samples.len() as f64;
        let values = || samples.iter().map(|sample| sample.value);
        let low = values().fold(f64::INFINITY, f64::min);
        let high = values().fold(f64::NEG_INFINITY, f64::max);
        Self {
            step: samples.iter().map(|sample| sample.step as f64 * weight).sum(),
            mean: values().map(|value| value * weight).sum::<f64>().clamp(low, high),
            low,
            high,
        }
    }
}

#[derive(Default)]
pub struct Curve {
    pub points: Vec<Point>,
    /// The newest value, even if it is not finite.
    pub last: Option<f64>,
}

impl Curve {
    pub fn new(mut samples: Vec<Sample>) -> Self {
        let last = samples.last().map(|sample| sample.value);
        samples.retain(|sample| sample.value.is_finite());
        let max_group_size = samples.len().div_ceil(POINTS).max(1);
        let mut points = Vec::new();
        let mut start = 0;
        while start < samples.len() {
            // Groups start small, since the first steps change fastest.
            let group_size = (start / 10).clamp(1, max_group_size);
            let end = samples.len().min(start + group_size);
            points.push(Point::summarise(&samples[start..end]));
            start = end;
        }
        Self { points, last }
    }
}
