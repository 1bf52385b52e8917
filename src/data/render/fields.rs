//! Gets values out of a row's fields, in the forms that files hold them in.

use serde_json::Value;

use super::jinja;
use crate::data::read::Fields;

/// A sentence for error messages that lists the row's fields.
pub fn field_list(fields: &Fields) -> String {
    let names: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name).take(20).collect();
    format!("The row has {names:?}")
}

/// Renames each field whose name differs from a known one only by letter case or surrounding spaces, unless the known
/// name already has a value.
pub fn fold_case<Names: Iterator<Item = &'static str>>(fields: &mut Fields, known: impl Fn() -> Names) {
    let may_need_folding = |name: &&String| name.bytes().any(|byte| byte.is_ascii_uppercase() || byte == b' ');
    let usual_name = |name: &String| known().find(|known| known.eq_ignore_ascii_case(name.trim()));
    let renames: Vec<_> =
        fields.keys().filter(may_need_folding).filter_map(|name| Some((name.clone(), usual_name(name)?))).collect();
    for (name, usual) in renames {
        if !fields.get(usual).is_some_and(is_filled) {
            let value = fields.shift_remove(&name).unwrap_or_default();
            fields.insert(usual.into(), value);
        }
    }
}

/// Removes the field `name`, which may be a path such as "info.dialog".
pub fn take(fields: &mut Fields, name: &str) -> Result<Value, String> {
    let found = match name.split_once('.') {
        Some((first, rest)) if !fields.contains_key(name) => {
            fields.get_mut(first).and_then(|outer| rest.split('.').try_fold(outer, |outer, part| outer.get_mut(part)))
        }
        _ => fields.get_mut(name),
    };
    let value = found.map(Value::take).filter(|value| !value.is_null());
    value.ok_or_else(|| format!("the field `{name}` is missing or null. {}", field_list(fields)))
}

/// Removes a field, and returns it unless it is null or the empty string.
pub fn take_optional(fields: &mut Fields, name: &str) -> Option<Value> {
    fields.get_mut(name).map(Value::take).filter(|value| !value.is_null() && value != "")
}

/// Removes a field, and returns it if it holds something.
pub fn take_filled(fields: &mut Fields, name: &str) -> Option<Value> {
    fields.get_mut(name).map(Value::take).filter(is_filled)
}

/// False for null, blank text, an empty list and an empty object, and for the texts "null", "[]" and "{}".
pub fn is_filled(value: &Value) -> bool {
    match value {
        Value::String(text) => !["", "[]", "{}", "null"].contains(&text.trim()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => !other.is_null(),
    }
}

/// Whether a value is anything but null or blank text.
pub fn has_content(value: &Value) -> bool {
    value.as_str().map_or(!value.is_null(), |text| !text.trim().is_empty())
}

/// Numbers and booleans are written as Python writes them.
pub fn as_text(value: Value, name: &str) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(jinja::python_number(&number)),
        Value::Bool(truth) => Ok(if truth { "True" } else { "False" }.into()),
        _ => Err(format!("`{name}` must be text, not a list or an object")),
    }
}

/// Reads true or false, or 1 or 0, given as a value or as the text of a CSV cell.
pub fn as_flag(value: &Value) -> Option<bool> {
    let of_number = |number: f64| (number == 0.0 || number == 1.0).then_some(number == 1.0);
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::Number(number) => of_number(number.as_f64()?),
        Value::String(text) => {
            let text = text.trim().to_lowercase();
            text.parse().ok().or_else(|| of_number(text.parse().ok()?))
        }
        _ => None,
    }
}

/// Decodes JSON text, which is how CSV and some Parquet files hold a list or an object. Other values pass through.
pub fn decode_json(mut value: Value, name: &str) -> Result<Value, String> {
    // Text that was encoded twice is decoded twice.
    while let Value::String(text) = &value {
        value = serde_json::from_str(text).map_err(|error| not_json(text, name, &error))?;
    }
    Ok(value)
}

pub fn not_json(text: &str, name: &str, error: &serde_json::Error) -> String {
    if text.trim_start_matches(['[', '(', '{', ' ']).starts_with('\'') {
        format!(
            "`{name}` is Python's repr, and not JSON; write it with json.dumps, or save the data as JSON or Parquet"
        )
    } else {
        format!("`{name}` is text, and not valid JSON: {error}")
    }
}

pub fn as_list(value: Value, name: &str) -> Result<Vec<Value>, String> {
    match decode_json(value, name)? {
        Value::Array(items) => Ok(items),
        _ => Err(format!("`{name}` must be a list")),
    }
}

pub fn as_object(value: Value, name: &str) -> Result<Fields, String> {
    match decode_json(value, name)? {
        Value::Object(fields) => Ok(fields),
        other => Err(format!("`{name}` has {:.40} where an object should be", other.to_string())),
    }
}

/// The strings within a value, at any depth.
pub fn texts_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts_in).collect(),
        Value::Object(fields) => fields.values().flat_map(texts_in).collect(),
        _ => Vec::new(),
    }
}
