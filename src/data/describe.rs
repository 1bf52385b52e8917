//! What `meshtune prepare` prints.

use std::ops::Range;

use super::summary::LengthStats;
use super::{Dataset, Prepared, Row};
use crate::error::Result;
use crate::hub::{ModelFolder, Tokenizer};

/// A run of trained or untrained text with more characters than this is shown by its two ends.
const MAX_RUN_CHARS: usize = 600;

/// Counts, lengths, the `notes`, and the first rows with their trained tokens marked. Does not end in a newline.
pub fn describe(prepared: &Prepared, model: &ModelFolder, notes: &[String], rows_shown: usize) -> Result<String> {
    let Prepared { rows, tokens, summary, .. } = prepared;
    let label_tokens = summary.label_tokens;
    let LengthStats { min, median, p95, max } = summary.length_stats();
    let percent = 100.0 * label_tokens as f64 / *tokens as f64;
    let mut lines = vec![
        format!("{}: {rows} of {} read", if summary.has_pairs { "pairs" } else { "rows" }, summary.rows_read),
        format!("tokens: {tokens}, of which {label_tokens} ({percent:.1}%) are trained"),
        format!("lengths: min {min}, median {median}, 95th percentile {p95}, max {max}"),
    ];
    if summary.split > 0 {
        lines.push(format!("split: {} into pieces of up to {} tokens", summary.split, summary.max_length));
    }
    lines.extend(notes.iter().cloned());
    lines.extend(summary.omissions());
    // Token rows need no tokenizer, and are shown as ids without one.
    let tokenizer = Tokenizer::load(model).ok();
    let dataset = Dataset::open(&prepared.path)?;
    for index in 0..dataset.len().min(rows_shown * summary.rows_per_example()) {
        let row = dataset.row(index)?;
        let length = row.tokens.len();
        lines.push(if summary.has_pairs {
            let side = ["chosen", "rejected"][index % 2];
            format!("\npair {}, {side} ({length} tokens; the scored ones are ⟦marked⟧):", index / 2 + 1)
        } else {
            format!("\nrow {} ({length} tokens; the trained ones are ⟦marked⟧):", index + 1)
        });
        lines.push(marked(&row, tokenizer.as_ref()).trim_end().into());
    }
    Ok(lines.join("\n"))
}

/// The row's text, with each run of trained tokens in ⟦brackets⟧.
pub(super) fn marked(row: &Row, tokenizer: Option<&Tokenizer>) -> String {
    let mut text = String::new();
    let mut start = 0;
    for run in row.mask.chunk_by(|a, b| a == b) {
        let end = start + run.len();
        let decoded = match tokenizer {
            Some(tokenizer) => decode_run(tokenizer, &row.tokens, start..end),
            None => format!("{:?}", &row.tokens[start..end]),
        };
        let shown = printable(&decoded);
        text += &if run[0] == 1 { format!("⟦{shown}⟧") } else { shown };
        start = end;
    }
    text
}

/// A decoder may strip the space off its first token, so the run is decoded together with the token before it.
fn decode_run(tokenizer: &Tokenizer, tokens: &[u32], run: Range<usize>) -> String {
    let previous = run.start.saturating_sub(1);
    let before = tokenizer.decode(&tokens[previous..run.start]);
    let together = tokenizer.decode(&tokens[previous..run.end]);
    match together.strip_prefix(&before) {
        Some(text) => text.to_owned(),
        None => tokenizer.decode(&tokens[run]),
    }
}

/// Shortens the text, and keeps its control characters from reaching the terminal.
fn printable(text: &str) -> String {
    let mut characters: Vec<char> = text.chars().collect();
    if characters.len() > MAX_RUN_CHARS {
        characters.splice(MAX_RUN_CHARS / 2..characters.len() - MAX_RUN_CHARS / 2, " […] ".chars());
    }
    let mut escaped = String::new();
    for character in characters {
        if character.is_control() && !"\n\t".contains(character) {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
