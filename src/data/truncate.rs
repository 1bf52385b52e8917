//! Cuts a row, or a pair of them, to `data.max_length`.

use super::Row;
use crate::config::Truncation;

/// What became of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowOutcome {
    Kept,
    Truncated,
    Split,
    TooLong,
    /// It had labels, but only in the part that was cut.
    LabelsCut,
    Unlabelled,
    /// A pair's two rows are the same, so it states no preference.
    EqualSides,
}

#[derive(Debug, PartialEq)]
pub struct FittedRow {
    pub outcome: RowOutcome,
    /// The rows to train on: none, one, or under "split" several. A pair has both or none. Each has a label.
    pub pieces: Vec<Row>,
    /// What the limit on the length has cost.
    pub lost_tokens: usize,
    pub lost_labels: usize,
}

/// `rows` are one example's.
pub fn fit_example(mut rows: Vec<Row>, max_length: usize, truncation: Truncation) -> Result<FittedRow, String> {
    if rows.len() == 1 {
        fit_to_length(rows.remove(0), max_length, truncation)
    } else {
        fit_pair(rows, max_length, truncation)
    }
}

/// Both rows keep the same positions, so that their answers are still compared after the same prompt.
fn fit_pair(mut rows: Vec<Row>, max_length: usize, truncation: Truncation) -> Result<FittedRow, String> {
    let dropped = |outcome| Ok(FittedRow { outcome, pieces: Vec::new(), lost_tokens: 0, lost_labels: 0 });
    rows.iter_mut().for_each(unlabel_first_token);
    if rows[0].tokens == rows[1].tokens && !rows[0].tokens.is_empty() {
        return dropped(RowOutcome::EqualSides);
    }
    if rows.iter().any(|row| row.label_count() == 0) {
        return dropped(RowOutcome::Unlabelled);
    }
    let longest = rows[0].tokens.len().max(rows[1].tokens.len());
    let start = if truncation == Truncation::Left { longest.saturating_sub(max_length) } else { 0 };
    let mut pieces = Vec::from_iter(rows.iter().filter_map(|row| piece_of(row, start, max_length)));
    let outcome = match truncation {
        _ if longest <= max_length => RowOutcome::Kept,
        Truncation::Error => return Err(too_long(longest, max_length)),
        Truncation::Drop => RowOutcome::TooLong,
        _ if pieces.len() < 2 => RowOutcome::LabelsCut,
        _ if pieces[0].tokens == pieces[1].tokens => RowOutcome::EqualSides,
        _ => RowOutcome::Truncated,
    };
    if !matches!(outcome, RowOutcome::Kept | RowOutcome::Truncated) {
        pieces.clear();
    }
    let lost =
        |count: fn(&Row) -> usize| rows.iter().map(count).sum::<usize>() - pieces.iter().map(count).sum::<usize>();
    Ok(FittedRow { outcome, lost_tokens: lost(|row| row.tokens.len()), lost_labels: lost(Row::label_count), pieces })
}

fn fit_to_length(mut row: Row, max_length: usize, truncation: Truncation) -> Result<FittedRow, String> {
    let length = row.tokens.len();
    let lossless = |outcome, pieces| Ok(FittedRow { outcome, pieces, lost_tokens: 0, lost_labels: 0 });
    unlabel_first_token(&mut row);
    if row.label_count() == 0 {
        return lossless(RowOutcome::Unlabelled, Vec::new());
    }
    if length <= max_length {
        return lossless(RowOutcome::Kept, vec![row]);
    }
    let piece_at = |start: usize| piece_of(&row, start, max_length);
    let kept = match truncation {
        Truncation::Right => piece_at(0),
        Truncation::Left => piece_at(length - max_length),
        Truncation::Drop => None,
        Truncation::Split => {
            // A piece starts with the last token of the one before, which predicts its first label.
            let starts = (0..length - 1).step_by(max_length - 1);
            return lossless(RowOutcome::Split, starts.filter_map(piece_at).collect());
        }
        Truncation::Error => return Err(too_long(length, max_length)),
    };
    let outcome = match (&kept, truncation) {
        (Some(_), _) => RowOutcome::Truncated,
        (None, Truncation::Drop) => RowOutcome::TooLong,
        (None, _) => RowOutcome::LabelsCut,
    };
    let lost_tokens = length - kept.as_ref().map_or(0, |piece| piece.tokens.len());
    let lost_labels = row.label_count() - kept.as_ref().map_or(0, Row::label_count);
    Ok(FittedRow { outcome, pieces: Vec::from_iter(kept), lost_tokens, lost_labels })
}

/// Up to `max_length` tokens from `start` on, if any of them is a label.
fn piece_of(row: &Row, start: usize, max_length: usize) -> Option<Row> {
    let kept = start..row.tokens.len().min(start + max_length);
    let mut piece = Row { tokens: row.tokens.get(kept.clone())?.into(), mask: row.mask[kept].into() };
    unlabel_first_token(&mut piece);
    (piece.label_count() > 0).then_some(piece)
}

fn too_long(length: usize, max_length: usize) -> String {
    format!("has {length} tokens, but data.max_length is {max_length} and data.truncation is \"error\"")
}

/// No token predicts a row's first, so it cannot be a label.
fn unlabel_first_token(row: &mut Row) {
    if let Some(first) = row.mask.first_mut() {
        *first = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_kept_is_the_correct_end_of_the_row_and_has_a_label() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let length = random.usize(0..10);
            let limit = random.usize(2..8);
            let row =
                Row { tokens: (0..length as u32).collect(), mask: (0..length).map(|_| random.u8(0..3) / 2).collect() };
            for (side, start) in [(Truncation::Right, 0), (Truncation::Left, length.saturating_sub(limit))] {
                let window = start..length.min(start + limit);
                let mask: Vec<_> =
                    window.clone().map(|index| if index == start { 0 } else { row.mask[index] }).collect();
                let FittedRow { pieces, lost_labels, .. } = fit_to_length(row.clone(), limit, side).unwrap();
                let want = Row { tokens: row.tokens[window].into(), mask };
                assert_eq!(want.label_count() + lost_labels, labels_of(&row).len());
                assert_eq!(pieces, Vec::from_iter((want.label_count() > 0).then_some(want)));
            }
            let pieces = fit_to_length(row.clone(), limit, Truncation::Split).unwrap().pieces;
            assert_eq!(Vec::from_iter(pieces.iter().flat_map(labels_of)), labels_of(&row));
            assert!(pieces.iter().all(|piece| piece.tokens.len() <= limit && piece.mask[0] == 0));
        }
    }

    #[test]
    fn a_pair_keeps_the_same_positions_of_both_rows_or_nothing() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut outcomes = Vec::new();
        for _ in 0..3000 {
            let prompt = random.usize(1..6);
            let limit = random.usize(2..10);
            // A token's hundreds are its position.
            let mut row = |_| {
                let length = prompt + random.usize(0..5);
                let tokens = (0..length).map(|at| 100 * at as u32 + u32::from(at >= prompt && random.bool())).collect();
                Row { tokens, mask: (0..length).map(|at| u8::from(at >= prompt)).collect() }
            };
            let rows = Vec::from_iter((0..2).map(&mut row));
            for side in [Truncation::Right, Truncation::Left, Truncation::Drop] {
                let FittedRow { outcome, pieces, .. } = fit_example(rows.clone(), limit, side).unwrap();
                outcomes.push(outcome);
                assert_eq!(pieces.len(), 2 * usize::from(matches!(outcome, RowOutcome::Kept | RowOutcome::Truncated)));
                let [chosen, rejected] = &pieces[..] else { continue };
                let start = chosen.tokens[0] as usize / 100;
                assert!(chosen.tokens != rejected.tokens && (start == 0 || side == Truncation::Left));
                for (piece, row) in pieces.iter().zip(&rows) {
                    assert_eq!(piece.tokens, row.tokens[start..row.tokens.len().min(start + limit)]);
                    assert!(piece.label_count() > 0 && piece.mask[0] == 0);
                }
            }
        }
        use RowOutcome::*;
        assert!([Kept, Truncated, TooLong, LabelsCut, Unlabelled, EqualSides].iter().all(|one| outcomes.contains(one)));
    }

    /// Each label, after the token that predicts it.
    fn labels_of(row: &Row) -> Vec<[u32; 2]> {
        (1..row.tokens.len()).filter(|&at| row.mask[at] == 1).map(|at| [row.tokens[at - 1], row.tokens[at]]).collect()
    }

    #[test]
    fn a_long_row_may_be_dropped_or_refused() {
        let row = Row { tokens: vec![5, 6, 7], mask: vec![0, 1, 1] };
        let dropped = FittedRow { outcome: RowOutcome::TooLong, pieces: Vec::new(), lost_tokens: 3, lost_labels: 2 };
        assert_eq!(fit_to_length(row.clone(), 2, Truncation::Drop), Ok(dropped));
        assert!(fit_to_length(row.clone(), 2, Truncation::Error).unwrap_err().contains("3 tokens"));
        assert_eq!(fit_to_length(row.clone(), 3, Truncation::Error).unwrap().pieces, [row]);
    }
}
