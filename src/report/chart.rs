//! Lays out one metric of all runs, in the coordinates of the page's SVG.

use serde::Serialize;

use super::axis::{Axis, LOG_SPAN};
use super::curve::{Curve, Point};
use super::folder::Run;
use super::metrics::Metrics;

/// The plotting area. Labels lie outside it.
pub const WIDTH: f64 = 440.0;
pub const HEIGHT: f64 = 240.0;
/// A curve with no more points than this has each one marked.
const MARKED_POINTS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Scale {
    Fitted,
    FromZero,
    /// Logarithmic if a spike or a long fall would flatten all else.
    LogIfWide,
}

#[derive(Serialize)]
pub struct Chart {
    title: &'static str,
    log_steps: bool,
    log_values: bool,
    /// Each mark's coordinate and label.
    x_ticks: Vec<(String, String)>,
    y_ticks: Vec<(String, String)>,
    lines: Vec<Line>,
}

/// One run's curve. The shapes are SVG path data.
#[derive(Serialize)]
struct Line {
    run: usize,
    mean: String,
    band: String,
    dots: String,
}

pub fn charts(runs: &[Run]) -> [Chart; 6] {
    let steps = step_axis(runs);
    let chart = |title, scale, curve: fn(&Metrics) -> &Curve| {
        Chart::new(title, scale, &steps, &runs.iter().map(|run| curve(&run.metrics)).collect::<Vec<_>>())
    };
    [
        chart("Training loss", Scale::LogIfWide, |metrics| &metrics.loss),
        chart("Validation loss", Scale::LogIfWide, |metrics| &metrics.val_loss),
        chart("Validation accuracy", Scale::Fitted, |metrics| &metrics.val_accuracy),
        chart("Learning rate", Scale::FromZero, |metrics| &metrics.lr),
        chart("Gradient norm", Scale::LogIfWide, |metrics| &metrics.grad_norm),
        chart("Tokens per second", Scale::FromZero, |metrics| &metrics.tokens_per_s),
    ]
}

/// Logarithmic only if most runs would otherwise be squeezed against the edge by the longest.
fn step_axis(runs: &[Run]) -> Axis {
    let mut lengths: Vec<_> = runs.iter().map(|run| run.metrics.last_step).filter(|&steps| steps > 0).collect();
    lengths.sort_unstable();
    let longest = lengths.last().map_or(0.0, |&steps| steps as f64);
    let median = lengths.get(lengths.len().saturating_sub(1) / 2);
    let squeezed = median.is_some_and(|&steps| steps as f64 * LOG_SPAN <= longest);
    if squeezed { Axis::logarithmic(1.0, longest) } else { Axis::steps(longest) }
}

fn value_axis(scale: Scale, curves: &[&Curve]) -> Axis {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let low = points().map(|point| point.low).reduce(f64::min).unwrap_or(0.0);
    let high = points().map(|point| point.high).reduce(f64::max).unwrap_or(0.0);
    // A zero is drawn at the foot of a logarithmic axis.
    let least_positive =
        points().flat_map(|point| [point.low, point.mean]).filter(|value| *value > 0.0).reduce(f64::min);
    match (scale, least_positive) {
        (Scale::LogIfWide, Some(least)) if high >= least * LOG_SPAN => Axis::logarithmic(least, high),
        (Scale::FromZero, _) => Axis::values(low.min(0.0), high),
        _ => Axis::values(low, high),
    }
}

impl Chart {
    fn new(title: &'static str, scale: Scale, steps: &Axis, curves: &[&Curve]) -> Self {
        let values = value_axis(scale, curves);
        let x = |step| format!("{:.1}", steps.fraction(step) * WIDTH);
        let y = |value| format!("{:.1}", (1.0 - values.fraction(value)) * HEIGHT);
        let line = |run, points: &[Point]| {
            let trace =
                |value: fn(&Point) -> f64| points.iter().map(move |at| format!("{},{}", x(at.step), y(value(at))));
            let spreads = points.iter().any(|point| point.low < point.high);
            let outline = trace(|point| point.high).chain(trace(|point| point.low).rev());
            let unmarked = if points.len() <= MARKED_POINTS { 0 } else { points.len() - 1 };
            Line {
                run,
                mean: path(trace(|point| point.mean)),
                band: if spreads { path(outline) } else { String::new() },
                // A line of no length, with round caps, is a dot.
                dots: trace(|point| point.mean).skip(unmarked).map(|at| format!("M{at}h0")).collect(),
            }
        };
        let drawn = curves.iter().enumerate().filter(|(_, curve)| !curve.points.is_empty());
        Self {
            title,
            log_steps: steps.logarithmic,
            log_values: values.logarithmic,
            x_ticks: steps.ticks.iter().map(|(step, label)| (x(*step), label.clone())).collect(),
            y_ticks: values.ticks.iter().map(|(value, label)| (y(*value), label.clone())).collect(),
            lines: drawn.map(|(run, curve)| line(run, &curve.points)).collect(),
        }
    }
}

fn path(corners: impl Iterator<Item = String>) -> String {
    format!("M{}", corners.collect::<Vec<_>>().join(" "))
}
