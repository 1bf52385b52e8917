//! Jinja as Python runs it, with the additions that transformers makes, and with bounds on what a template may do.

mod budget;
mod filters;
mod format;
mod guards;
mod json;
mod methods;
mod program;
mod size;
#[cfg(test)]
mod tests;
mod text;

use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub use json::json_text;
pub use program::Program;
pub use text::{print, python_number, refuse_repr};

/// The filters, tests and methods of Python's Jinja. [`Program`] runs a template with them.
pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    // This makes an error name the variable that is undefined.
    environment.set_debug(true);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_formatter(print);
    environment.set_unknown_method_callback(methods::call);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_filter("tojson", json::to_json);
    filters::add_to(&mut environment);
    guards::add_to(&mut environment);
    // minijinja's versions of these two tests give other answers than Python's.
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

/// A dict's keys and values. Any other value has none.
fn pairs(dict: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let pairs = dict.as_object().and_then(|object| object.try_iter_pairs());
    pairs.unwrap_or_else(|| Box::new(std::iter::empty()))
}

/// Converts data to a value that a template can use.
pub fn value(data: impl serde::Serialize) -> Value {
    size::input(Serde(data).into())
}

/// The error's cause, without the internal name of the template that minijinja's own message has.
pub fn cause(error: &Error) -> String {
    match error.detail() {
        _ if error.kind() == ErrorKind::OutOfFuel => "the template does more work than the limit allows".into(),
        Some(detail) if detail.contains("recursion limit") => "the template nests or recurses too deeply".into(),
        Some(detail) if detail.starts_with("repeated ") && detail.ends_with(" is too large") => {
            format!("the template's {detail}")
        }
        Some(detail) => detail.into(),
        None => error.kind().to_string(),
    }
}
