//! Python's two ways to fill a pattern: `pattern % values` and `pattern.format(values)`.

use minijinja::formatting::{self, FormatStyle};
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value, filters};

use super::{budget, pairs, size, text};

/// `pattern % arguments`. minijinja checks the widths against the fuel.
pub fn percent(state: &mut State, pattern: &Value, arguments: Vec<Value>) -> Result<Value, Error> {
    let pattern_text = text::of(pattern);
    // A field that is named may be written any number of times.
    let named_fields = pattern_text.matches("%(").count();
    let mut printable = Vec::new();
    for argument in &arguments {
        budget::check_size(size::of(state, argument)?.bytes.saturating_mul(named_fields))?;
        let argument = if named_fields > 0 && argument.kind() == ValueKind::Map {
            with_fields_as_text(state, argument, |name| pattern_text.contains(&format!("%({name})")))?
        } else {
            as_text(state, argument)?
        };
        printable.push(ValueOrKwargs::from(argument));
    }
    filters::format(state, pattern, Rest(printable))
}

/// `pattern.format(arguments)`.
pub fn braces(state: &State, pattern: &str, arguments: &[Value]) -> Result<String, Error> {
    let mut largest = 0;
    for argument in arguments {
        largest = largest.max(size::of(state, argument)?.bytes);
    }
    // minijinja does not look at how much the widths and the repeated fields would write.
    let mut bytes = 0usize;
    let mut names = Vec::new();
    let without_literals = pattern.replace("{{", "");
    for field in without_literals.split('{').skip(1) {
        let field = field.split_once('}').map_or(field, |(inside, _)| inside);
        let (name, style) = field.split_once(':').unwrap_or((field, ""));
        let widths =
            style.split(|character: char| !character.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        bytes = widths.fold(bytes.saturating_add(largest), usize::saturating_add);
        names.push(name);
    }
    budget::check_size(bytes)?;

    // An argument that the pattern only reaches into, as in "{0[name]}", must stay what it is.
    let unnamed = names.iter().filter(|name| name.is_empty()).count();
    let mut printable = Vec::new();
    for (index, argument) in arguments.iter().enumerate() {
        printable.push(if argument.is_kwargs() {
            with_fields_as_text(state, argument, |name| names.contains(&name))?
        } else if index < unnamed || names.contains(&index.to_string().as_str()) {
            as_text(state, argument)?
        } else {
            argument.clone()
        });
    }
    formatting::format(FormatStyle::StrFormat, pattern, &printable)
}

/// minijinja formats numbers as Python does, but not lists and dicts.
fn as_text(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_number() || value.kind() == ValueKind::Bool { Ok(value.clone()) } else { text::string(state, value) }
}

/// The fields of a dict, or of keyword arguments, with those that the pattern prints converted by [`as_text`].
fn with_fields_as_text(state: &State, fields: &Value, is_printed: impl Fn(&str) -> bool) -> Result<Value, Error> {
    let mut printable = Vec::new();
    for (name, value) in pairs(fields) {
        let name = name.to_string();
        let value = if is_printed(&name) { as_text(state, &value)? } else { value };
        printable.push((name, value));
    }
    Ok(Kwargs::from_iter(printable).into())
}
