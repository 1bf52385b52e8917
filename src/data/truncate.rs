//! Cuts a row to `data.max_length`.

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
}

#[derive(Debug, PartialEq)]
pub struct FittedRow {
    pub outcome: RowOutcome,
    /// The rows to train on: none, one, or under "split" several. Each has a label.
    pub pieces: Vec<Row>,
    /// What the limit on the length has cost.
    pub lost_tokens: usize,
    pub lost_labels: usize,
}

pub fn fit_to_length(mut row: Row, max_length: usize, truncation: Truncation) -> Result<FittedRow, String> {
    let length = row.tokens.len();
    let lossless = |outcome, pieces| Ok(FittedRow { outcome, pieces, lost_tokens: 0, lost_labels: 0 });
    unlabel_first_token(&mut row);
    if row.label_count() == 0 {
        return lossless(RowOutcome::Unlabelled, Vec::new());
    }
    if length <= max_length {
        return lossless(RowOutcome::Kept, vec![row]);
    }
    let piece_at = |start: usize| {
        let kept = start..length.min(start + max_length);
        let mut piece = Row { tokens: row.tokens[kept.clone()].into(), mask: row.mask[kept].into() };
        unlabel_first_token(&mut piece);
        (piece.label_count() > 0).then_some(piece)
    };
    let kept = match truncation {
        Truncation::Right => piece_at(0),
        Truncation::Left => piece_at(length - max_length),
        Truncation::Drop => None,
        Truncation::Split => {
            // A piece starts with the last token of the one before, which predicts its first label.
            let starts = (0..length - 1).step_by(max_length - 1);
            return lossless(RowOutcome::Split, starts.filter_map(piece_at).collect());
        }
        Truncation::Error => {
            return Err(format!(
                "has {length} tokens, but data.max_length is {max_length} and data.truncation is \"error\""
            ));
        }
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
