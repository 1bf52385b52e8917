//! The columns beside a row's text that other trainers act on. Each is obeyed, refused or warned of, by its name.

use serde_json::Value;

use super::conversation::Conversation;
use super::fields::{as_flag, as_list, as_object, as_text, is_filled, take_filled, texts_in};
use super::message::{self, MEDIA, Message};
use super::{token_row, tools};
use crate::data::read::Fields;
use crate::data::summary::Diagnostics;

const SYSTEM: [&str; 2] = ["system", "system_prompt"];
const HISTORY: &str = "history";
const TOOLS: &str = "tools";
/// `functions` is OpenAI's older name.
const TOOL_COLUMNS: [&str; 2] = [TOOLS, "functions"];
const TEMPLATE_ARGUMENTS: &str = "chat_template_kwargs";
/// verl keeps this one template argument in a column of its own.
const ENABLE_THINKING: &str = "enable_thinking";
/// These are false in a row whose answer is an example of what not to say, as in data for KTO.
const QUALITY_LABELS: [&str; 2] = ["label", "kto_tag"];
/// Where files keep an answer apart from the conversation that leads to it.
const ANSWERS: [&str; 4] = ["completion", "response", "output", "chosen"];
const REJECTED: [&str; 3] = ["rejected", "rejected_response", "rejected_messages"];

/// The columns that only a chat template can put into a row.
fn chat_columns() -> impl Iterator<Item = &'static str> {
    SYSTEM.into_iter().chain(TOOL_COLUMNS).chain([HISTORY, TEMPLATE_ARGUMENTS, ENABLE_THINKING])
}

pub fn names() -> impl Iterator<Item = &'static str> {
    chat_columns().chain(QUALITY_LABELS).chain(ANSWERS).chain(REJECTED).chain(MEDIA).chain(token_row::columns())
}

fn first_filled(fields: &Fields, names: impl IntoIterator<Item = &'static str>) -> Option<&'static str> {
    names.into_iter().find(|name| fields.get(*name).is_some_and(is_filled))
}

pub fn answer(fields: &Fields) -> Option<&'static str> {
    first_filled(fields, ANSWERS)
}

/// Adds advice to an error, for a column that may have its name by chance and mean something else.
fn suggest_renaming(problem: String) -> String {
    format!("{problem}. If the column means something else, rename it, or set data.prompt and data.response")
}

/// Adds the row's system prompt, history, tools and template arguments to its messages.
pub fn conversation(
    mut messages: Vec<Message>,
    fields: &mut Fields,
    diagnostics: &mut Diagnostics,
) -> Result<Conversation, String> {
    let has_system = messages.first().is_some_and(Message::is_system);
    if let Some(history) = take_filled(fields, HISTORY) {
        let history =
            as_list(history, HISTORY).and_then(|list| message::read_all(list, HISTORY)).map_err(suggest_renaming)?;
        // The history goes after the conversation's system message, unless it has one of its own.
        let start = usize::from(has_system && !history.first().is_some_and(Message::is_system));
        // Some files keep the column beside the whole conversation that was made from it.
        let is_repeated = messages.len() > start + history.len()
            && history.iter().zip(&messages[start..]).all(|(earlier, message)| earlier.body == message.body);
        if !is_repeated {
            messages.splice(start..start, history);
        }
    }
    if let Some(name) = first_filled(fields, SYSTEM) {
        let system = as_text(fields[name].take(), name)?;
        match messages.first().filter(|first| first.is_system()) {
            None => messages.insert(0, Message::text("system", system)),
            Some(own) if own.body["content"] == *system => {}
            Some(_) => diagnostics.warn(format!("`{name}` gives way to the conversation's own system message")),
        }
    }
    let mut arguments = template_arguments(fields)?;
    // As in TRL, tools among the arguments win over the column.
    let tools = match arguments.shift_remove(TOOLS).filter(is_filled) {
        Some(tools) => tools::definitions(tools, TOOLS)?,
        None => match first_filled(fields, TOOL_COLUMNS) {
            Some(name) => tools::definitions(fields[name].take(), name).map_err(suggest_renaming)?,
            None => Vec::new(),
        },
    };
    Ok(Conversation { messages, tools, arguments })
}

fn template_arguments(fields: &mut Fields) -> Result<Fields, String> {
    let mut arguments = match take_filled(fields, TEMPLATE_ARGUMENTS) {
        Some(arguments) => as_object(arguments, TEMPLATE_ARGUMENTS)?,
        None => Fields::new(),
    };
    // A table gives every row the same keys, and fills with null those that a row did not have.
    arguments.retain(|_, value| !value.is_null());
    if let Some(enabled) = take_filled(fields, ENABLE_THINKING) {
        let enabled = as_flag(&enabled).ok_or_else(|| format!("`{ENABLE_THINKING}` must be true or false"))?;
        if arguments.insert(ENABLE_THINKING.into(), enabled.into()).is_some_and(|other| other != enabled) {
            return Err(format!("`{ENABLE_THINKING}` and `{TEMPLATE_ARGUMENTS}` disagree"));
        }
    }
    Ok(arguments)
}

/// Whether the row says that its answer is a bad one.
pub fn is_marked_bad(fields: &Fields, diagnostics: &mut Diagnostics) -> Result<bool, String> {
    let Some(name) = QUALITY_LABELS.into_iter().find(|name| fields.get(*name).and_then(as_flag) == Some(false)) else {
        return Ok(false);
    };
    let label = &fields[name];
    if label.is_number() || label.as_str().is_some_and(|text| text.contains('0')) {
        return Err(format!(
            "`{name}` is 0, which may mark a bad answer or be a class's number. Write false to have such rows \
             dropped, or rename the column to train on them"
        ));
    }
    diagnostics.warn(format!("`{name}` marks the answer as bad, so it is not trained"));
    Ok(true)
}

pub fn warn_of_rejected_answer(fields: &Fields, diagnostics: &mut Diagnostics) {
    if let Some(name) = first_filled(fields, REJECTED) {
        diagnostics.warn(format!("`{name}` is for preference training, and is not used without a [dpo] table"));
    }
}

fn holds_media(value: &Value) -> bool {
    match value {
        // Parquet's pictures arrive as empty objects, since their bytes are not UTF-8 and count as null.
        Value::Object(_) => true,
        Value::Array(items) => items.iter().any(holds_media),
        other => is_filled(other) && as_flag(other) != Some(false),
    }
}

pub fn refuse_media(fields: &Fields) -> Result<(), String> {
    match MEDIA.into_iter().find(|name| fields.get(*name).is_some_and(holds_media)) {
        Some(name) => Err(format!(
            "`{name}` holds pictures, video or sound, and meshtune trains on text alone. To train without them, remove \
             the column, or say what to read with data.messages, data.text, or data.prompt and data.response"
        )),
        None => Ok(()),
    }
}

/// Refuses a system prompt or a history beside a plain `text`, where it would be lost. If the text was made from that
/// column, it contains the column's words, and the row is accepted.
pub fn refuse_context_outside(text: &str, fields: &Fields) -> Result<(), String> {
    let is_outside = |name: &&str| {
        let parts = match fields.get(*name) {
            Some(history) if *name == HISTORY => history_texts(history),
            Some(system) => texts_in(system).into_iter().map(str::to_owned).collect(),
            None => Vec::new(),
        };
        parts.iter().any(|part| !text.contains(part.trim()))
    };
    match SYSTEM.into_iter().chain([HISTORY]).find(is_outside) {
        Some(name) => Err(format!(
            "`{name}` is not part of `text`, and plain text has no place for it. Say what to train with data.text, as \
             in \"{{{{ text }}}}\""
        )),
        None => Ok(()),
    }
}

fn history_texts(history: &Value) -> Vec<String> {
    match as_list(history.clone(), HISTORY).and_then(|list| message::read_all(list, HISTORY)) {
        Ok(messages) => {
            messages.iter().filter_map(|message| message.body["content"].as_str().map(Into::into)).collect()
        }
        Err(_) => texts_in(history).into_iter().map(str::to_owned).collect(),
    }
}

pub fn refuse_chat_columns_when_raw(fields: &Fields) -> Result<(), String> {
    match first_filled(fields, chat_columns()) {
        Some(name) => Err(format!(
            "`{name}` needs a chat template, and data.raw uses none. Unset data.raw, or say what to train with \
             data.prompt and data.response"
        )),
        None => Ok(()),
    }
}

/// Warns of each column that would have had an effect, but is ignored because `setting` decides what is read.
pub fn warn_of_unread(fields: &Fields, is_read: impl Fn(&str) -> bool, setting: &str, diagnostics: &mut Diagnostics) {
    for (name, value) in fields {
        let is_one_of = |known: &str| known.eq_ignore_ascii_case(name.trim());
        let would_matter = (QUALITY_LABELS.into_iter().any(is_one_of) && as_flag(value) == Some(false))
            || (MEDIA.into_iter().any(is_one_of) && holds_media(value))
            || (token_row::label_columns().any(is_one_of) && token_row::is_per_token(value))
            || (chat_columns().chain([token_row::IDS]).any(is_one_of) && is_filled(value));
        if would_matter && !is_read(name) {
            diagnostics.warn(format!("`{name}` is not used, since {setting} says what to read"));
        }
    }
}
