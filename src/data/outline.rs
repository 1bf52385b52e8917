//! What packing must know of a row. Every rank has this for each row of a step, and reads only its own rows whole.

use super::Row;

/// Where a row's labels lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LabelSpan {
    /// The positions of the first and of the last label.
    pub first: usize,
    pub last: usize,
    pub count: usize,
}

#[derive(Debug, PartialEq)]
pub struct RowOutline {
    pub length: usize,
    pub labels: LabelSpan,
    /// The tokens that may be part of a shared prefix. It is empty where prefixes are not shared.
    pub shareable: Vec<u32>,
}

impl LabelSpan {
    /// All three are 0 for a mask with no label.
    pub fn of(mask: &[u8]) -> Self {
        let is_label = |&value: &u8| value != 0;
        Self {
            first: mask.iter().position(is_label).unwrap_or(0),
            last: mask.iter().rposition(is_label).unwrap_or(0),
            count: mask.iter().copied().filter(is_label).count(),
        }
    }

    /// A prefix ends before the token that predicts the first label, so that it has no loss of its own.
    pub fn shareable_length(self) -> usize {
        self.first.saturating_sub(1)
    }
}

impl RowOutline {
    pub fn of(row: &Row) -> Self {
        let labels = LabelSpan::of(&row.mask);
        Self { length: row.tokens.len(), labels, shareable: row.tokens[..labels.shareable_length()].to_vec() }
    }
}
