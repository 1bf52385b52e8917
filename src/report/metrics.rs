//! Reads `metrics.jsonl` into curves.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Deserializer};

use super::curve::{Curve, Sample};
use crate::error::{Error, FileContext, Result};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// The table's speed is taken over this many of the latest steps.
const RECENT_STEPS: usize = 20;

#[derive(Default)]
pub struct Metrics {
    pub last_step: u64,
    pub seconds: f64,
    pub recent_tokens_per_s: Option<f64>,
    pub loss: Curve,
    pub val_loss: Curve,
    pub val_accuracy: Curve,
    pub lr: Curve,
    pub grad_norm: Curve,
    pub tokens_per_s: Curve,
    /// The first validation with the lowest loss.
    pub best_validation: Option<Sample>,
    /// The curves that only some runs have, by their fields' names.
    pub optional: BTreeMap<String, Curve>,
}

/// A line of the file, which records either a training step or a validation.
#[derive(Deserialize)]
struct Line {
    step: u64,
    #[serde(default, deserialize_with = "null_as_nan")]
    loss: Option<f64>,
    #[serde(default, deserialize_with = "null_as_nan")]
    val_loss: Option<f64>,
    val_accuracy: Option<f64>,
    lr: Option<f64>,
    grad_norm: Option<f64>,
    tokens: Option<f64>,
    seconds: Option<f64>,
    #[serde(flatten, deserialize_with = "optional_fields")]
    optional: Vec<(String, f64)>,
}

/// The title of the chart for a field that only some runs have.
pub fn optional_title(field: &str) -> Option<String> {
    match field.split_once('/').unwrap_or((field, "")) {
        ("loss", source) => Some(format!("Training loss: {source}")),
        ("val_loss", source) => Some(format!("Validation loss: {source}")),
        ("balance_loss", _) => Some("Balance loss".into()),
        ("expert_imbalance", _) => Some("Expert imbalance".into()),
        ("reward_margin", _) => Some("Reward margin".into()),
        ("reward_accuracy", _) => Some("Reward accuracy".into()),
        ("chosen_reward", _) => Some("Chosen answers' reward".into()),
        ("rejected_reward", _) => Some("Rejected answers' reward".into()),
        (name, _) if name.contains("reward") => {
            Some(format!("{} in validation", optional_title(name.strip_prefix("val_")?)?))
        }
        _ => None,
    }
}

fn optional_fields<'de, D: Deserializer<'de>>(rest: D) -> Result<Vec<(String, f64)>, D::Error> {
    let fields = serde_json::Map::deserialize(rest)?.into_iter().filter(|(name, _)| optional_title(name).is_some());
    Ok(fields.filter_map(|(name, value)| Some((name, value.as_f64()?))).collect())
}

/// JSON has no NaN, so a run that has diverged writes null.
fn null_as_nan<'de, D: Deserializer<'de>>(field: D) -> Result<Option<f64>, D::Error> {
    Ok(Option::deserialize(field)?.or(Some(f64::NAN)))
}

impl Metrics {
    pub fn read(path: &Path) -> Result<Self> {
        let lines = if path.exists() { read_lines(path)? } else { Vec::new() };
        let curve = |field: fn(&Line) -> Option<f64>| {
            let sample = |line: &Line| field(line).map(|value| Sample { step: line.step, value });
            Curve::new(lines.iter().filter_map(sample).collect())
        };
        let mut optional = BTreeMap::<_, Vec<_>>::new();
        for line in &lines {
            for (name, value) in &line.optional {
                optional.entry(name).or_default().push(Sample { step: line.step, value: *value });
            }
        }
        let validations = lines.iter().filter_map(|line| Some(Sample { step: line.step, value: line.val_loss? }));
        Ok(Self {
            best_validation: validations
                .filter(|sample| sample.value.is_finite())
                .min_by(|a, b| a.value.total_cmp(&b.value)),
            optional: optional.into_iter().map(|(name, samples)| (name.clone(), Curve::new(samples))).collect(),
            last_step: lines.last().map_or(0, |line| line.step),
            seconds: lines.iter().filter_map(|line| line.seconds).sum(),
            recent_tokens_per_s: recent_tokens_per_s(&lines),
            loss: curve(|line| line.loss),
            val_loss: curve(|line| line.val_loss),
            val_accuracy: curve(|line| line.val_accuracy),
            lr: curve(|line| line.lr),
            grad_norm: curve(|line| line.grad_norm),
            tokens_per_s: curve(|line| Some(line.tokens? / line.seconds?)),
        })
    }
}

fn recent_tokens_per_s(lines: &[Line]) -> Option<f64> {
    let timed_steps = lines.iter().filter_map(|line| Some((line.tokens?, line.seconds?)));
    let mut total_tokens = 0.0;
    let mut total_seconds = 0.0;
    for (tokens, seconds) in timed_steps.rev().take(RECENT_STEPS) {
        total_tokens += tokens;
        total_seconds += seconds;
    }
    (total_seconds > 0.0).then(|| total_tokens / total_seconds)
}

fn read_lines(path: &Path) -> Result<Vec<Line>> {
    let mut reader = BufReader::new(File::open(path).in_file(path)?);
    let mut lines = Vec::new();
    let mut text = Vec::new();
    for number in 1u64.. {
        let refuse = |problem: String| Error::input(format!("{}, line {number}", path.display()), problem);
        text.clear();
        let length = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text).in_file(path)?;
        if length as u64 == MAX_LINE_BYTES {
            return Err(refuse("is too long for a step's metrics".into()));
        }
        match serde_json::from_slice(&text) {
            Ok(line) => lines.push(line),
            // The file ends here, perhaps within a line that a job is still writing, or was writing when it was killed.
            Err(_) if !text.ends_with(b"\n") => break,
            Err(_) if text.trim_ascii().is_empty() => {}
            Err(error) => return Err(refuse(format!("is not a step's metrics ({error})"))),
        }
    }
    Ok(lines)
}
