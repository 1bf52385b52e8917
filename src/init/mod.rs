//! `meshtune init`: a first config for a model and a data set, with the reason for each choice.

mod draft;
mod method;
mod rows;

use std::path::Path;

use crate::comm::World;
use crate::data::Survey;
use crate::error::Result;
use crate::plan::ClusterShape;
use crate::train::{Inputs, KeptOnResume};
use draft::Draft;

/// A step has about this many tokens, where the data is large enough for that.
const TOKENS_PER_STEP: usize = 65_536;
const MIN_STEPS_PER_EPOCH: usize = 50;
const BATCH_SIZES: std::ops::RangeInclusive<usize> = 4..=128;
/// With fewer rows than these, one pass is seldom enough, and so is a second.
const ROWS_FOR_ONE_EPOCH: usize = 50_000;
const ROWS_FOR_TWO_EPOCHS: usize = 10_000;
const VALIDATIONS: usize = 10;

/// What the user has said.
pub struct Request<'a> {
    pub model: &'a str,
    pub data: &'a [String],
    pub ranks: usize,
    pub cluster: &'a ClusterShape,
    /// Where `scheme://` paths are fetched to.
    pub fetched: &'a Path,
}

impl Request<'_> {
    /// Opens the model as the `draft` has it so far.
    fn with_inputs<T>(&self, draft: &Draft, look: impl FnOnce(&Inputs) -> Result<T>) -> Result<T> {
        look(&Inputs::open(&World::alone(), &draft.config()?, self.fetched, KeptOnResume::default())?)
    }
}

/// Returns the config's text.
pub fn write_config(request: &Request) -> Result<String> {
    let mut draft = Draft::default();
    draft.set("model.path", request.model, "");
    let rows = rows::choose(request, &mut draft)?;
    choose_steps(&rows.survey, rows.count, &mut draft)?;
    method::choose(request, &rows, &mut draft)?;
    draft.set("optimizer.warmup_ratio", 0.05, "");
    draft.set("parallel.auto", true, "Each job takes the layout that is likely to be fastest on its ranks.");
    let name = request.model.trim_end_matches('/').rsplit('/').find(|part| !part.starts_with('.')).unwrap_or("first");
    draft.set("output.dir", format!("runs/{name}"), "");
    draft.config()?;
    let heading =
        "# Written by `meshtune init`. See what will be trained with `meshtune prepare`, then `meshtune train`.";
    Ok(format!("{heading}\n\n{}", draft.text()))
}

/// `rows` counts those that are trained, after any splitting.
fn choose_steps(survey: &Survey, rows: usize, draft: &mut Draft) -> Result<()> {
    let config = draft.config()?;
    let mean_length = survey.mean_length().min(config.data.max_length.expect("it has been chosen"));
    let wanted = (TOKENS_PER_STEP / mean_length).min(rows / MIN_STEPS_PER_EPOCH);
    let batch_size = 1 << wanted.clamp(*BATCH_SIZES.start(), *BATCH_SIZES.end()).ilog2();
    let steps_per_epoch = rows.div_ceil(batch_size);
    let reason =
        format!("A step then has about {} tokens, and an epoch has {steps_per_epoch} steps.", batch_size * mean_length);
    draft.set("train.global_batch_size", batch_size as i64, reason);
    let (epochs, reason) = match rows {
        _ if config.dpo.is_some() => (1, "DPO overfits quickly, so one pass is usual."),
        ROWS_FOR_ONE_EPOCH.. => (1, "With this many rows, one pass is usually enough."),
        ROWS_FOR_TWO_EPOCHS.. => (2, "A second pass usually helps with this many rows, and a third seldom does."),
        _ => (3, "A small data set needs a few passes, and after more the model learns it by heart."),
    };
    draft.set("train.epochs", epochs as i64, reason);
    if config.data.has_validation_data() {
        let interval = epochs * steps_per_epoch / VALIDATIONS;
        if interval >= VALIDATIONS {
            draft.set(
                "train.validate_every_steps",
                interval as i64,
                format!("This gives about {VALIDATIONS} validations."),
            );
        }
        draft.set(
            "checkpoint.keep_best",
            true,
            "best/ keeps the model with the lowest validation loss, beside final/.",
        );
    }
    Ok(())
}
