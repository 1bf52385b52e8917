//! Finds the tensors in a file that `torch.save` wrote, without reading them or running anything in it.

mod container;
mod objects;
mod pickle;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use tch::Kind;

use crate::error::{FileContext, Result};
use container::Contents;
use objects::{Value, View};

/// Where one tensor lies in the file. Its elements are little-endian, row-major and contiguous.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// The byte position of the first element, which need not be aligned.
    pub offset: u64,
}

/// What is wrong with a file. The caller puts the file's name before the message.
#[derive(Debug, thiserror::Error)]
enum ParseError {
    #[error("the file is truncated or damaged: {0}")]
    Damaged(String),
    #[error("{0}")]
    Refused(String),
}

impl ParseError {
    fn damaged(detail: impl ToString) -> Self {
        Self::Damaged(detail.to_string())
    }
}

impl From<io::Error> for ParseError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::damaged("it ends early"),
            _ => Self::Refused(error.to_string()),
        }
    }
}

/// Every tensor of a state dict, in the file's order. Tied tensors have the same offset.
pub fn index(path: &Path) -> Result<Vec<(String, Entry)>> {
    let contents = read(File::open(path).in_file(path)?).in_file(path)?;
    entries(&contents).in_file(path)
}

fn read(file: File) -> Result<Contents, ParseError> {
    let length = file.metadata()?.len();
    let mut file = BufReader::new(file);
    match file.fill_buf()? {
        [] => Err(ParseError::damaged("it is empty")),
        [b'P', b'K', ..] => container::read_zip(file, length),
        _ => container::read_legacy(file, length),
    }
}

fn entries(contents: &Contents) -> Result<Vec<(String, Entry)>, ParseError> {
    let objects = &contents.objects;
    let Value::Dict(root) = contents.root else {
        return Err(ParseError::Refused("this is not a state dict; save the model's state_dict()".into()));
    };
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    let (pairs, _) = objects.items(root).as_chunks();
    for &[key, value] in pairs {
        let name = objects.text(key)?;
        let refuse = |problem| ParseError::Refused(format!("{name:?} {problem}"));
        let Value::Tensor(view) = value else {
            return Err(refuse("is not a tensor; the file must hold a state dict and nothing around it"));
        };
        if !seen.insert(name) {
            return Err(refuse("appears twice"));
        }
        entries.push((name.to_owned(), locate(&objects.views[view], contents).map_err(refuse)?));
    }
    Ok(entries)
}

fn locate(view: &View, contents: &Contents) -> Result<Entry, &'static str> {
    const OUTSIDE: &str = "reaches beyond its storage; the file is damaged";
    if view.is_neg_or_conj {
        return Err("is a negated or conjugate view; save a clone() of it");
    }
    let storage = &contents.objects.storages[view.storage];
    let count = view.shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size)).ok_or(OUTSIDE)?;
    // PyTorch leaves the offset and strides of an empty tensor arbitrary.
    let storage_offset = if count == 0 { 0 } else { view.storage_offset };
    if count > 0 && !is_contiguous(view) {
        return Err("is not contiguous; call contiguous() on it and save the file again");
    }
    if storage_offset.checked_add(count).is_none_or(|end| end > storage.count) {
        return Err(OUTSIDE);
    }
    Ok(Entry {
        kind: storage.kind,
        shape: view.shape.iter().map(|&size| size as usize).collect(),
        offset: contents.storage_starts[view.storage] + storage_offset * storage.kind.elt_size_in_bytes() as u64,
    })
}

fn is_contiguous(view: &View) -> bool {
    let mut expected = 1;
    for (&size, &stride) in view.shape.iter().zip(&view.strides).rev() {
        if size != 1 && stride != expected {
            return false;
        }
        expected *= size;
    }
    true
}
