//! Jinja as Python runs it, with the additions that transformers makes.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    // This makes an error name the variable that is undefined.
    environment.set_debug(true);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_filter("tojson", to_json);
    // Python's answers, where minijinja's differ.
    let has_items = |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined)
    };
    environment.add_test("sequence", has_items);
    environment.add_test("iterable", move |value: &Value| has_items(value) || value.kind() == ValueKind::Iterable);
    environment
}

pub fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub fn value(data: impl serde::Serialize) -> Value {
    Serde(data).into()
}

/// The error's cause, without the name that the template has in here.
pub fn cause(error: &Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}

/// Python's `json.dumps`, which by default escapes no HTML and puts a space after each comma and colon.
fn to_json(value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent =
        indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(64))));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(failure("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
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
    JsonStyle { indent, comma, colon }.write(&data, 0, &mut text);
    Ok(if ascii { escape_non_ascii(&text) } else { text })
}

struct JsonStyle {
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonStyle {
    fn write(&self, data: &serde_json::Value, depth: usize, text: &mut String) {
        use serde_json::Value::{Array, Number, Object};
        let (brackets, items): (_, Vec<_>) = match data {
            Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Object(items) if !items.is_empty() => {
                (['{', '}'], items.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            Number(number) => return text.push_str(&python_number(number)),
            _ => return text.push_str(&data.to_string()),
        };
        let new_line =
            |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        text.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            text.extend([if index > 0 { &self.comma } else { "" }, &new_line(depth + 1)]);
            if let Some(key) = key {
                text.extend([&serde_json::json!(key).to_string(), &self.colon].map(String::as_str));
            }
            self.write(item, depth + 1, text);
        }
        text.push_str(&new_line(depth));
        text.push(brackets[1]);
    }
}

/// Both languages switch to an exponent at the same sizes, but Python gives it a sign and two digits.
pub fn python_number(number: &serde_json::Number) -> String {
    let Some(real) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{real:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn escape_non_ascii(text: &str) -> String {
    text.encode_utf16().fold(String::new(), |mut escaped, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => escaped.push(byte.into()),
            _ => write!(escaped, "\\u{unit:04x}").expect("a string takes any text"),
        }
        escaped
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tojson_is_pythons() {
        let data = json!({"z": "é<b>\n😀", "a": [1, 2.0, 1e-5, 1e16, null, true], "e": {}});
        let render =
            |call: &str| environment().render_str(&format!("{{{{ {call} }}}}"), value(json!({"x": data}))).unwrap();
        assert_eq!(render("x | tojson"), r#"{"z": "é<b>\n😀", "a": [1, 2.0, 1e-05, 1e+16, null, true], "e": {}}"#);
        assert_eq!(render("x.z | tojson(ensure_ascii=true)"), r#""\u00e9<b>\n\ud83d\ude00""#);
        assert_eq!(render("{'b': [1], 'a': []} | tojson(indent=1)"), "{\n \"b\": [\n  1\n ],\n \"a\": []\n}");
        assert_eq!(render("{'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':'))"), r#"{"a":2,"b":1}"#);
        assert_eq!(render("[none is iterable, 'a' is sequence, 1 is sequence]"), "[False, True, False]");
    }
}
