//! What rank 0 records of a run: `metrics.jsonl`, TensorBoard's events, and the lines or bar that people read.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::Value;

use super::journal::Journal;
use super::tensorboard::{self, EventFile};
use crate::error::{FileContext, Result};
use crate::logging;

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
}

#[derive(Serialize)]
pub struct Validation {
    pub val_loss: f64,
    pub val_accuracy: f64,
}

pub struct Metrics {
    lines: Journal,
    events: EventFile,
    total_steps: u64,
    bar: ProgressBar,
    /// Smoothed, for the time left.
    step_seconds: Option<f64>,
    /// Whether the file has the validation of the step that the job starts from.
    pub starts_validated: bool,
}

impl Metrics {
    /// Cuts the file back to the step that the job resumes after, so that each step stands in it once.
    pub fn open(run: &Path, resumed_after: Option<u64>, total_steps: u64) -> Result<Self> {
        let path = run.join(FILE);
        let lines = Journal::open(&path)?;
        let (mut reader, mut line) = (BufReader::new(&lines.file), Vec::new());
        let (mut kept_bytes, mut starts_validated) = (0, false);
        while reader.read_until(b'\n', &mut line).while_trying("read", &path)? > 0 {
            let record: Value = serde_json::from_slice(&line).unwrap_or_default();
            let step = record["step"].as_u64();
            if !line.ends_with(b"\n") || step.is_none() || step > resumed_after {
                break;
            }
            kept_bytes += std::mem::take(&mut line).len() as u64;
            starts_validated |= step == resumed_after && record.get("val_loss").is_some();
        }
        lines.file.set_len(kept_bytes).while_trying("write", &path)?;

        let bar =
            logging::progress_bar(total_steps, "{pos}/{len} {bar:24} {msg}").with_position(resumed_after.unwrap_or(0));
        let events = EventFile::create(&run.join(tensorboard::FOLDER), resumed_after)?;
        Ok(Self { lines, events, total_steps, bar, step_seconds: None, starts_validated })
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
        let curves = fields.as_object().into_iter().flatten().filter(|(name, _)| *name != "step");
        let curves: Vec<_> =
            curves.filter_map(|(name, value)| Some((format!("train/{name}"), value.as_f64()?))).collect();
        self.events.scalars(record.step, &Vec::from_iter(curves.iter().map(|(tag, value)| (tag.as_str(), *value))))?;
        self.show(record);
        Ok(())
    }

    fn show(&mut self, &StepRecord { step, loss, grad_norm, lr, tokens, seconds, .. }: &StepRecord) {
        let smoothed =
            *self.step_seconds.insert(self.step_seconds.map_or(seconds, |smoothed| 0.8 * smoothed + 0.2 * seconds));
        let left =
            humantime::format_duration(Duration::from_secs((smoothed * (self.total_steps - step) as f64) as u64));
        let pace = format!("{:.0} tokens/s  {left} left", tokens as f64 / seconds);
        let line =
            format!("step {step}/{}  loss {loss:.4}  grad norm {grad_norm:.3}  lr {lr:.2e}  {pace}", self.total_steps);
        if self.bar.is_hidden() {
            return log::info!("{line}");
        }
        logging::write_to_file_only(&line);
        self.bar.set_position(step);
        self.bar.set_message(format!("loss {loss:.4}  {pace}"));
    }

    pub fn validation(&mut self, step: u64, Validation { val_loss, val_accuracy }: Validation) -> Result<()> {
        self.append(&serde_json::json!({"step": step, "val_loss": val_loss, "val_accuracy": val_accuracy}))?;
        log::info!("validation after step {step}: loss {val_loss:.4}  accuracy {val_accuracy:.4}");
        self.events.scalars(step, &[("validation/loss", val_loss), ("validation/accuracy", val_accuracy)])
    }
}
