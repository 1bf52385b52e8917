//! Finds one source's split in the cache, or streams it there.

use std::path::Path;

use serde_json::json;

use super::holdout::Holdout;
use super::read::{self, Content, DataFile};
use super::records::for_each_record;
use super::render::Encoder;
use super::store::Writer;
use super::summary::{Diagnostics, SummaryBuilder};
use super::truncate::{FittedRow, fit_example};
use super::{Prepared, Split, Target, cache, max_length};
use crate::config::{self, Truncation};
use crate::error::{Error, Result};
use crate::files::Staged;

/// Tokenizes a split into the cache, or finds it there. Returns `None` if `data.validation_split` rounds to no rows.
/// The log calls the split `title`.
pub fn prepare(settings: &config::Data, split: Split, target: &Target, title: &str) -> Result<Option<Prepared>> {
    let limits = target.limits;
    let max_length = max_length(settings, limits)?;
    let data_files = read::data_files(settings, split)?;
    let stamps: Vec<_> = data_files.iter().map(cache::stamp).collect();
    let encoder = Encoder::new(settings, split, &data_files, target)?;
    let side = settings.validation_split.map(|size| (size, split.key()));
    let settings_key = json!([encoder.identity(), max_length, settings.truncation, limits.vocab_size, side]);
    let dir = cache::folder(settings)?;
    let path = dir.join(cache::file_name(&data_files, settings_key)?);

    let cached = path.exists().then(|| cache::load(&path));
    let prepared = if let Some(Ok(prepared)) = cached {
        prepared
    } else {
        if let Some(Err(damage)) = &cached {
            log::warn!("the cached {damage}; preparing it again");
        }
        let holdout = match settings.validation_split {
            Some(size) => Holdout::find(size, &data_files, &encoder, &dir)?,
            None => None,
        };
        if holdout.is_none() && split != split.read_from(settings) {
            return Ok(None);
        }
        log::info!("{title}: tokenizing into {}", path.display());
        let preparation = Preparation {
            split,
            data_files: &data_files,
            encoder,
            holdout,
            vocab_size: limits.vocab_size,
            max_length,
            truncation: settings.truncation,
        };
        let staged = preparation.run(&dir, &path)?;
        // The rows of a file that has changed would be cached under the hash of its earlier content.
        for (data_file, stamp) in data_files.iter().zip(stamps) {
            if cache::stamp(data_file) != stamp {
                return Err(Error::input(data_file.path.display(), "changed while it was being read"));
            }
        }
        if cached.is_some() {
            staged.replace()?
        } else {
            staged.publish()?
        }
        cache::load(&path)?
    };
    let Prepared { rows, tokens, summary, .. } = &prepared;
    let label_tokens = summary.label_tokens;
    let noun = if summary.has_pairs { "pairs" } else { "rows" };
    log::info!("{title}: {rows} {noun}, {tokens} tokens, {label_tokens} labels, in {}", path.display());
    for omission in summary.omissions() {
        log::warn!("{title}: {omission}");
    }
    Ok(Some(prepared))
}

struct Preparation<'a> {
    split: Split,
    data_files: &'a [DataFile],
    encoder: Encoder,
    holdout: Option<Holdout>,
    vocab_size: usize,
    max_length: usize,
    truncation: Truncation,
}

impl Preparation<'_> {
    /// Writes the data set to a staged file, which the caller publishes as `target`.
    fn run(self, dir: &Path, target: &Path) -> Result<Staged> {
        let mut writer = Writer::new(dir)?;
        let mut builder = SummaryBuilder::default();
        for_each_record(
            self.data_files,
            |index, content| self.encode(index, content),
            |encoded| {
                let Some((fitted, diagnostics)) = encoded else { return Ok(()) };
                builder.count(fitted, diagnostics).iter().try_for_each(|row| writer.push(row))
            },
        )?;
        builder.summary.max_length = self.max_length;
        builder.summary.has_pairs = self.encoder.wants_pairs;
        if builder.summary.rows_read == 0 {
            return Err(Error::config(self.split.key(), format!("{} has no rows", self.data_files[0].path.display())));
        }
        if builder.rows_kept() == 0 {
            let dropped = [builder.summary.dropped(), builder.summary.diagnostics()].concat().join("; ");
            let problem =
                format!("no row is left with a label at data.max_length = {}. Dropped: {dropped}", self.max_length);
            return Err(Error::config(self.split.key(), problem));
        }
        let mut summary = builder.finish();
        summary.template = self.encoder.template();
        summary.row_settings = self.encoder.row_settings();
        let staged = Staged::new(target)?;
        writer.finish(staged.path(), summary)?;
        Ok(staged)
    }

    /// Returns `None` for a row of the other split.
    fn encode(&self, file_index: usize, content: Content) -> Result<Option<(FittedRow, Diagnostics)>, String> {
        let (example, mut diagnostics) = self.encoder.example(file_index, content)?;
        if self.holdout.is_some_and(|holdout| holdout.split_of(&example) != self.split) {
            return Ok(None);
        }
        let rows = self.encoder.encode(example, &mut diagnostics)?;
        if let Some(id) = rows.iter().flat_map(|row| &row.tokens).find(|&&id| id as usize >= self.vocab_size) {
            return Err(format!("token id {id} is outside the model's vocabulary of {}", self.vocab_size));
        }
        Ok(Some((fit_example(rows, self.max_length, self.truncation)?, diagnostics)))
    }
}
