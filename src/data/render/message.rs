//! One message with a `role` and a `content`, whichever form the file had.

use serde_json::{Value, json};

use super::fields::{as_flag, as_text, decode_json, fold_case, has_content, is_filled};
use super::roles::{self, ASSISTANT};
use super::tools;
use crate::data::read::Fields;

/// Finding the labels renders each prefix of a conversation, so the work grows with the square of its length.
pub const MAX_MESSAGES: usize = 2000;
pub const REASONING: &str = "reasoning_content";
const THINKING: &str = "thinking";
/// The keys under which a file may have a turn's reasoning.
const REASONING_KEYS: [&str; 3] = [REASONING, THINKING, "reasoning"];
/// OLMo's templates take a turn's calls as text from `function_calls`, and Cohere's its reasoning from `tool_plan`.
pub const TEMPLATE_SPECIFIC_KEYS: [&str; 2] = ["function_calls", "tool_plan"];
pub const CALLS: &str = "tool_calls";
/// Each is 0 or false on a turn that is only context. The names are OpenAI's, Axolotl's, ms-swift's, verl's and
/// LLaMA-Factory's.
const TRAINED_MARKS: [&str; 7] = ["weight", "train", "training", "loss", "loss_scale", "loss_mask", "loss_weight"];
/// torchtune's mark, which is true on a turn that is only context.
const MASKED: &str = "masked";
/// Axolotl's marks for ranges of characters within a turn.
const RANGE_MARKS: [&str; 4] =
    ["train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail"];
const OTHER_KEYS: [&str; 6] = ["role", "content", "from", "value", CALLS, "function_call"];

#[derive(Clone)]
pub struct Message {
    /// An object with a `role`. Its `content` is text, except in a tool's result. Only a turn of calls may have none.
    pub body: Value,
    /// Whether the message is only context: the model sees it, but is not trained to write it.
    pub is_context: bool,
}

impl Message {
    pub fn text(role: &str, content: impl Into<String>) -> Self {
        Self { body: json!({"role": role, "content": content.into()}), is_context: false }
    }

    pub fn role(&self) -> &str {
        self.body["role"].as_str().unwrap_or_default()
    }

    pub fn is_system(&self) -> bool {
        roles::SYSTEM_NAMES.contains(&self.role())
    }

    pub fn is_assistant(&self) -> bool {
        self.role() == ASSISTANT
    }

    pub fn is_result(&self) -> bool {
        roles::TOOL_NAMES.contains(&self.role())
    }

    pub fn calls(&self) -> &[Value] {
        self.body[CALLS].as_array().map_or(&[], Vec::as_slice)
    }

    /// Whether it has any text, apart from its calls.
    pub fn has_content(&self) -> bool {
        ["content", REASONING].into_iter().chain(TEMPLATE_SPECIFIC_KEYS).any(|key| has_content(&self.body[key]))
    }
}

/// The messages of a list. `name` is the field that holds it.
pub fn read_all(items: Vec<Value>, name: &str) -> Result<Vec<Message>, String> {
    if items.len() > MAX_MESSAGES {
        return Err(too_many(items.len()));
    }
    let mut messages = Vec::with_capacity(items.len());
    for (number, item) in (1..).zip(items) {
        append(item, &mut messages).map_err(|problem| format!("`{name}`, message {number}: {problem}"))?;
    }
    Ok(messages)
}

pub fn too_many(count: usize) -> String {
    format!("has {count} messages, and the limit is {MAX_MESSAGES}")
}

/// Whether a value that was decoded from text is a message, and not other data that has a key named `role`.
pub fn is_message(value: &Value) -> bool {
    let Some(fields) = value.as_object() else { return false };
    let field = |key: &str| fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value);
    let role = ["role", "from"].into_iter().find_map(|key| field(key)?.as_str());
    role.is_some_and(roles::is_usual)
        && ["content", "value", CALLS, "function_call"].into_iter().any(|key| field(key).is_some())
}

/// Reads one item of a list of messages. It may add two messages, or extend the last one.
fn append(item: Value, messages: &mut Vec<Message>) -> Result<(), String> {
    let mut push_pair = |prompt, response| {
        messages.push(Message::text("user", as_text(prompt, "the prompt")?));
        messages.push(Message::text(ASSISTANT, as_text(response, "the response")?));
        Ok(())
    };
    let item = if item.as_str().is_some_and(|text| text.starts_with('{')) { decode_json(item, "it")? } else { item };
    let mut fields = match item {
        // LLaMA-Factory's history and ms-swift's conversations hold a prompt and its response in one item.
        Value::Array(mut items) if items.len() == 2 => return push_pair(items[0].take(), items[1].take()),
        Value::Object(mut items)
            if items.len() == 2 && items.contains_key("human") && items.contains_key(ASSISTANT) =>
        {
            return push_pair(items["human"].take(), items[ASSISTANT].take());
        }
        Value::Object(fields) => fields,
        _ => return Err("must be an object with a `role` and a `content`".into()),
    };
    fields.retain(|_, value| !value.is_null());
    fold_case(&mut fields, || OTHER_KEYS.into_iter().chain(TRAINED_MARKS).chain(RANGE_MARKS).chain(REASONING_KEYS));
    // ms-swift gives each of a turn's calls a message of its own.
    let continues_turn =
        fields.get("role").and_then(Value::as_str).is_some_and(|role| roles::CALL_NAMES.contains(&role));
    let message = read(fields)?;
    match messages.last_mut() {
        Some(last) if continues_turn && last.is_assistant() => {
            if last.is_context != message.is_context {
                return Err("is part of the turn before it, but only one of the two is marked as context".into());
            }
            last.body[CALLS] = [last.calls(), message.calls()].concat().into();
        }
        _ => messages.push(message),
    }
    Ok(())
}

fn read(mut fields: Fields) -> Result<Message, String> {
    if !fields.contains_key("role") && fields.contains_key("from") {
        let speaker = as_text(fields.shift_remove("from").unwrap_or_default(), "from")?;
        fields.insert("role".into(), roles::of_speaker(&speaker)?.into());
        if let Some(value) = fields.shift_remove("value") {
            fields.insert("content".into(), value);
        } else if !fields.contains_key("content") && !fields.contains_key(CALLS) {
            return Err("the field `value` is missing or null".into());
        }
    }
    let role = fields.get("role").filter(|role| has_content(role)).and_then(Value::as_str);
    let role = role.ok_or("the field `role` is missing or null")?.to_owned();
    // A turn under a misspelling of "assistant", or under another name for it, would silently go untrained.
    if roles::meant_by(&role) == Some(ASSISTANT) {
        return Err(format!("the role of the turns to train must be \"assistant\", not {role:?}"));
    }
    let is_answer = role == ASSISTANT || roles::CALL_NAMES.contains(&&*role);
    let is_context = is_context(&fields, is_answer)?;
    read_content(&mut fields, &role, is_answer && !is_context)?;
    read_calls(&mut fields, &role)?;
    if !fields.contains_key("content") && !fields.contains_key(CALLS) {
        return Err("the field `content` is missing or null".into());
    }
    read_reasoning(&mut fields, is_answer && !is_context)?;
    Ok(Message { body: fields.into(), is_context })
}

/// Gives the reasoning, as text, to both of the keys that templates look for it under.
fn read_reasoning(fields: &mut Fields, is_trained: bool) -> Result<(), String> {
    for key in REASONING_KEYS {
        if let Some(Value::Array(parts)) = fields.get(key) {
            let Parts { text, reasoning } = join_parts(parts, key, is_trained)?;
            fields.insert(key.into(), (reasoning + &text).into());
        }
    }
    let given = || REASONING_KEYS.iter().filter_map(|key| fields.get(*key));
    if let Some(reasoning) = given().find(|text| has_content(text)).or(given().next()).cloned() {
        for key in [REASONING, THINKING] {
            if !fields.get(key).is_some_and(has_content) {
                fields.insert(key.into(), reasoning.clone());
            }
        }
    }
    Ok(())
}

/// A field that says whether a message, or a part of one, is to be trained.
struct Mark {
    name: &'static str,
    is_trained: bool,
}

fn marks(fields: &Fields) -> Result<Vec<Mark>, String> {
    if let Some(name) = RANGE_MARKS.into_iter().find(|name| fields.get(*name).is_some_and(is_filled)) {
        return Err(format!(
            "`{name}` trains part of a turn, and meshtune trains whole turns. Give the row as `input_ids` and `labels`"
        ));
    }
    let mut marks = Vec::new();
    for name in TRAINED_MARKS.into_iter().chain([MASKED]) {
        let Some(value) = fields.get(name).filter(|value| is_filled(value)) else { continue };
        let flag = as_flag(value).ok_or_else(|| {
            format!(
                "`{name}` is {:.40}, but a turn is trained or not: it must be 0, 1, true or false",
                value.to_string()
            )
        })?;
        let is_trained = if name == MASKED { !flag } else { flag };
        marks.push(Mark { name, is_trained });
    }
    Ok(marks)
}

fn is_context(fields: &Fields, is_answer: bool) -> Result<bool, String> {
    let marks = marks(fields)?;
    let first = |is_trained| marks.iter().find(|mark| mark.is_trained == is_trained).map(|mark| mark.name);
    match (first(true), first(false)) {
        (Some(trains), Some(skips)) => Err(format!("`{trains}` and `{skips}` disagree on whether it is trained")),
        (Some(trains), None) if !is_answer => Err(format!(
            "`{trains}` asks to train a turn that is not the assistant's. Remove the mark, or give the row as \
             `input_ids` and `labels`"
        )),
        (_, skips) => Ok(skips.is_some()),
    }
}

/// The names of images, audio and video, as a row's columns, a message's keys, or a part's keys or type.
pub const MEDIA: [&str; 7] = ["image", "images", "video", "videos", "audio", "audios", "pixel_values"];
/// Further such names. As a column, one of these only says where a row's text came from.
const MEDIA_IN_MESSAGES: [&str; 6] =
    ["image_url", "audio_url", "video_url", "input_image", "input_audio", "input_video"];

fn refuse_media(fields: &Fields) -> Result<(), String> {
    match MEDIA.into_iter().chain(MEDIA_IN_MESSAGES).find(|name| fields.get(*name).is_some_and(is_filled)) {
        Some(name) => Err(format!("`{name}` is not text, and meshtune trains on text alone")),
        None => Ok(()),
    }
}

/// Makes `content` a string, since text models' templates take only that, and some render anything else as nothing.
fn read_content(fields: &mut Fields, role: &str, is_trained: bool) -> Result<(), String> {
    refuse_media(fields)?;
    if !fields.get("content").is_some_and(has_content)
        && let Some(refusal) = fields.get("refusal").filter(|refusal| refusal.is_string()).cloned()
    {
        fields.insert("content".into(), refusal);
    }
    let Some(content) = fields.get_mut("content") else { return Ok(()) };
    // A result or a call may be any data, so its list counts as content parts only if every item looks like one.
    let is_data = roles::TOOL_NAMES.contains(&role) || roles::CALL_NAMES.contains(&role);
    let is_typed_part = |part: &Value| {
        let is_media = |kind: &str| MEDIA.contains(&kind) || MEDIA_IN_MESSAGES.contains(&kind);
        match part["type"].as_str() {
            Some(kind) => is_media(kind) || (kind.ends_with("text") && part["text"].is_string()),
            None => part["text"].is_string() && part.as_object().is_some_and(|keys| keys.len() == 1),
        }
    };
    match content.take() {
        Value::Array(parts) if !is_data || (!parts.is_empty() && parts.iter().all(is_typed_part)) => {
            let Parts { text, reasoning } = join_parts(&parts, "content", is_trained)?;
            *content = text.into();
            if !reasoning.is_empty() {
                fields.insert(REASONING.into(), reasoning.into());
            }
        }
        data if is_data => *content = data,
        Value::Object(_) => {
            let problem = "`content` must be text, and is an object. `datasets` stores a text that is valid JSON as \
                           that JSON where a column mixes types: save such data as JSON Lines";
            return Err(problem.into());
        }
        other => *content = as_text(other, "content")?.into(),
    }
    Ok(())
}

#[derive(Default)]
struct Parts {
    text: String,
    reasoning: String,
}

fn join_parts(parts: &[Value], key: &str, is_trained: bool) -> Result<Parts, String> {
    let mut joined = Parts::default();
    for part in parts {
        if let Some(fields) = part.as_object()
            && let Some(Mark { name, .. }) = marks(fields)?.into_iter().find(|mark| mark.is_trained != is_trained)
        {
            return Err(format!(
                "a part of `{key}` has its own `{name}`, and meshtune trains whole turns. Mark the message, or give \
                 the row as `input_ids` and `labels`"
            ));
        }
        let kind = part["type"].as_str().unwrap_or("text");
        if let Some(fields) = part.as_object().filter(|_| kind.ends_with("text")) {
            refuse_media(fields)?;
        }
        let text =
            part.as_str().or_else(|| ["text", kind, "content", "value"].iter().find_map(|name| part[*name].as_str()));
        match (kind, text) {
            ("text" | "input_text" | "output_text" | "refusal", Some(text)) => joined.text += text,
            ("thinking" | "reasoning", Some(text)) => joined.reasoning += text,
            _ => return Err(format!("`{key}` has a part that is not text, of type {kind:?}")),
        }
    }
    Ok(joined)
}

/// Leaves `tool_calls` only where there is a call, since some templates ask only whether the key is there.
fn read_calls(fields: &mut Fields, role: &str) -> Result<(), String> {
    let mut calls = Vec::new();
    if roles::CALL_NAMES.contains(&role) {
        let content = fields.insert("content".into(), "".into()).ok_or("the field `content` is missing or null")?;
        calls = tools::calls(content, role)?;
        fields.insert("role".into(), ASSISTANT.into());
    }
    // `function_call` is OpenAI's older key, which some files repeat beside the newer one.
    for key in [CALLS, "function_call"] {
        if let Some(found) = fields.shift_remove(key)
            && calls.is_empty()
            && is_filled(&found)
        {
            calls = tools::calls(found, key)?;
        }
    }
    if !calls.is_empty() {
        fields.insert(CALLS.into(), calls.into());
    }
    Ok(())
}
