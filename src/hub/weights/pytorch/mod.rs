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

/// What is wrong with a file, in words that follow its name.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("the file is truncated or damaged: {0}")]
    Damaged(String),
    #[error("{0}")]
    Refused(String),
}

impl Fault {
    fn damaged(detail: impl ToString) -> Self {
        Self::Damaged(detail.to_string())
    }
}

impl From<io::Error> for Fault {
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

fn read(file: File) -> Result<Contents, Fault> {
    let length = file.metadata()?.len();
    let mut file = BufReader::new(file);
    match file.fill_buf()? {
        [] => Err(Fault::damaged("it is empty")),
        [b'P', b'K', ..] => container::read_zip(file, length),
        _ => container::read_legacy(file, length),
    }
}

fn entries(contents: &Contents) -> Result<Vec<(String, Entry)>, Fault> {
    let objects = &contents.objects;
    let Value::Dict(root) = contents.root else {
        return Err(Fault::Refused("this is not a state dict; save the model's state_dict()".into()));
    };
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    for pair in objects.items(root).chunks_exact(2) {
        let name = objects.text(pair[0])?;
        let refuse = |problem| Fault::Refused(format!("{name:?} {problem}"));
        let Value::Tensor(view) = pair[1] else {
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
    if view.has_lazy_sign {
        return Err("is a negated or conjugate view; save a clone() of it");
    }
    let storage = &contents.objects.storages[view.storage];
    let count = view.shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size)).ok_or(OUTSIDE)?;
    // PyTorch leaves the offset and strides of an empty tensor arbitrary.
    let first = if count == 0 { 0 } else { view.first };
    if count > 0 && !is_contiguous(view) {
        return Err("is not contiguous; call contiguous() on it and save the file again");
    }
    if first.checked_add(count).is_none_or(|end| end > storage.count) {
        return Err(OUTSIDE);
    }
    Ok(Entry {
        kind: storage.kind,
        shape: view.shape.iter().map(|&size| size as usize).collect(),
        offset: contents.starts[view.storage] + first * storage.kind.elt_size_in_bytes() as u64,
    })
}

fn is_contiguous(view: &View) -> bool {
    let mut expected = 1;
    view.shape.iter().zip(&view.strides).rev().all(|(&size, &stride)| {
        let fits = size == 1 || stride == expected;
        expected *= size;
        fits
    })
}
