//! The filters and operators that minijinja lacks, or that treat text differently from Python's.

use minijinja::value::{Kwargs, Rest, StringInput, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};

use super::text::{self, string};
use super::{budget, failure, format, methods};

/// The `~` operator.
pub const CONCAT: &str = "_concat";
/// The `%` operator.
pub const MODULO: &str = "_modulo";

type Arguments = Rest<ValueOrKwargs>;

pub fn add_to(environment: &mut Environment) {
    environment.add_filter("string", string);
    environment.add_filter("join", join);
    environment.add_filter("replace", replace);
    environment.add_filter("indent", indent);
    environment.add_filter("format", |state: &mut State, pattern: &Value, arguments: Arguments| {
        format::percent(state, pattern, arguments.into_values())
    });
    for (filter, method) in [("trim", "strip"), ("split", "split"), ("lines", "splitlines")] {
        environment.add_filter(filter, move |state: &mut State, value: &Value, arguments: Arguments| {
            let text = string(state, value)?;
            methods::call(state, &text, method, &arguments.into_values())
        });
    }
    environment.add_filter("center", |state: &mut State, value: &Value, width: Option<i64>| {
        let text = string(state, value)?;
        methods::call(state, &text, "center", &[width.unwrap_or(80).into()])
    });
    // These are correct for a string, but would not convert another value to a string as Python does.
    let built_in = [
        ("upper", Value::from_function(filters::upper)),
        ("lower", Value::from_function(filters::lower)),
        ("title", Value::from_function(filters::title)),
        ("capitalize", Value::from_function(filters::capitalize)),
        ("safe", Value::from_function(filters::safe)),
        ("escape", Value::from_function(filters::escape)),
        ("e", Value::from_function(filters::escape)),
    ];
    for (name, filter) in built_in {
        environment.add_filter(name, move |state: &mut State, value: &Value| {
            let text = string(state, value)?;
            filter.call(state, &[text])
        });
    }
    environment.add_filter(CONCAT, |state: &State, left: &Value, right: &Value| {
        let both = [text::of(&string(state, left)?), text::of(&string(state, right)?)].concat();
        budget::check_size(both.len())?;
        Ok::<_, Error>(both)
    });
    environment.add_filter(MODULO, modulo);
}

fn join(
    state: &State,
    items: &Value,
    separator: Option<&Value>,
    attribute: Option<&Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let separator = separator.or(options.get("d")?).map(|separator| string(state, separator)).transpose()?;
    let attribute = attribute.or(options.get("attribute")?).map(text::of);
    options.assert_all_used()?;
    joined(state, items, separator.as_ref().and_then(Value::as_str).unwrap_or_default(), attribute.as_deref())
}

/// `attribute` is a path into each item, such as "function.name".
pub fn joined(state: &State, items: &Value, separator: &str, attribute: Option<&str>) -> Result<String, Error> {
    let mut joined = String::new();
    for (index, mut item) in filters::list(state, items.clone())?.try_iter()?.enumerate() {
        if let Some(path) = attribute {
            for part in path.split('.') {
                let key = match part.parse::<i64>() {
                    Ok(position) => Value::from(position),
                    Err(_) => Value::from(part),
                };
                item = item.get_item(&key)?;
            }
        }
        if index > 0 {
            joined.push_str(separator);
        }
        joined.push_str(&text::of(&string(state, &item)?));
        budget::check_size(joined.len())?;
    }
    Ok(joined)
}

fn replace(state: &mut State, value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (old, new, count, options): (&Value, &Value, Option<i64>, Kwargs) = from_args(&arguments)?;
    let count = count.or(options.get("count")?);
    options.assert_all_used()?;
    let text = string(state, value)?;
    let arguments = [string(state, old)?, string(state, new)?, count.into()];
    methods::call(state, &text, "replace", &arguments)
}

fn indent(state: &State, value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (width, first, blank, options): (Option<usize>, Option<bool>, Option<bool>, Kwargs) = from_args(&arguments)?;
    let text = string(state, value)?;
    let lines = text::of(&text).split('\n').count();
    budget::check_size(width.or(options.peek("width")?).unwrap_or(0).saturating_mul(lines))?;
    filters::indent(StringInput::new(state, &text)?, width, first, blank, options)
}

fn modulo(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let arguments = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return format::percent(state, left, arguments);
    }
    // The remainder takes the divisor's sign.
    let is_float = |value: &Value| value.is_number() && !value.is_integer();
    let remainder = if is_float(left) || is_float(right) {
        let dividend = f64::try_from(left.clone())?;
        let divisor = f64::try_from(right.clone())?;
        let remainder = dividend % divisor;
        let wraps = remainder != 0.0 && (remainder < 0.0) != (divisor < 0.0);
        (divisor != 0.0).then(|| Value::from(if wraps { remainder + divisor } else { remainder.copysign(divisor) }))
    } else {
        let dividend = i128::try_from(left.clone())?;
        let divisor = i128::try_from(right.clone())?;
        let remainder = dividend.checked_rem_euclid(divisor);
        remainder
            .map(|remainder| Value::from(if divisor < 0 && remainder != 0 { remainder + divisor } else { remainder }))
    };
    remainder.ok_or_else(|| failure("modulo by zero"))
}
