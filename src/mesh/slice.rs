//! Boxes of global tensors, and even splits.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Part `index` of `0..total` cut into `parts` runs whose lengths differ by at most one, the longer ones first.
pub fn split(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

/// The common part of two ranges; empty if they have none.
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// `range`, counted from `origin`.
pub fn relative(range: &Range<usize>, origin: usize) -> Range<usize> {
    range.start - origin..range.end - origin
}

/// `0..total` in runs of at most `size`.
pub fn runs(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |start| start..total.min(start + size))
}

/// A box of a global tensor. Every parameter is a matrix or a vector, and a vector counts as one row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Slice {
    pub fn whole(shape: &[usize]) -> Self {
        let (columns, leading) = shape.split_last().unwrap_or((&1, &[]));
        Self { rows: 0..leading.iter().product(), columns: 0..*columns }
    }

    pub fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn overlap(&self, other: &Self) -> Self {
        Self { rows: overlap(&self.rows, &other.rows), columns: overlap(&self.columns, &other.columns) }
    }

    /// The boxes that a run of this slice's elements covers, in order: the rest of a row, whole rows, and the
    /// start of a row. Each comes with its place in the run.
    pub fn cover(&self, elements: Range<usize>) -> Vec<(Slice, Range<usize>)> {
        let width = self.columns.len();
        let mut boxes = Vec::new();
        let mut at = elements.start;
        while at < elements.end {
            let (row, column, left) = (self.rows.start + at / width, at % width, elements.end - at);
            let (height, length) =
                if column == 0 && left >= width { (left / width, width) } else { (1, left.min(width - column)) };
            let first_column = self.columns.start + column;
            let slice = Slice { rows: row..row + height, columns: first_column..first_column + length };
            boxes.push((slice, relative(&(at..at + height * length), elements.start)));
            at += height * length;
        }
        boxes
    }

    /// This slice in bands of whole rows, each of about `elements` or one row.
    pub fn bands(&self, elements: usize) -> impl Iterator<Item = Slice> {
        let (first, height) = (self.rows.start, (elements / self.columns.len().max(1)).max(1));
        runs(self.rows.len(), height)
            .map(move |band| Slice { rows: first + band.start..first + band.end, columns: self.columns.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells(slice: &Slice) -> Vec<(usize, usize)> {
        slice.rows.clone().flat_map(|row| slice.columns.clone().map(move |column| (row, column))).collect()
    }

    #[test]
    fn a_split_is_even_and_complete() {
        for (total, parts) in (0..40).flat_map(|total| (1..9).map(move |parts| (total, parts))) {
            let ranges: Vec<_> = (0..parts).map(|index| split(total, parts, index)).collect();
            assert!(ranges.iter().flat_map(Clone::clone).eq(0..total));
            assert!(ranges.iter().all(|range| [total / parts, total.div_ceil(parts)].contains(&range.len())));
        }
    }

    #[test]
    fn at_most_three_boxes_cover_any_run_in_order() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let slice = Slice { rows: 3..random.usize(4..10), columns: 5..random.usize(6..12) };
            let start = random.usize(..=slice.len());
            let run = start..random.usize(start..=slice.len());
            let boxes = slice.cover(run.clone());
            assert!(boxes.len() <= 3 && boxes.iter().all(|(slice, place)| slice.len() == place.len()));
            assert!(boxes.iter().flat_map(|(_, place)| place.clone()).eq(0..run.len()));
            assert_eq!(boxes.iter().flat_map(|(slice, _)| cells(slice)).collect::<Vec<_>>(), cells(&slice)[run]);
            let bands = slice.bands(random.usize(1..30));
            assert_eq!(bands.flat_map(|band| cells(&band)).collect::<Vec<_>>(), cells(&slice));
        }
    }
}
