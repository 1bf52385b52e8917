//! What rank 0 records of a run: `metrics.jsonl`, TensorBoard's events, and the lines or bar that people read.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Map, Value};

use super::journal::Journal;
use super::tensorboard::{self, EventFile};
use crate::error::{FileContext, Result};
use crate::logging;
use crate::objective::Rewards;

pub const FILE: &str = "metrics.jsonl";

#[derive(Serialize)]
pub struct StepRecord {
    pub step: u64,
    pub epoch: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub lr: f64,
    pub accuracy: f64,
    pub tokens: usize,
    pub label_tokens: usize,
    pub computed_tokens: usize,
    pub seconds: f64,
    pub compute_seconds: f64,
    pub communication_seconds: f64,
    pub optimizer_seconds: f64,
    pub data_seconds: f64,
    pub save_seconds: f64,
    pub peak_memory_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expert_imbalance: Option<f64>,
    #[serde(flatten)]
    pub rewards: Map<String, Value>,
    #[serde(flatten)]
    pub by_source: Map<String, Value>,
}

#[derive(Serialize)]
pub struct Validation {
    pub val_loss: f64,
    pub val_accuracy: f64,
    #[serde(flatten)]
    pub rewards: Map<String, Value>,
    #[serde(flatten)]
    pub by_source: Map<String, Value>,
}

/// The fields of preference training, with `prefix` before each name.
pub fn reward_fields(prefix: &str, rewards: Option<Rewards>) -> Map<String, Value> {
    let Some(Rewards { chosen, rejected, accuracy }) = rewards else { return Map::new() };
    let fields = [
        ("reward_margin", chosen - rejected),
        ("reward_accuracy", accuracy),
        ("chosen_reward", chosen),
        ("rejected_reward", rejected),
    ];
    fields.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value.into())).collect()
}

/// The margin and the accuracy among such `fields`, for the log.
fn describe_rewards(prefix: &str, fields: &Map<String, Value>) -> String {
    let value = |name: &str| fields.get(&format!("{prefix}{name}"))?.as_f64();
    let both = value("reward_margin").zip(value("reward_accuracy"));
    both.map_or(String::new(), |(margin, accuracy)| {
        format!("  reward margin {margin:.4}  reward accuracy {accuracy:.3}")
    })
}

/// The fields `METRIC/SOURCE`.
pub fn by_source(metric: &str, values: Vec<(String, f64)>) -> Map<String, Value> {
    values.into_iter().map(|(source, value)| (format!("{metric}/{source}"), value.into())).collect()
}

pub struct MetricsWriter {
    lines: Journal,
    events: EventFile,
    total_steps: u64,
    bar: ProgressBar,
    /// A moving average of the steps' time, from which the time left is estimated.
    step_seconds: Option<f64>,
}

/// The loss of the validation after `step`, if the run's file has all of its line.
pub fn recorded_val_loss(run: &Path, step: u64) -> Option<f64> {
    let mut reader = BufReader::new(File::open(run.join(FILE)).ok()?);
    let mut line = Vec::new();
    while reader.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
        let record: Value = serde_json::from_slice(&line).ok()?;
        if let Some(loss) = record.get("val_loss").filter(|_| record["step"] == step) {
            return Some(loss.as_f64().unwrap_or(f64::NAN));
        }
        line.clear();
    }
    None
}

impl MetricsWriter {
    /// Cuts the file back to the step that the job resumes after, so that each step appears in it once.
    pub fn open(run: &Path, resumed_after: Option<u64>, total_steps: u64) -> Result<Self> {
        let path = run.join(FILE);
        let lines = Journal::open(&path)?;
        let mut reader = BufReader::new(&lines.file);
        let mut line = Vec::new();
        let mut kept_bytes = 0;
        while reader.read_until(b'\n', &mut line).while_trying("read", &path)? > 0 {
            let record: Value = serde_json::from_slice(&line).unwrap_or_default();
            let Some(step) = record["step"].as_u64() else { break };
            if !line.ends_with(b"\n") || resumed_after.is_none_or(|last_kept| step > last_kept) {
                break;
            }
            kept_bytes += line.len() as u64;
            line.clear();
        }
        lines.file.set_len(kept_bytes).while_trying("write", &path)?;

        let bar =
            logging::progress_bar(total_steps, "{pos}/{len} {bar:24} {msg}").with_position(resumed_after.unwrap_or(0));
        let events = EventFile::create(&run.join(tensorboard::FOLDER), resumed_after)?;
        Ok(Self { lines, events, total_steps, bar, step_seconds: None })
    }

    pub fn journals(&mut self) -> [&mut Journal; 2] {
        [&mut self.lines, &mut self.events.journal]
    }

    fn append(&mut self, record: &Value) -> Result<()> {
        self.lines.append(format!("{record}\n").as_bytes())
    }

    pub fn step(&mut self, record: &StepRecord) -> Result<()> {
        let fields = serde_json::to_value(record).expect("a record is plain data");
        self.append(&fields)?;
        let mut curves = Vec::new();
        for (name, value) in fields.as_object().expect("a record is a JSON object") {
            if let Some(value) = value.as_f64()
                && name != "step"
            {
                curves.push((format!("train/{name}"), value));
            }
        }
        self.events.scalars(record.step, &curves)?;
        self.show(record);
        Ok(())
    }

    fn show(&mut self, record: &StepRecord) {
        let &StepRecord { step, loss, grad_norm, lr, tokens, seconds, .. } = record;
        let rewards = describe_rewards("", &record.rewards);
        let smoothed = self.step_seconds.map_or(seconds, |earlier| 0.8 * earlier + 0.2 * seconds);
        self.step_seconds = Some(smoothed);
        let seconds_left = smoothed * (self.total_steps - step) as f64;
        let left = humantime::format_duration(Duration::from_secs(seconds_left as u64));
        let speed = format!("{:.0} tokens/s  {left} left", tokens as f64 / seconds);
        let line = format!(
            "step {step}/{}  loss {loss:.4}{rewards}  grad norm {grad_norm:.3}  lr {lr:.2e}  {speed}",
            self.total_steps
        );
        if self.bar.is_hidden() {
            log::info!("{line}");
            return;
        }
        logging::write_to_file_only(&line);
        self.bar.set_position(step);
        self.bar.set_message(format!("loss {loss:.4}{rewards}  {speed}"));
    }

    pub fn validation(&mut self, step: u64, validation: &Validation) -> Result<()> {
        let Value::Object(fields) = serde_json::json!(validation) else { unreachable!("it is a struct") };
        let mut curves = Vec::new();
        for (name, value) in &fields {
            curves.push((name.replacen("val_", "validation/", 1), value.as_f64().unwrap_or(f64::NAN)));
        }
        self.append(&Map::from_iter([("step".into(), step.into())].into_iter().chain(fields)).into())?;
        let Validation { val_loss, val_accuracy, rewards, .. } = validation;
        let rewards = describe_rewards("val_", rewards);
        log::info!("validation after step {step}: loss {val_loss:.4}  accuracy {val_accuracy:.4}{rewards}");
        self.events.scalars(step, &curves)
    }
}
