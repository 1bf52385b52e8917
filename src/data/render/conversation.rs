//! A conversation in the form that chat templates expect, whichever form the file had.

use serde_json::{Value, json};

use super::fields::{as_list, as_text};
use crate::data::read::Fields;

/// Finding the labels renders each prefix of a conversation, so the work grows with the square of its length.
const MOST_MESSAGES: usize = 2000;
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub struct Conversation {
    /// Objects with a `role`. A `content` is text.
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
}

pub fn message(role: &str, content: impl Into<Value>) -> Value {
    Value::Object([("role".into(), role.into()), ("content".into(), content.into())].into_iter().collect())
}

impl Conversation {
    pub fn new(messages: Vec<Value>, tools: Option<Value>) -> Result<Self, String> {
        if messages.len() > MOST_MESSAGES {
            return Err(format!("has {} messages, and the limit is {MOST_MESSAGES}", messages.len()));
        }
        let numbered = (1..).zip(messages);
        let messages = numbered
            .map(|(number, message)| normalise(message).map_err(|problem| format!("message {number}: {problem}")));
        let tools = tools.map(|tools| as_list(tools, "tools")).transpose()?;
        let tool = |tool: Value| match tool {
            Value::String(text) => {
                serde_json::from_str(&text).map_err(|error| format!("a tool is not valid JSON: {error}"))
            }
            tool => Ok(tool),
        };
        let tools = tools.map(|tools| tools.into_iter().map(tool).collect()).transpose()?;
        Ok(Self { messages: messages.collect::<Result<_, _>>()?, tools })
    }

    pub fn assistant_turns(&self) -> impl Iterator<Item = usize> {
        self.messages.iter().enumerate().filter(|(_, message)| message["role"] == "assistant").map(|(index, _)| index)
    }

    /// What the conversation has and its rendered `text` lacks, each kind once.
    pub fn left_out_of(&self, text: &str) -> Vec<String> {
        // A template may trim a text, or write it as JSON.
        let lacks = |part: &str| {
            !text.contains(part.trim()) && !text.contains(json!(part.trim()).to_string().trim_matches('"'))
        };
        let lacks_name = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].as_str().is_some_and(lacks);
        let mut kinds = Vec::new();
        for message in &self.messages {
            let content = message["content"].as_str().unwrap_or_default();
            let (thought, said) = content.rsplit_once("</think>").unwrap_or(("", content));
            let thought = thought.rsplit("<think>").next().unwrap_or(thought);
            if lacks(thought) || message[REASONING_KEYS[0]].as_str().is_some_and(lacks) {
                kinds.push("reasoning".into());
            }
            if lacks(said) {
                kinds.push(format!("the text of {} messages", message["role"]));
            }
            if message["tool_calls"].as_array().is_some_and(|calls| calls.iter().any(lacks_name)) {
                kinds.push("tool calls".into());
            }
        }
        if self.tools.iter().flatten().any(lacks_name) {
            kinds.push("tool definitions".into());
        }
        kinds.sort();
        kinds.dedup();
        kinds
    }
}

fn normalise(message: Value) -> Result<Value, String> {
    let Value::Object(mut message) = message else {
        return Err("must be an object with a `role` and a `content`".into());
    };
    message.retain(|_, value| !value.is_null());
    if !message.contains_key("role") && message.contains_key("from") {
        from_sharegpt(&mut message)?;
    }
    match message.get("role").and_then(Value::as_str) {
        None => return Err("the field `role` is missing or null".into()),
        // Such a turn would silently go untrained.
        Some(role)
            if role != "assistant" && ["assistant", "gpt", "model", "bot"].contains(&&*role.trim().to_lowercase()) =>
        {
            return Err(format!("the role of the turns to train must be \"assistant\", not {role:?}"));
        }
        Some(_) => {}
    }
    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|key| message.get(*key)).cloned() {
        message.entry(REASONING_KEYS[1]).or_insert_with(|| reasoning.clone());
        message.insert(REASONING_KEYS[0].into(), reasoning);
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        *calls = as_list(calls.take(), "tool_calls")?.into_iter().map(parse_arguments).collect::<Result<_, _>>()?;
    }
    let makes_calls = message.get("tool_calls").is_some_and(|calls| calls.get(0).is_some());
    match message.get_mut("content") {
        Some(content) => *content = content_text(content.take())?.into(),
        None if makes_calls => {}
        None => return Err("the field `content` is missing or null".into()),
    }
    Ok(message.into())
}

fn from_sharegpt(message: &mut Fields) -> Result<(), String> {
    let speaker = as_text(message.shift_remove("from").unwrap_or_default(), "from")?;
    let mut content = message.shift_remove("value").ok_or("the field `value` is missing or null")?;
    let role = match &*speaker.to_lowercase() {
        "human" | "user" => "user",
        "gpt" | "assistant" | "chatgpt" | "model" | "bot" => "assistant",
        "system" => "system",
        "tool" | "observation" | "function_response" => "tool",
        "function_call" => {
            let text = as_text(std::mem::replace(&mut content, "".into()), "value")?;
            let calls =
                match serde_json::from_str(&text).map_err(|error| format!("the call is not valid JSON: {error}"))? {
                    Value::Array(calls) => calls,
                    call => vec![call],
                };
            message.insert(
                "tool_calls".into(),
                calls.iter().map(|call| json!({"type": "function", "function": call})).collect(),
            );
            "assistant"
        }
        _ => return Err(format!("`from` is {speaker:?}, not human, gpt, system, function_call or observation")),
    };
    message.extend([("role".into(), role.into()), ("content".into(), content)]);
    Ok(())
}

fn parse_arguments(mut call: Value) -> Result<Value, String> {
    let pointer = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    if let Some(arguments) = call.pointer_mut(pointer)
        && let Some(text) = arguments.as_str()
    {
        let text = if text.trim().is_empty() { "{}" } else { text };
        *arguments =
            serde_json::from_str(text).map_err(|error| format!("a call's `arguments` are not valid JSON: {error}"))?;
    }
    Ok(call)
}

/// Text models' templates take only a string, and some render anything else as nothing.
fn content_text(content: Value) -> Result<String, String> {
    let Value::Array(parts) = content else { return as_text(content, "content") };
    let texts = parts.iter().map(|part| part.as_str().or(part["text"].as_str()));
    texts.collect::<Option<_>>().ok_or_else(|| "`content` has a part that is not text".into())
}
