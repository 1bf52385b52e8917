//! A quick look at a data set that has no config yet.

use std::ops::ControlFlow;

use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::read::{self, Content, Fields};
use super::render::{Encoder, Kind, Shape};
use super::{Split, Target};
use crate::config;
use crate::error::{Error, Result};
use crate::hub::TrainedTemplate;
use crate::random::Key;

const SAMPLED_ROWS: usize = 2000;
/// The sample stops growing at this size, since a row may be a whole book.
const SAMPLED_BYTES: usize = 16 << 20;
/// The usual names of a prompt's column and of its response's, from the likeliest.
const PROMPT_NAMES: [&str; 7] = ["question", "problem", "prompt", "query", "instruction", "input", "source"];
const RESPONSE_NAMES: [&str; 6] = ["solution", "response", "completion", "answer", "output", "target"];

pub struct Survey {
    pub rows: usize,
    /// In tokens, of a sample of the rows, from the shortest.
    pub lengths: Vec<usize>,
    /// Whether every token of the sample is trained, as in plain documents.
    pub is_all_trained: bool,
    pub template: Option<TrainedTemplate>,
}

impl Survey {
    /// Counts all the training rows, and tokenizes a random sample of them.
    pub fn of(settings: &config::Data, target: &Target) -> Result<Self> {
        let data_files = read::data_files(settings, Split::Train)?;
        let encoder = Encoder::new(settings, Split::Train, &data_files, target)?;
        let mut sample = Vec::new();
        let mut sampled_bytes = 0;
        let mut rows = 0;
        for (index, data_file) in data_files.iter().enumerate() {
            data_file.read(&ProgressBar::hidden(), &mut |record| {
                rows += 1;
                if sample.len() < SAMPLED_ROWS && sampled_bytes < SAMPLED_BYTES {
                    sampled_bytes += record.bytes;
                    sample.push((index, record));
                } else if let Some(slot) = sample.get_mut(Key::new(0, "survey").with(rows as u64).below(rows)) {
                    *slot = (index, record);
                }
                ControlFlow::Continue(())
            })?;
        }
        let mut survey = Self { rows, lengths: Vec::new(), is_all_trained: true, template: encoder.template() };
        for (index, record) in sample {
            let in_row = |problem| data_files[index].error(record.location, problem);
            let (example, mut diagnostics) = encoder.example(index, record.content).map_err(in_row)?;
            let row = encoder.encode(example, &mut diagnostics).map_err(in_row)?;
            if row.label_count() > 0 {
                survey.is_all_trained &= row.label_count() + 1 >= row.tokens.len();
                survey.lengths.push(row.tokens.len());
            }
        }
        if survey.lengths.is_empty() {
            return Err(Error::input(data_files[0].path.display(), "has no rows with anything to train"));
        }
        survey.lengths.sort_unstable();
        Ok(survey)
    }

    pub fn length_percentile(&self, percent: usize) -> usize {
        self.lengths[(self.lengths.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn mean_length(&self) -> usize {
        self.lengths.iter().sum::<usize>().div_ceil(self.lengths.len())
    }
}

pub fn has_conversations(settings: &config::Data) -> Result<bool> {
    for data_file in read::data_files(settings, Split::Train)? {
        if Shape::of(&data_file, settings)?.is_some_and(|shape| shape.kind() == Kind::Conversation) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The keys of `[data]`, with their values, that would read the first row. There are none if it needs no setting.
pub fn guess_row_settings(settings: &config::Data) -> Result<Vec<(&'static str, String)>> {
    let first_file = read::data_files(settings, Split::Train)?.swap_remove(0);
    let Err(unrecognised) = Shape::of(&first_file, settings) else { return Ok(Vec::new()) };
    let fields = first_file.first_record()?.map(|record| record.content).map(Content::into_fields);
    fields.and_then(Result::ok).and_then(|fields| guess(&fields)).ok_or(unrecognised)
}

fn guess(fields: &Fields) -> Option<Vec<(&'static str, String)>> {
    let printed = |name: &String| {
        if name.chars().all(|letter| letter.is_ascii_alphabetic()) && name.len() > "false".len() {
            format!("{{{{ {name} }}}}")
        } else {
            // It may be no identifier, or one of Jinja's own words.
            format!("{{{{ row[{}] }}}}", json!(name))
        }
    };
    let named =
        |wanted: &str| fields.iter().find(|(name, value)| name.eq_ignore_ascii_case(wanted) && value.is_string());
    if let Some((prompt, _)) = PROMPT_NAMES.into_iter().find_map(named)
        && let Some((response, _)) = RESPONSE_NAMES.into_iter().find_map(named)
    {
        return Some(vec![("prompt", printed(prompt)), ("response", printed(response))]);
    }
    let only = |fits: fn(&Value) -> bool| match Vec::from_iter(fields.iter().filter(|(_, value)| fits(value)))[..] {
        [(name, _)] => Some(name),
        _ => None,
    };
    if let Some(name) = only(|value| value[0]["role"].is_string() || value[0]["from"].is_string()) {
        return Some(vec![("messages", name.clone())]);
    }
    if let Some(name) = only(Value::is_string).filter(|_| !fields.values().any(Value::is_array)) {
        return Some(vec![("text", printed(name))]);
    }
    only(|value| value[0].is_u64()).map(|name| vec![("tokens", name.clone())])
}
