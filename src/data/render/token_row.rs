//! A row that holds token ids, and the columns that say which of them to train.

use serde_json::Value;

use super::fields::{as_flag, as_list, is_filled, take};
use crate::data::Row;
use crate::data::read::{Fields, token_id};

pub const IDS: &str = "input_ids";
const LABELS: &str = "labels";
/// transformers' default collator takes this for `labels`.
const LABEL_IDS: &str = "label_ids";
const IGNORE_INDEX: i64 = -100;
/// Each has 1 for a token to train and 0 for another. The names are TRL's, transformers', verl's, ms-swift's and
/// LLaMA-Factory's.
const MASKS: [&str; 8] = [
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "loss_mask",
    "response_mask",
    "loss_scale",
    "loss_weights",
];
const ATTENTION_MASK: &str = "attention_mask";
const POSITIONS: &str = "position_ids";
const PACKED_LENGTHS: &str = "seq_lengths";
const SHIFTED_LABELS: &str = "shift_labels";

pub fn columns() -> impl Iterator<Item = &'static str> {
    label_columns().chain([IDS, ATTENTION_MASK, POSITIONS, PACKED_LENGTHS])
}

pub fn label_columns() -> impl Iterator<Item = &'static str> {
    [LABELS, LABEL_IDS, SHIFTED_LABELS].into_iter().chain(MASKS)
}

/// Whether a column may have a value for each token. A single value is taken for a class label.
pub fn is_per_token(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.first().is_some_and(|first| first.is_number() || first.is_boolean()),
        Value::String(text) => {
            text.starts_with('[') && text[1..].trim_start().starts_with(|c| "-0123456789".contains(c))
        }
        _ => false,
    }
}

/// The first column that says of each token whether it is trained.
pub fn label_column(fields: &Fields) -> Option<&'static str> {
    label_columns().find(|name| fields.get(*name).is_some_and(is_per_token))
}

pub fn has_ids(fields: &Fields) -> bool {
    fields.get(IDS).is_some_and(is_filled)
}

/// A token is trained if no column says otherwise.
pub fn read(mut fields: Fields, ids_name: &str) -> Result<Row, String> {
    let ids = integers(take(&mut fields, ids_name)?, ids_name)?;
    fields.shift_remove(ids_name);
    let mut columns = Columns { fields, ids_name, length: ids.len() };
    columns.refuse_null_labels()?;
    if columns.fields.get(SHIFTED_LABELS).is_some_and(is_filled) {
        return Err(format!("`{SHIFTED_LABELS}` cannot be used; give `{LABELS}`, which are not shifted"));
    }
    let kept = columns.unpadded_positions()?;
    let mut is_trained = vec![true; ids.len()];
    for name in [LABELS, LABEL_IDS] {
        let Some(labels) = columns.take(name)? else { continue };
        let labels = integers(labels.into(), name)?;
        for &index in &kept {
            if labels[index] != ids[index] && labels[index] != IGNORE_INDEX {
                return Err(format!(
                    "`{name}` has {} where `{ids_name}` has {}; a label is its own token or -100, and is not shifted",
                    labels[index], ids[index]
                ));
            }
            is_trained[index] &= labels[index] == ids[index];
        }
    }
    for name in MASKS {
        let Some(mask) = columns.take(name)? else { continue };
        for (is_trained, value) in is_trained.iter_mut().zip(mask) {
            *is_trained &= as_flag(&value)
                .ok_or_else(|| format!("`{name}` must hold only 0 and 1, not {:.40}", value.to_string()))?;
        }
    }
    Ok(Row {
        tokens: kept.iter().map(|&index| token_id(ids[index])).collect::<Result<_, _>>()?,
        mask: kept.iter().map(|&index| u8::from(is_trained[index])).collect(),
    })
}

/// The columns beside the ids.
struct Columns<'a> {
    fields: Fields,
    ids_name: &'a str,
    length: usize,
}

impl Columns<'_> {
    /// Removes a column, and checks that it has one value for each token.
    fn take(&mut self, name: &str) -> Result<Option<Vec<Value>>, String> {
        let Some(column) = self.fields.get_mut(name).map(Value::take).filter(|value| !is_blank(value)) else {
            return Ok(None);
        };
        let values = as_list(column, name)?;
        if values.len() != self.length {
            return Err(format!("`{name}` has {} values, but `{}` has {}", values.len(), self.ids_name, self.length));
        }
        Ok(Some(values))
    }

    /// Refuses a row whose label columns are all null. It has lost its labels, and would otherwise train every token.
    fn refuse_null_labels(&self) -> Result<(), String> {
        let present: Vec<_> = label_columns().filter(|name| self.fields.contains_key(*name)).collect();
        match present.first() {
            Some(name) if present.iter().all(|name| is_blank(&self.fields[*name])) => {
                Err(format!("the field `{name}` is missing or null"))
            }
            _ => Ok(()),
        }
    }

    /// The indices of the tokens that are not padding. They must be one example, since each attends to all before it.
    fn unpadded_positions(&mut self) -> Result<Vec<usize>, String> {
        let packed = |name: &str| {
            format!(
                "`{name}` says that the row is several examples packed together, or starts past position 0. meshtune \
                 packs rows itself, so give each example a row of its own"
            )
        };
        let mut kept: Vec<_> = (0..self.length).collect();
        if let Some(attended) = self.take(ATTENTION_MASK)? {
            // Axolotl and LLaMA-Factory number the examples of a packed row in this mask.
            let attended: Option<Vec<_>> = attended.iter().map(as_flag).collect();
            let attended = attended.ok_or_else(|| packed(ATTENTION_MASK))?;
            kept.retain(|&index| attended[index]);
        }
        if let Some(positions) = self.take(POSITIONS)?
            && kept.iter().enumerate().any(|(position, &index)| positions[index] != position)
        {
            return Err(packed(POSITIONS));
        }
        if let Some(lengths) = self.fields.get_mut(PACKED_LENGTHS).map(Value::take)
            && as_list(lengths, PACKED_LENGTHS).is_ok_and(|lengths| lengths.len() > 1)
        {
            return Err(packed(PACKED_LENGTHS));
        }
        Ok(kept)
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value == ""
}

fn integers(list: Value, name: &str) -> Result<Vec<i64>, String> {
    let integer = |item: &Value| {
        item.as_i64().ok_or_else(|| format!("`{name}` must hold integers, not {:.40}", item.to_string()))
    };
    as_list(list, name)?.iter().map(integer).collect()
}
