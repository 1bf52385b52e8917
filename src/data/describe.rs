//! What `meshtune prepare` prints.

use super::{Dataset, Prepared, Row};
use crate::error::Result;
use crate::hub::{ModelFolder, Tokenizer};

const ROWS_SHOWN: usize = 3;
/// Of a longer run of trained or untrained text, only the two ends are shown.
const LONGEST_RUN: usize = 600;

/// Counts, lengths, and the first rows with their trained tokens marked. Does not end in a newline.
pub fn describe(prepared: &Prepared, model: &ModelFolder) -> Result<String> {
    let Prepared { rows, tokens, summary, .. } = prepared;
    let label_tokens = summary.label_tokens;
    let [least, median, high, most] = summary.lengths;
    let share = 100.0 * label_tokens as f64 / *tokens as f64;
    let mut lines = vec![
        format!("rows: {rows} of {} read", summary.rows_read),
        format!("tokens: {tokens}, of which {label_tokens} ({share:.1}%) are trained"),
        format!("lengths: least {least}, median {median}, 95th percentile {high}, most {most}"),
    ];
    lines.extend(summary.omissions());
    // Token rows need no tokenizer, and are shown as ids without one.
    let tokenizer = Tokenizer::load(model).ok();
    let dataset = Dataset::open(&prepared.path)?;
    for index in 0..ROWS_SHOWN.min(dataset.len()) {
        let row = dataset.row(index)?;
        lines.push(format!("\nrow {} ({} tokens; the trained ones are ⟦marked⟧):", index + 1, row.tokens.len()));
        lines.push(marked(&row, tokenizer.as_ref()).trim_end().into());
    }
    Ok(lines.join("\n"))
}

pub(super) fn marked(row: &Row, tokenizer: Option<&Tokenizer>) -> String {
    let (mut text, mut start) = (String::new(), 0);
    for run in row.mask.chunk_by(|a, b| a == b) {
        let end = start + run.len();
        let piece = match tokenizer {
            Some(tokenizer) => {
                // A decoder may strip the space off its first token, so it gets the one before, too.
                let from = start.saturating_sub(1);
                let (before, both) =
                    (tokenizer.decode(&row.tokens[from..start]), tokenizer.decode(&row.tokens[from..end]));
                both.strip_prefix(&before).map_or_else(|| tokenizer.decode(&row.tokens[start..end]), str::to_owned)
            }
            None => format!("{:?}", &row.tokens[start..end]),
        };
        let piece = printable(&piece);
        text += &if run[0] == 1 { format!("⟦{piece}⟧") } else { piece };
        start = end;
    }
    text
}

/// Shortens the text, and keeps its control characters from reaching the terminal.
fn printable(text: &str) -> String {
    let mut letters: Vec<char> = text.chars().collect();
    if letters.len() > LONGEST_RUN {
        letters.splice(LONGEST_RUN / 2..letters.len() - LONGEST_RUN / 2, " […] ".chars());
    }
    let is_safe = |letter: char| !letter.is_control() || "\n\t".contains(letter);
    letters
        .into_iter()
        .map(|letter| if is_safe(letter) { letter.into() } else { letter.escape_debug().to_string() })
        .collect()
}
