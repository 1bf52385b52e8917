//! Values as text, the way Python's `str` and `repr` write them.

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Output, State, Value};
use regex::{Captures, Regex};

use super::{budget, failure, pairs, size};

/// The characters for which Python's `str.isprintable` is false.
const UNPRINTABLE: &str = r"[\p{C}\p{Z}&&[^ ]]";
/// The global that [`refuse_repr`] sets. A template cannot write this name.
const REFUSES_REPR: &str = "refuses repr";

/// Makes a template fail where it would turn a list or an object into text without saying how.
pub fn refuse_repr(environment: &mut Environment) {
    environment.add_global(REFUSES_REPR, true);
}

/// The formatter: writes what `{{ value }}` gives, and counts it against the budget.
pub fn print(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    let text = if value.kind() == ValueKind::String { value } else { &string(state, value)? };
    budget::count_output(text.as_str().map_or(0, str::len))?;
    minijinja::escape_formatter(output, state, text)
}

/// The `string` filter. Whatever turns a template's value into text goes through here.
pub fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        // minijinja's filter knows whether an undefined value is an error here, and can name it.
        ValueKind::String | ValueKind::Undefined => minijinja::filters::string(state, value),
        _ => {
            check_printable(state, value)?;
            Ok(of(value).into())
        }
    }
}

fn check_printable(state: &State, value: &Value) -> Result<(), Error> {
    // A namespace may have grown past the limit since it was built.
    size::of(state, value)?;
    if value.as_object().is_none() || state.lookup(REFUSES_REPR).is_none() {
        return Ok(());
    }
    let is_map = value.kind() == ValueKind::Map;
    let what = if is_map { "an object" } else { "a list" };
    let advice = if is_map { "Print its fields, or write `| tojson`" } else { "Write `| join(\", \")` or `| tojson`" };
    Err(failure(format!("{what} would be printed in Python's notation, as {:.60}. {advice}", repr(value))))
}

/// Python's `str`.
pub fn of(value: &Value) -> Cow<'_, str> {
    match value.kind() {
        ValueKind::Undefined => "".into(),
        _ => value.as_str().map_or_else(|| repr(value).into(), Cow::from),
    }
}

fn repr(value: &Value) -> String {
    let items = || match value.try_iter() {
        Ok(items) => items.map(|item| repr(&item)).collect::<Vec<_>>().join(", "),
        Err(_) => String::new(),
    };
    match value.kind() {
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).map(float).unwrap_or_default(),
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => format!("({},)", items()),
        ValueKind::Seq if value.is_tuple() => format!("({})", items()),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", items()),
        ValueKind::Map => {
            let entries: Vec<_> = pairs(value).map(|(key, item)| format!("{}: {}", repr(&key), repr(&item))).collect();
            format!("{{{}}}", entries.join(", "))
        }
        _ => value.to_string(),
    }
}

fn quoted(text: &str) -> String {
    static SPECIAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!(r"['\\]|{UNPRINTABLE}")).expect("a valid pattern"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = SPECIAL.replace_all(text, |found: &Captures| match found[0].chars().next().unwrap_or_default() {
        '\'' if quote == '"' => "'".into(),
        character @ ('\'' | '\\' | '\n' | '\r' | '\t') => character.escape_default().to_string(),
        character @ ..='\u{ff}' => format!("\\x{:02x}", u32::from(character)),
        character @ ..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
        character => format!("\\U{:08x}", u32::from(character)),
    });
    format!("{quote}{escaped}{quote}")
}

pub fn python_number(number: &serde_json::Number) -> String {
    match number.as_f64() {
        Some(value) if number.is_f64() => float(value),
        _ => number.to_string(),
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}
