//! Sorts a step's rows into families that start alike, so as to save the most tokens.

use super::balance::Item;
use super::computed_length;
use crate::data::Row;

/// A family's prefix is at least this share of its rows. Below it, copying keys costs more than sharing saves.
const MIN_SHARE: usize = 32;
/// Bounds the search, which is otherwise quadratic. A larger family becomes several.
const MAX_ROWS: usize = 512;

/// Each row's family, and its tokens inside and after that family's prefix, by row.
pub fn items(rows: &[Row], share: bool) -> Vec<Item> {
    let mut items: Vec<_> = rows
        .iter()
        .enumerate()
        .map(|(index, row)| Item { row: index, family: index, shared: 0, own: computed_length(row) as u64 })
        .collect();
    if !share {
        return items;
    }
    // A prefix ends before the token that predicts the first label, so it has no loss of its own.
    let shareable = |row: &Row| row.mask[1..].iter().take_while(|&&label| label == 0).count();
    let mut sorted: Vec<_> =
        rows.iter().enumerate().map(|(index, row)| (&row.tokens[..shareable(row)], index)).collect();
    sorted.sort_unstable();
    let common: Vec<_> =
        sorted.windows(2).map(|pair| pair[0].0.iter().zip(pair[1].0).take_while(|(a, b)| a == b).count()).collect();

    // Families are runs of the sorted rows. `best[end]` is the most that the first `end` rows can save, with the
    // start and the prefix of their last family.
    let mut best = vec![(0, 0, 0); rows.len() + 1];
    for end in 1..=rows.len() {
        best[end] = (best[end - 1].0, end - 1, 0);
        let (mut prefix, mut tokens) = (usize::MAX, items[sorted[end - 1].1].own as usize);
        for start in (end.saturating_sub(MAX_ROWS)..end - 1).rev() {
            (prefix, tokens) = (prefix.min(common[start]), tokens + items[sorted[start].1].own as usize);
            let saved = best[start].0 + prefix * (end - start - 1);
            if saved > best[end].0 && prefix * (end - start) * MIN_SHARE >= tokens {
                best[end] = (saved, start, prefix);
            }
        }
    }
    let mut end = rows.len();
    while end > 0 {
        let (_, start, prefix) = best[end];
        for &(_, row) in &sorted[start..end] {
            items[row] =
                Item { row, family: sorted[start].1, shared: prefix as u64, own: items[row].own - prefix as u64 };
        }
        end = start;
    }
    items
}
