//! Tool definitions and calls in OpenAI's form, `{"type": "function", "function": {...}}`, whichever form a file has.

use serde_json::{Value, json};

use super::fields::{as_object, decode_json, is_filled};
use crate::data::read::Fields;

pub const FUNCTION: &str = "function";
pub const ARGUMENTS: &str = "arguments";

pub fn definitions(tools: Value, name: &str) -> Result<Vec<Value>, String> {
    objects(tools, name)?.into_iter().map(definition).collect()
}

pub fn calls(calls: Value, name: &str) -> Result<Vec<Value>, String> {
    objects(calls, name)?.into_iter().map(call).collect()
}

/// A list of objects or a single one. Either may be JSON text, and so may each item of the list.
fn objects(value: Value, name: &str) -> Result<Vec<Fields>, String> {
    let items = match decode_json(value, name)? {
        Value::Array(items) => items,
        other => vec![other],
    };
    items.into_iter().filter(is_filled).map(|item| as_object(item, name)).collect()
}

fn definition(tool: Fields) -> Result<Value, String> {
    // A tool that is no function stays as it is. A server's own code interpreter, for example, has only a type.
    if !tool.contains_key(FUNCTION) && !tool.contains_key("name") {
        return Ok(tool.into());
    }
    let mut tool = wrapped(tool)?;
    let function = tool[FUNCTION].as_object_mut().expect("a wrapper holds an object");
    // These are Anthropic's name for the parameters, and the Model Context Protocol's.
    rename(function, &["input_schema", "inputSchema"], "parameters");
    if let Some(parameters) = function.get_mut("parameters").filter(|parameters| is_filled(parameters)) {
        *parameters = decode_json(parameters.take(), "parameters")?;
    }
    // Parquet leaves out the keys that are null in a row, and some files leave out the type.
    if !tool.contains_key("type") {
        tool.shift_insert(0, "type".into(), FUNCTION.into());
    }
    Ok(tool.into())
}

/// The arguments stay as the file has them, since some templates take only text.
fn call(mut call: Fields) -> Result<Value, String> {
    let id = if call.contains_key(FUNCTION) { None } else { call.shift_remove("id") };
    let mut call = wrapped(call)?;
    if let Some(id) = id {
        call.insert("id".into(), id);
    }
    let function = call[FUNCTION].as_object_mut().expect("a wrapper holds an object");
    if !function.get("name").is_some_and(Value::is_string) {
        return Err("a tool call has no `name`".into());
    }
    rename(function, &["parameters", "args", "input"], ARGUMENTS);
    let arguments = function.entry(ARGUMENTS).or_insert(Value::Null);
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    }
    Ok(call.into())
}

/// Puts a bare function into OpenAI's wrapper. One that has a wrapper keeps it.
fn wrapped(mut item: Fields) -> Result<Fields, String> {
    if let Some(function) = item.get_mut(FUNCTION) {
        *function = as_object(function.take(), FUNCTION)?.into();
        return Ok(item);
    }
    item.shift_remove("type");
    Ok(Fields::from_iter([("type".into(), FUNCTION.into()), (FUNCTION.into(), item.into())]))
}

fn rename(object: &mut Fields, spellings: &[&str], usual: &str) {
    if object.get(usual).is_none_or(Value::is_null)
        && let Some(value) = spellings.iter().find_map(|spelling| object.shift_remove(*spelling))
    {
        object.insert(usual.into(), value);
    }
}
