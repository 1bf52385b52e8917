//! How the data is read, cut and held out.

use super::Request;
use super::draft::Draft;
use crate::config::{Data, Dpo, OneOrMany};
use crate::data::{self, Guess, Split, Survey};
use crate::error::Result;
use crate::train::Inputs;

const MIN_MAX_LENGTH: usize = 256;
/// Documents are cut into pieces of at most this many tokens, and other rows may have up to the second number.
const DOCUMENT_LENGTH: usize = 4096;
const MAX_MAX_LENGTH: usize = 32_768;
/// With fewer rows, a held-out part would cost too much and tell too little.
const MIN_ROWS_TO_HOLD_OUT: usize = 100;
const HELD_OUT_FRACTION: f64 = 0.05;
const MAX_HELD_OUT_ROWS: usize = 1000;

pub struct Rows {
    pub survey: Survey,
    /// About how many are trained on, after any splitting.
    pub count: usize,
    pub longest: usize,
}

pub fn choose(request: &Request, draft: &mut Draft) -> Result<Rows> {
    let paths = match request.data {
        [only] => toml::Value::from(only.as_str()),
        several => several.to_vec().into(),
    };
    draft.set("data.train", paths.clone(), "");
    let has_own_validation = request.with_inputs(&draft.clone(), |inputs| {
        let Guess { settings, unused_columns, has_pairs, has_transcripts } =
            data::guess_row_settings(&local_settings(inputs, draft)?)?;
        if has_pairs {
            let reason = "The rows are preference pairs. A higher beta keeps the model nearer to where it started.";
            draft.set("dpo.beta", Dpo::default().beta, reason);
        }
        if has_transcripts {
            draft.set("data.raw", true, "Each side is a whole transcript, so no chat template is applied.");
        }
        let mut reason =
            "The columns have no usual names, so this is a guess. Check it with `meshtune prepare`.".to_owned();
        if !unused_columns.is_empty() {
            reason += &format!(" It leaves out {unused_columns:?}.");
            log::warn!("the config leaves out the columns {unused_columns:?}; add any that the answers depend on");
        }
        for (key, value) in settings {
            draft.set(&format!("data.{key}"), value, std::mem::take(&mut reason));
        }
        let settings = local_settings(inputs, draft)?;
        if data::has_conversations(&settings, has_pairs)?
            && let Some(tokens) = data::lacks_chat_format(inputs.target()?.model)?
        {
            draft.set(
                "model.add_tokens",
                tokens,
                "The model has no chat template or chat tokens, so it gets ChatML's.",
            );
        }
        Ok(has_validation_split(inputs, &settings, request.data))
    })?;
    let (survey, max_positions) = request.with_inputs(draft, |inputs| {
        let target = inputs.target()?;
        Ok((Survey::of(&local_settings(inputs, draft)?, &target)?, target.limits.max_positions))
    })?;
    let rows = choose_length(survey, max_positions, draft);

    let count = rows.survey.rows;
    if has_own_validation {
        draft.set("data.validation", paths, "The data set has a validation or test split.");
    } else if HELD_OUT_FRACTION * count as f64 > MAX_HELD_OUT_ROWS as f64 {
        draft.set("data.validation_split", MAX_HELD_OUT_ROWS as i64, "These rows are held out, to show overfitting.");
    } else if count >= MIN_ROWS_TO_HOLD_OUT {
        draft.set("data.validation_split", HELD_OUT_FRACTION, "This part is held out, to show overfitting.");
    }
    Ok(rows)
}

fn local_settings(inputs: &Inputs, draft: &Draft) -> Result<Data> {
    Ok(inputs.local_sources(&draft.config()?.data, Split::Train)?.swap_remove(0).settings)
}

/// Whether the `paths` lead to other files as validation data than they do in `training`.
fn has_validation_split(inputs: &Inputs, training: &Data, paths: &[String]) -> bool {
    let settings = Data { validation: Some(OneOrMany::Many(paths.into())), ..Data::default() };
    inputs.local_sources(&settings, Split::Validation).is_ok_and(|sources| {
        !data::splits_share_files(&Data { validation: sources[0].settings.validation.clone(), ..training.clone() })
    })
}

fn choose_length(survey: Survey, max_positions: usize, draft: &mut Draft) -> Rows {
    let longest = survey.length_percentile(100);
    // One row in a hundred does not get to decide the memory of every step.
    let covered = longest.min(2 * survey.length_percentile(99));
    let limit = if survey.is_all_trained { DOCUMENT_LENGTH } else { MAX_MAX_LENGTH };
    let max_length = covered.next_power_of_two().clamp(MIN_MAX_LENGTH, limit).min(max_positions);
    let sampled = survey.lengths.len();
    let too_long = survey.lengths.iter().filter(|&&length| length > max_length).count();
    let reason = format!(
        "The data has {} rows. Of {sampled} that were tokenized, the median has {} tokens and the longest {longest}; \
         {too_long} have more than this.",
        survey.rows,
        survey.length_percentile(50)
    );
    draft.set("data.max_length", max_length as i64, reason);
    let mut count = survey.rows;
    if survey.is_all_trained {
        draft.set(
            "data.truncation",
            "split",
            "The rows are plain documents, so a long one is cut into pieces and loses nothing.",
        );
        let pieces: usize = survey.lengths.iter().map(|length| (length - 1).div_ceil(max_length - 1)).sum();
        count = count * pieces / sampled;
    }
    Rows { survey, count, longest: longest.min(max_length) }
}
