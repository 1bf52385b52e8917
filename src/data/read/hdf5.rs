//! Token rows in HDF5, from `meshtune prepare` or from a user's own script.

use std::ops::Range;

use indicatif::ProgressBar;

use super::{DataFile, Location, Record, RowLimit, Sink, token_id};
use crate::data::Row;
use crate::data::store::{self, BLOCK, MASK, OFFSETS, TOKENS};
use crate::error::{Error, Result};

pub fn read(data_file: &DataFile, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let file = store::open_file(&data_file.path)?;
    let reader = |name| store::array(&file, &data_file.path, name).map(BlockReader::new);
    let mask = file.link_exists(MASK).then(|| reader(MASK)).transpose()?;
    if mask.is_none()
        && let Some(other) = file.member_names().unwrap_or_default().iter().find(|name| is_mask(name))
    {
        let problem = format!("has /{other} and no /{MASK}, which is the only array that says what to train");
        return Err(Error::input(data_file.path.display(), problem));
    }
    let tokens = reader(TOKENS)?;
    let offsets = reader(OFFSETS)?;
    let mut arrays = Arrays { fill_value: store::virtual_fill_value(&tokens.array), tokens, offsets, mask };
    let rows = arrays.count_rows().map_err(|problem| Error::input(data_file.path.display(), problem))?;
    let has_pairs = store::holds_pairs(&file, &data_file.path)?;
    if has_pairs && rows % 2 == 1 {
        return Err(Error::input(data_file.path.display(), format!("holds pairs, but has {rows} rows, which is odd")));
    }
    bar.set_length(rows as u64);
    for (number, index) in (1..).zip((0..rows).step_by(1 + usize::from(has_pairs))) {
        let mut row_at = |index| {
            bar.inc(1);
            arrays.row(index, data_file.limit).map_err(|problem| data_file.error(Location::Row(number), problem))
        };
        let record = if has_pairs {
            Record::pair(number, [row_at(index)?, row_at(index + 1)?])
        } else {
            Record::tokens(number, row_at(index)?)
        };
        if sink(record).is_break() {
            break;
        }
    }
    Ok(())
}

fn is_mask(name: &str) -> bool {
    let name = name.to_lowercase();
    name == "labels" || (name.contains("mask") && name != "attention_mask")
}

struct Arrays {
    tokens: BlockReader,
    offsets: BlockReader,
    mask: Option<BlockReader>,
    /// Set if the tokens are a virtual array. A row of nothing but this value means that a source file is missing.
    fill_value: Option<i64>,
}

impl Arrays {
    fn count_rows(&mut self) -> Result<usize, String> {
        let length = self.tokens.length;
        if let Some(mask) = &self.mask
            && mask.length != length
        {
            return Err(format!("/{MASK} has {} values, but /{TOKENS} has {length}", mask.length));
        }
        let rows = self.offsets.length.checked_sub(1).ok_or(format!("/{OFFSETS} is empty"))?;
        let last = self.offsets.get(rows..rows + 1)?[0];
        let first = self.offsets.get(0..1)?[0];
        if first != 0 || last != length as i64 {
            return Err(format!(
                "/{OFFSETS} must run from 0 to {length}, the length of /{TOKENS}, not from {first} to {last}"
            ));
        }
        Ok(rows)
    }

    fn row(&mut self, index: usize, limit: RowLimit) -> Result<Row, String> {
        let bounds = self.offsets.get(index..index + 2)?;
        let start = bounds[0];
        let end = bounds[1];
        if end < start || end > self.tokens.length as i64 {
            return Err(format!("/{OFFSETS} must rise to {}, but goes from {start} to {end}", self.tokens.length));
        }
        let span = start as usize..end as usize;
        if span.len() > limit.tokens() {
            return Err(limit.too_many_tokens());
        }
        let label = |&value: &i64| match value {
            0 | 1 => Ok(value as u8),
            _ => Err(format!("/{MASK} must hold only 0 and 1, not {value}")),
        };
        let mask = match &mut self.mask {
            Some(mask) => mask.get(span.clone())?.iter().map(label).collect::<Result<_, _>>()?,
            None => vec![1; span.len()],
        };
        let ids = self.tokens.get(span)?;
        if ids.len() > 1 && ids.iter().all(|&id| Some(id) == self.fill_value) {
            return Err(format!("the virtual /{TOKENS} has only its fill value here; is one of its sources missing?"));
        }
        Ok(Row { tokens: ids.iter().map(|&id| token_id(id)).collect::<Result<_, _>>()?, mask })
    }
}

/// Reads an array of any integer type a block at a time.
struct BlockReader {
    array: hdf5::Dataset,
    length: usize,
    block: usize,
    start: usize,
    values: Vec<i64>,
}

impl BlockReader {
    fn new(array: hdf5::Dataset) -> Self {
        // A compressed chunk that outgrows HDF5's cache is unpacked anew for each read, so reads must be large.
        let block = array.chunk().map_or(BLOCK, |shape| BLOCK.max(shape[0] / 8));
        Self { length: array.size(), block, array, start: 0, values: Vec::new() }
    }

    fn get(&mut self, span: Range<usize>) -> Result<&[i64], String> {
        if span.start < self.start || span.end > self.start + self.values.len() {
            let block = span.start..span.end.max(span.start + self.block).min(self.length);
            let values = store::slice(&self.array, block);
            self.values = values.map_err(|error| format!("cannot read {}: {error}", self.array.name()))?;
            self.start = span.start;
        }
        Ok(&self.values[span.start - self.start..span.end - self.start])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_chunk_takes_few_reads() {
        let dir = tempfile::tempdir().unwrap();
        let length = 64 * BLOCK;
        let file = hdf5::File::create(dir.path().join("a.h5")).unwrap();
        let mut reader = BlockReader::new(file.new_dataset::<u8>().chunk(length).shape(length).create(TOKENS).unwrap());
        let mut reads = std::collections::HashSet::new();
        for start in (0..length).step_by(1024) {
            assert_eq!(reader.get(start..start + 1024).unwrap().len(), 1024);
            reads.insert(reader.start);
        }
        assert_eq!(reads.len(), 8);
    }
}
