//! `data.validation_split`: the rows whose content has the lowest hashes are held out.
//!
//! The content is the example before it meets a template or a tokenizer. So duplicates stay together, and the choice
//! depends on neither the seed, the model, the file's format nor the order of its rows.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::Split;
use super::read::DataFile;
use super::records::for_each_record;
use super::render::{Encoder, Example};
use crate::config::HeldOut;
use crate::error::{Error, FileContext, Result};

/// The bits of the threshold that one pass over the hashes finds.
const DIGIT_BITS: u32 = 16;

#[derive(Clone, Copy)]
pub struct Holdout {
    highest_hash: u64,
}

impl Holdout {
    /// Reads all the rows, and spools their hashes in `dir`. Returns `None` if `size` rounds to no rows.
    pub fn find(size: HeldOut, data_files: &[DataFile], encoder: &Encoder, dir: &Path) -> Result<Option<Self>> {
        let mut spool = BufWriter::new(tempfile::tempfile_in(dir).while_trying("write in", dir)?);
        let mut rows = 0;
        let mut highest_of_all = 0;
        for_each_record(
            data_files,
            |index, content| Ok(content_hash(&encoder.example(index, content)?.0)),
            |hash| {
                let Some(hash) = hash else { return Ok(()) };
                rows += 1;
                highest_of_all = highest_of_all.max(hash);
                spool.write_all(&hash.to_le_bytes()).while_trying("write in", dir)
            },
        )?;
        let Some(rank) = size.of(rows).min(rows).checked_sub(1) else { return Ok(None) };
        let mut spool = spool.into_inner().while_trying("write in", dir)?;
        let highest_hash = nth_lowest(&mut spool, rows, rank).while_trying("read in", dir)?;
        if highest_hash == highest_of_all {
            let problem = format!("takes all the {rows} rows, counting duplicates, and leaves none to train on");
            return Err(Error::config("data.validation_split", problem));
        }
        Ok(Some(Self { highest_hash }))
    }

    pub fn split_of(self, example: &Example) -> Split {
        if content_hash(example).is_some_and(|hash| hash <= self.highest_hash) {
            Split::Validation
        } else {
            Split::Train
        }
    }
}

/// A resumed run depends on these exact values. It is `None` for a row that has no example.
fn content_hash(example: &Example) -> Option<u64> {
    let mut content = match example {
        Example::Nothing => return None,
        // Pairs with one prompt stay together, or validation would have prompts that were trained on.
        Example::Pair(pair) => return content_hash(&pair.prompt()),
        Example::Tokens(row) => json!(row.tokens),
        Example::Text { text, .. } => json!(text),
        Example::Segments(segments) => json!(String::from_iter(segments.iter().map(|segment| segment.text.as_str()))),
        Example::Conversation(conversation) => {
            let turns = conversation.messages.iter();
            turns.map(|message| json!([message.role(), message.body["content"], message.calls()])).collect()
        }
    };
    content.sort_all_objects();
    Some(xxh3_64(content.to_string().as_bytes()))
}

/// The value that has `rank` of the `count` in `spool` before it. A radix selection needs no memory for the values.
fn nth_lowest(spool: &mut File, count: u64, mut rank: u64) -> io::Result<u64> {
    let mut found: u64 = 0;
    for shift in (0..u64::BITS).step_by(DIGIT_BITS as usize).rev() {
        let mut with_digit = vec![0; 1 << DIGIT_BITS];
        spool.rewind()?;
        let mut reader = BufReader::new(&mut *spool);
        for _ in 0..count {
            let mut bytes = [0; size_of::<u64>()];
            reader.read_exact(&mut bytes)?;
            let start = u64::from_le_bytes(bytes) >> shift;
            if start >> DIGIT_BITS == found {
                with_digit[start as usize % (1 << DIGIT_BITS)] += 1;
            }
        }
        let mut digit = 0;
        while with_digit[digit] <= rank {
            rank -= with_digit[digit];
            digit += 1;
        }
        found = found << DIGIT_BITS | digit as u64;
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selection_gives_what_sorting_does() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..100 {
            // Few bits make duplicates, and values that differ only in a late digit.
            let bits = random.u64(..) & random.u64(..) & random.u64(..) & random.u64(..) & random.u64(..);
            let mut values = Vec::from_iter((0..random.usize(1..60)).map(|_| random.u64(..) & bits | 1 << 40));
            let mut spool = tempfile::tempfile().unwrap();
            spool.write_all(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))).unwrap();
            values.sort_unstable();
            let rank = random.usize(..values.len());
            assert_eq!(nth_lowest(&mut spool, values.len() as u64, rank as u64).unwrap(), values[rank]);
        }
    }
}
