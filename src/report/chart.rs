//! Lays out one metric of all runs, in the coordinates of the page's SVG.
//!
//! plotters 0.3.7 cannot replace this: its SVG has no groups, classes or titles, which the page's CSS needs to hide a
//! run, to highlight one under the pointer and to follow dark mode.

use std::collections::BTreeSet;

use serde::Serialize;

use super::axis::{Axis, LOG_SPAN, Tick};
use super::curve::{Curve, Point};
use super::folder::Run;
use super::metrics::{Metrics, optional_title};

/// The size of the plotting area. The labels lie outside it.
pub const WIDTH: f64 = 440.0;
pub const HEIGHT: f64 = 240.0;
/// A curve with no more points than this has a dot on each. A longer one has a dot only on its last.
const MAX_DOTS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Scale {
    Fitted,
    FromZero,
    /// Logarithmic if a spike or a long fall would flatten the rest of the curve on a linear axis.
    LogIfWide,
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    log_steps: bool,
    log_values: bool,
    x_ticks: Vec<GridLine>,
    y_ticks: Vec<GridLine>,
    lines: Vec<Line>,
}

/// A tick of an axis, placed in the SVG.
#[derive(Serialize)]
struct GridLine {
    coordinate: String,
    label: String,
}

/// One run's curve. The shapes are SVG path data.
#[derive(Serialize)]
struct Line {
    /// The run's row in the table.
    run: usize,
    mean: String,
    band: String,
    dots: String,
}

pub fn charts(runs: &[Run]) -> Vec<Chart> {
    let steps = step_axis(runs);
    let chart = |title, scale, curve: fn(&Metrics) -> &Curve| {
        let curves: Vec<_> = runs.iter().map(|run| curve(&run.metrics)).collect();
        Chart::new(title, scale, &steps, &curves)
    };
    let mut charts = vec![
        chart("Training loss", Scale::LogIfWide, |metrics| &metrics.loss),
        chart("Validation loss", Scale::LogIfWide, |metrics| &metrics.val_loss),
        chart("Validation accuracy", Scale::Fitted, |metrics| &metrics.val_accuracy),
        chart("Learning rate", Scale::FromZero, |metrics| &metrics.lr),
        chart("Gradient norm", Scale::LogIfWide, |metrics| &metrics.grad_norm),
        chart("Tokens per second", Scale::FromZero, |metrics| &metrics.tokens_per_s),
    ];
    let absent = Curve::default();
    for field in BTreeSet::from_iter(runs.iter().flat_map(|run| run.metrics.optional.keys())) {
        let curves = Vec::from_iter(runs.iter().map(|run| run.metrics.optional.get(field).unwrap_or(&absent)));
        charts.push(Chart::new(
            &optional_title(field).expect("only such fields are read"),
            if field.contains("reward") { Scale::Fitted } else { Scale::LogIfWide },
            &steps,
            &curves,
        ));
    }
    charts
}

/// The axis is logarithmic only if the longest run would otherwise squeeze most runs against the left edge.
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
    // A logarithmic axis starts from the smallest positive value, and a zero is drawn at its bottom.
    let min_positive = points().flat_map(|point| [point.low, point.mean]).filter(|value| *value > 0.0).reduce(f64::min);
    match (scale, min_positive) {
        (Scale::LogIfWide, Some(min)) if high >= min * LOG_SPAN => Axis::logarithmic(min, high),
        (Scale::FromZero, _) => Axis::values(low.min(0.0), high),
        _ => Axis::values(low, high),
    }
}

impl Chart {
    fn new(title: &str, scale: Scale, steps: &Axis, curves: &[&Curve]) -> Self {
        let values = value_axis(scale, curves);
        let area = PlotArea { steps, values: &values };
        let mut lines = Vec::new();
        for (run, curve) in curves.iter().enumerate() {
            if !curve.points.is_empty() {
                lines.push(area.line(run, &curve.points));
            }
        }
        let x_tick = |tick: &Tick| GridLine { coordinate: area.x(tick.value), label: tick.label.clone() };
        let y_tick = |tick: &Tick| GridLine { coordinate: area.y(tick.value), label: tick.label.clone() };
        Self {
            title: title.into(),
            log_steps: steps.logarithmic,
            log_values: values.logarithmic,
            x_ticks: steps.ticks.iter().map(x_tick).collect(),
            y_ticks: values.ticks.iter().map(y_tick).collect(),
            lines,
        }
    }
}

/// Turns steps and values into the SVG's coordinates, in which y grows downwards.
struct PlotArea<'a> {
    steps: &'a Axis,
    values: &'a Axis,
}

impl PlotArea<'_> {
    fn x(&self, step: f64) -> String {
        format!("{:.1}", self.steps.fraction(step) * WIDTH)
    }

    fn y(&self, value: f64) -> String {
        format!("{:.1}", (1.0 - self.values.fraction(value)) * HEIGHT)
    }

    fn vertex(&self, step: f64, value: f64) -> String {
        format!("{},{}", self.x(step), self.y(value))
    }

    fn line(&self, run: usize, points: &[Point]) -> Line {
        let means: Vec<_> = points.iter().map(|point| self.vertex(point.step, point.mean)).collect();
        let dotted = if means.len() <= MAX_DOTS { &means[..] } else { &means[means.len() - 1..] };
        // SVG draws a line of no length with round caps as a dot.
        let dots = dotted.iter().map(|vertex| format!("M{vertex}h0")).collect();
        Line { run, mean: path(&means), band: self.band(points), dots }
    }

    /// Outlines the range of values, along the highs and back along the lows. It is empty if no point has a range.
    fn band(&self, points: &[Point]) -> String {
        if !points.iter().any(|point| point.low < point.high) {
            return String::new();
        }
        let mut outline: Vec<_> = points.iter().map(|point| self.vertex(point.step, point.high)).collect();
        outline.extend(points.iter().rev().map(|point| self.vertex(point.step, point.low)));
        path(&outline)
    }
}

fn path(vertices: &[String]) -> String {
    format!("M{}", vertices.join(" "))
}
