//! Passes over some rows, each of which takes every row once.

use crate::random::Key;

#[derive(Clone)]
pub struct Passes {
    pub rows: usize,
    shuffle: Option<Key>,
    /// Kept so that the rows are shuffled once for each pass, and not for each step.
    current: Option<ShuffledPass>,
}

#[derive(Clone)]
struct ShuffledPass {
    pass: u64,
    rows: Vec<usize>,
}

impl Passes {
    pub fn new(rows: usize, shuffle: Option<Key>) -> Self {
        Self { rows, shuffle, current: None }
    }

    /// The row that this `pass` takes after `taken` others.
    pub fn row(&mut self, pass: u64, taken: usize) -> usize {
        let Some(key) = self.shuffle else { return taken };
        self.current.take_if(|current| current.pass != pass);
        let shuffle = || ShuffledPass { pass, rows: permutation(self.rows, key.with(pass)) };
        self.current.get_or_insert_with(shuffle).rows[taken]
    }
}

/// The Fisher-Yates shuffle. It is written out here because a library's order could change between releases, and a
/// resumed run must see the same order.
fn permutation(length: usize, key: Key) -> Vec<usize> {
    let mut order: Vec<_> = (0..length).collect();
    for last in (1..length).rev() {
        order.swap(last, key.with(last as u64).below(last + 1));
    }
    order
}
