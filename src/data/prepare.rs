//! Finds a split in the cache, or streams it there. One thread reads, the thread pool encodes, and the calling thread
//! writes.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};

use indicatif::ProgressBar;
use rayon::prelude::*;
use serde_json::json;

use super::read::{self, Record, Source};
use super::render::Encoder;
use super::store::Writer;
use super::summary::{Diagnostics, SummaryBuilder};
use super::truncate::{RowOutcome, fit_to_length};
use super::{Prepared, Split, Target, cache, max_length};
use crate::config::{self, Truncation};
use crate::error::{Error, Result};
use crate::files::Staged;
use crate::logging;

/// The reader sends a batch on as soon as it reaches either of these sizes.
const BATCH_ROWS_PER_THREAD: usize = 256;
const BATCH_BYTES_PER_THREAD: usize = 1 << 20;

/// Tokenizes a split into the cache, or finds it there.
pub fn prepare(settings: &config::Data, split: Split, target: &Target) -> Result<Prepared> {
    let limits = target.limits;
    let max_length = max_length(settings, limits)?;
    let sources = read::sources(settings, split)?;
    let stamps: Vec<_> = sources.iter().map(cache::stamp).collect();
    let encoder = Encoder::new(settings, split, &sources, target)?;
    let settings_key = json!([encoder.identity(), max_length, settings.truncation, limits.vocab_size]);
    let dir = cache::folder(settings)?;
    let path = dir.join(cache::file_name(&sources, settings_key)?);

    let cached = path.exists().then(|| cache::load(&path));
    let prepared = if let Some(Ok(prepared)) = cached {
        prepared
    } else {
        if let Some(Err(damage)) = &cached {
            log::warn!("the cached {damage}; preparing it again");
        }
        log::info!("{}: tokenizing into {}", split.key(), path.display());
        let preparation = Preparation {
            split,
            sources: &sources,
            encoder,
            vocab_size: limits.vocab_size,
            max_length,
            truncation: settings.truncation,
        };
        let staged = preparation.run(&dir, &path)?;
        // The rows of a file that has changed would be cached under the hash of its earlier content.
        for (source, stamp) in sources.iter().zip(stamps) {
            if cache::stamp(source) != stamp {
                return Err(Error::input(source.path.display(), "changed while it was being read"));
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
    log::info!("{}: {rows} rows, {tokens} tokens, {label_tokens} labels, in {}", split.key(), path.display());
    for omission in summary.omissions() {
        log::warn!("{}: {omission}", split.key());
    }
    Ok(prepared)
}

struct Preparation<'a> {
    split: Split,
    sources: &'a [Source],
    encoder: Encoder,
    vocab_size: usize,
    max_length: usize,
    truncation: Truncation,
}

struct SourcedRecord {
    /// The index of the source that the record was read from.
    source: usize,
    record: Record,
}

type Batch = Vec<SourcedRecord>;

impl Preparation<'_> {
    /// Writes the data set to a staged file, which the caller publishes as `target`.
    fn run(self, dir: &Path, target: &Path) -> Result<Staged> {
        let mut writer = Writer::new(dir)?;
        let mut builder = SummaryBuilder::default();
        let bar = logging::progress_bar(1, "{msg} {wide_bar} {percent}% {eta}");
        std::thread::scope(|scope| {
            let (sender, batches) = sync_channel(0);
            let sources = self.sources;
            let reader = scope.spawn(move || read_batches(sources, &sender, &bar));
            for batch in batches {
                let results: Vec<_> = batch.into_par_iter().map(|record| self.encode(record)).collect();
                // The results are checked in order, so that the error is that of the first bad row.
                for result in results {
                    let (outcome, diagnostics) = result?;
                    if let Some(row) = builder.count(outcome, diagnostics) {
                        writer.push(&row)?;
                    }
                }
            }
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        builder.summary.max_length = self.max_length;
        if builder.summary.rows_read == 0 {
            return Err(Error::config(self.split.key(), format!("{} has no rows", self.sources[0].path.display())));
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

    fn encode(&self, SourcedRecord { source, record }: SourcedRecord) -> Result<(RowOutcome, Diagnostics)> {
        let in_row = |problem: String| self.sources[source].error(record.location, problem);
        let (row, diagnostics) = self.encoder.encode(source, record.content).map_err(in_row)?;
        if let Some(id) = row.tokens.iter().find(|&&id| id as usize >= self.vocab_size) {
            return Err(in_row(format!("token id {id} is outside the model's vocabulary of {}", self.vocab_size)));
        }
        let outcome = fit_to_length(row, self.max_length, self.truncation).map_err(in_row)?;
        Ok((outcome, diagnostics))
    }
}

/// Sends the sources' records in batches. Stops early, with no error of its own, when the receiver has gone.
fn read_batches(sources: &[Source], sender: &SyncSender<Batch>, bar: &ProgressBar) -> Result<()> {
    let threads = rayon::current_num_threads();
    let mut batch = Batch::new();
    let mut bytes = 0;
    let mut flow = ControlFlow::Continue(());
    let mut result = Ok(());
    for (index, source) in sources.iter().enumerate() {
        bar.reset();
        bar.set_message(logging::printable(source.path.display()));
        result = source.read(bar, &mut |record| {
            bytes += record.bytes;
            batch.push(SourcedRecord { source: index, record });
            if batch.len() >= BATCH_ROWS_PER_THREAD * threads || bytes >= BATCH_BYTES_PER_THREAD * threads {
                bytes = 0;
                if sender.send(std::mem::take(&mut batch)).is_err() {
                    flow = ControlFlow::Break(());
                }
            }
            flow
        });
        if result.is_err() || flow.is_break() {
            break;
        }
    }
    // This is sent even after an error, since one of these earlier records may be the first bad row.
    sender.send(batch).ok();
    result
}
