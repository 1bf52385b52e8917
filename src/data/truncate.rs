//! Cuts a row to `data.max_length`.

use super::Row;
use crate::config::Truncation;

/// Whether a row is kept, or else why it is dropped.
#[derive(Debug, PartialEq)]
pub enum RowOutcome {
    Kept(Row),
    Truncated(Row),
    TooLong,
    /// It had labels, but only in the part that was cut.
    LabelsCut,
    Unlabelled,
}

pub fn fit_to_length(mut row: Row, max_length: usize, truncation: Truncation) -> Result<RowOutcome, String> {
    let length = row.tokens.len();
    unlabel_first_token(&mut row);
    if !has_label(&row) {
        return Ok(RowOutcome::Unlabelled);
    }
    if length <= max_length {
        return Ok(RowOutcome::Kept(row));
    }
    let kept = match truncation {
        Truncation::Right => 0..max_length,
        Truncation::Left => length - max_length..length,
        Truncation::Drop => return Ok(RowOutcome::TooLong),
        Truncation::Error => {
            return Err(format!(
                "has {length} tokens, but data.max_length is {max_length} and data.truncation is \"error\""
            ));
        }
    };
    let mut row = Row { tokens: row.tokens[kept.clone()].into(), mask: row.mask[kept].into() };
    unlabel_first_token(&mut row);
    Ok(if has_label(&row) { RowOutcome::Truncated(row) } else { RowOutcome::LabelsCut })
}

/// No token predicts a row's first, so it cannot be a label.
fn unlabel_first_token(row: &mut Row) {
    if let Some(first) = row.mask.first_mut() {
        *first = 0;
    }
}

fn has_label(row: &Row) -> bool {
    row.mask.contains(&1)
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
                match fit_to_length(row.clone(), limit, side).unwrap() {
                    RowOutcome::Kept(kept) | RowOutcome::Truncated(kept) => {
                        assert!(mask.contains(&1));
                        assert_eq!(kept, Row { tokens: row.tokens[window].into(), mask });
                    }
                    _ => assert!(!mask.contains(&1)),
                }
            }
        }
    }

    #[test]
    fn a_long_row_may_be_dropped_or_refused() {
        let row = Row { tokens: vec![5, 6, 7], mask: vec![0, 1, 1] };
        assert_eq!(fit_to_length(row.clone(), 2, Truncation::Drop), Ok(RowOutcome::TooLong));
        assert!(fit_to_length(row.clone(), 2, Truncation::Error).unwrap_err().contains("3 tokens"));
        assert_eq!(fit_to_length(row.clone(), 3, Truncation::Error), Ok(RowOutcome::Kept(row)));
    }
}
