//! transformers' `tojson`.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, Value};

use super::{budget, failure, python_number};

/// Python's `json.dumps`, which by default escapes no HTML and puts a space after each comma and colon.
pub fn to_json(value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if !indent.is_none() => Some(match indent.as_usize() {
            Some(width) => " ".repeat(width.min(64)),
            None => indent.to_string(),
        }),
        _ => None,
    };
    let mut style = JsonStyle::new(indent, budget::max_bytes());
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        let [comma, colon] = &separators[..] else { return Err(failure("tojson takes two separators")) };
        style.comma = comma.clone();
        style.colon = colon.clone();
    }
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    if value.is_undefined() {
        return Err(failure("tojson was given an undefined value"));
    }
    let mut data = serde_json::to_value(value).map_err(|error| failure(error.to_string()))?;
    if sorted {
        data.sort_all_objects();
    }
    let mut text = String::new();
    style.write(&data, 0, &mut text)?;
    Ok(if ascii { escape_non_ascii(&text) } else { text })
}

/// What Python's `json.dumps(data, ensure_ascii=False)` gives.
pub fn json_text(data: &serde_json::Value) -> String {
    let style = JsonStyle::new(None, usize::MAX);
    let mut text = String::new();
    style.write(data, 0, &mut text).expect("no text is past that limit");
    text
}

struct JsonStyle {
    indent: Option<String>,
    comma: String,
    colon: String,
    max_bytes: usize,
}

impl JsonStyle {
    /// A style with Python's default separators.
    fn new(indent: Option<String>, max_bytes: usize) -> Self {
        let comma = if indent.is_some() { "," } else { ", " };
        Self { indent, comma: comma.into(), colon: ": ".into(), max_bytes }
    }

    fn write(&self, data: &serde_json::Value, depth: usize, text: &mut String) -> Result<(), Error> {
        use serde_json::Value::{Array, Object};
        let items: Vec<_> = match data {
            Array(items) if !items.is_empty() => items.iter().map(|item| (None, item)).collect(),
            Object(items) if !items.is_empty() => items.iter().map(|(key, item)| (Some(key), item)).collect(),
            _ => {
                text.push_str(&data.as_number().map_or_else(|| data.to_string(), python_number));
                return Ok(());
            }
        };
        let new_line =
            |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        text.push(if data.is_array() { '[' } else { '{' });
        for (index, (key, item)) in items.into_iter().enumerate() {
            // The indent and the separators are the template's, and may be of any length.
            if text.len() + self.indent.as_ref().map_or(0, String::len) * (depth + 1) > self.max_bytes {
                return Err(budget::too_large());
            }
            if index > 0 {
                text.push_str(&self.comma);
            }
            text.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                text.push_str(&serde_json::json!(key).to_string());
                text.push_str(&self.colon);
            }
            self.write(item, depth + 1, text)?;
        }
        text.push_str(&new_line(depth));
        text.push(if data.is_array() { ']' } else { '}' });
        Ok(())
    }
}

fn escape_non_ascii(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => escaped.push(byte.into()),
            _ => write!(escaped, "\\u{unit:04x}").expect("a string takes any text"),
        }
    }
    escaped
}
