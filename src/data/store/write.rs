//! Writes a data set whose arrays are contiguous, so that any row is one read of each with no index to walk.
//!
//! That layout needs the lengths in advance. Until they are known the rows go to anonymous files, which a killed job
//! does not leave behind.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use hdf5::H5Type;
use hdf5::types::VarLenUnicode;

use super::{
    Dataset, FORMAT_VERSION, LABEL_SPANS, MASK, OFFSETS, ROWS_PER_EXAMPLE_ATTRIBUTE, SUMMARY_ATTRIBUTE, TOKENS,
    VERSION_ATTRIBUTE, VERSION_WITHOUT_PAIRS, blocks, file_options,
};
use crate::data::{LabelSpan, Row, Summary};
use crate::error::{FileContext, Result};

pub struct Writer {
    dir: PathBuf,
    tokens: Spool<u32>,
    mask: Spool<u8>,
    offsets: Spool<u64>,
    label_spans: Spool<u64>,
}

impl Writer {
    /// Spools in `dir`, since a node's own temporary folder may be small or in memory.
    pub fn new(dir: &Path) -> Result<Self> {
        let mut offsets = Spool::new(dir)?;
        offsets.push(&[0]).while_trying("write in", dir)?;
        Ok(Self {
            dir: dir.into(),
            tokens: Spool::new(dir)?,
            mask: Spool::new(dir)?,
            offsets,
            label_spans: Spool::new(dir)?,
        })
    }

    pub fn push(&mut self, row: &Row) -> Result<()> {
        self.tokens.push(&row.tokens).while_trying("write in", &self.dir)?;
        self.mask.push(&row.mask).while_trying("write in", &self.dir)?;
        let LabelSpan { first, last, count } = LabelSpan::of(&row.mask);
        self.label_spans.push(&[first as u64, last as u64, count as u64]).while_trying("write in", &self.dir)?;
        self.offsets.push(&[self.tokens.length as u64]).while_trying("write in", &self.dir)
    }

    /// Writes the file, and stores `summary` in it with the rows' fingerprint.
    pub fn finish(self, path: &Path, mut summary: Summary) -> Result<()> {
        let file = file_options().create(path).while_trying("create", path)?;
        let tokens = self.tokens.store(&file, TOKENS, path)?;
        let mask = self.mask.store(&file, MASK, path)?;
        let offsets = self.offsets.store(&file, OFFSETS, path)?;
        let label_spans = Some(self.label_spans.store(&file, LABEL_SPANS, path)?);
        let dataset = Dataset {
            path: path.into(),
            file: file.clone(),
            rows: offsets.size() - 1,
            tokens,
            mask,
            offsets,
            label_spans,
        };
        summary.fingerprint = dataset.fingerprint()?;
        summary.label_spans_hash = dataset.label_spans_hash()?;
        drop(dataset);
        let json = serde_json::to_string(&summary).while_trying("write", path)?;
        let text: VarLenUnicode = json.parse().while_trying("write", path)?;
        let close = || {
            let version = if summary.has_pairs { FORMAT_VERSION } else { VERSION_WITHOUT_PAIRS };
            file.new_attr::<u32>().create(VERSION_ATTRIBUTE)?.write_scalar(&version)?;
            if summary.has_pairs {
                file.new_attr::<u32>().create(ROWS_PER_EXAMPLE_ATTRIBUTE)?.write_scalar(&2)?;
            }
            file.new_attr::<VarLenUnicode>().create(SUMMARY_ATTRIBUTE)?.write_scalar(&text)?;
            file.flush()?;
            file.close()
        };
        close().while_trying("write", path)
    }
}

/// The values of one array, buffered in a temporary file.
struct Spool<T> {
    file: BufWriter<File>,
    length: usize,
    values: PhantomData<T>,
}

impl<T: H5Type + Pod> Spool<T> {
    fn new(dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(dir).while_trying("write in", dir)?;
        Ok(Self { file: BufWriter::with_capacity(1 << 18, file), length: 0, values: PhantomData })
    }

    fn push(&mut self, values: &[T]) -> std::io::Result<()> {
        self.length += values.len();
        self.file.write_all(bytemuck::cast_slice(values))
    }

    fn store(self, file: &hdf5::File, name: &str, path: &Path) -> Result<hdf5::Dataset> {
        let mut spool = self.file.into_inner().while_trying("write", path)?;
        spool.rewind().while_trying("write", path)?;
        let array = file.new_dataset::<T>().no_chunk().shape(self.length).create(name).while_trying("write", path)?;
        for block in blocks(self.length) {
            let mut values = vec![T::zeroed(); block.len()];
            spool.read_exact(bytemuck::cast_slice_mut(&mut values)).while_trying("write", path)?;
            array.write_slice(&values[..], block).while_trying("write", path)?;
        }
        Ok(array)
    }
}
