//! The ways in which a row's fields can hold an example.

use serde_json::Value;

use super::conversation::{Conversation, message};
use super::fields::{self, FieldTemplates, PROMPT, RESPONSE, SYSTEM, TEXT, as_list, as_text, take, take_optional};
use crate::config;
use crate::data::Row;
use crate::data::read::{Fields, Format, Source, token_id};
use crate::error::{Error, Result};

const NOT_TRAINED: i64 = -100;

#[derive(Debug)]
pub enum Shape {
    Messages(String),
    /// `prompt`, and the field that answers it.
    Answered(&'static str),
    Alpaca,
    Text,
    Tokens(String),
    /// By `data.prompt` and `data.response`.
    TemplatedExchange,
    /// By `data.text`.
    TemplatedText,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Conversation,
    Text,
    Tokens,
}

pub enum Example {
    Conversation(Conversation),
    Text(String),
    Tokens(Row),
}

impl Shape {
    /// The first row decides for its whole file, so that a later row that lacks a field is an error, not another shape.
    /// None for a file that holds only token ids.
    pub fn of(source: &Source, settings: &config::Data) -> Result<Option<Self>> {
        if matches!(source.format, Format::Hdf5 | Format::Pickle) {
            return Ok(None);
        }
        let Some(record) = source.first_record()? else { return Ok(Self::chosen(settings)) };
        let first = record.content.into_fields().map_err(|problem| source.error(record.place, problem))?;
        if let Some((key, name)) =
            fields::template_settings(settings).find(|(_, text)| first.contains_key(*text) && !text.is_empty())
        {
            let problem = format!(
                "is Jinja, so every row would get the word {name:?}; for that field write \"{{{{ {name} }}}}\""
            );
            return Err(Error::config(key, problem));
        }
        let unknown = || {
            let advice = "Set data.prompt and data.response, data.messages, data.text or data.tokens";
            source
                .error(record.place, format!("no usual set of fields is here. {}. {advice}", fields::inventory(&first)))
        };
        Self::chosen(settings).or_else(|| Self::recognised(&first)).map(Some).ok_or_else(unknown)
    }

    fn chosen(settings: &config::Data) -> Option<Self> {
        (settings.messages.clone().map(Self::Messages))
            .or(settings.tokens.clone().map(Self::Tokens))
            .or(settings.prompt.as_ref().map(|_| Self::TemplatedExchange))
            .or(settings.text.as_ref().map(|_| Self::TemplatedText))
    }

    fn recognised(fields: &Fields) -> Option<Self> {
        let shapes: [(&[&str], Self); 7] = [
            (&["messages"], Self::Messages("messages".into())),
            (&["conversations"], Self::Messages("conversations".into())),
            (&["prompt", "completion"], Self::Answered("completion")),
            (&["prompt", "response"], Self::Answered("response")),
            (&["instruction", "output"], Self::Alpaca),
            (&["text"], Self::Text),
            (&["input_ids"], Self::Tokens("input_ids".into())),
        ];
        shapes
            .into_iter()
            .find(|(names, _)| names.iter().all(|name| fields.contains_key(*name)))
            .map(|(_, shape)| shape)
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Messages(_) | Self::Answered(_) | Self::Alpaca | Self::TemplatedExchange => Kind::Conversation,
            Self::Text | Self::TemplatedText => Kind::Text,
            Self::Tokens(_) => Kind::Tokens,
        }
    }

    /// `empty_is_missing`: the format has no other way to say that a value is missing.
    pub fn example(
        &self,
        mut fields: Fields,
        templates: &FieldTemplates,
        empty_is_missing: bool,
    ) -> Result<Example, String> {
        let filled = |text: String, name: &str| match empty_is_missing && text.trim().is_empty() {
            true => Err(format!("`{name}` is empty")),
            false => Ok(text),
        };
        let text_of = |fields: &mut Fields, name| filled(as_text(take(fields, name)?, name)?, name);
        let conversation = |messages, tools| Conversation::new(messages, tools).map(Example::Conversation);
        match self {
            Self::Messages(name) => {
                conversation(as_list(take(&mut fields, name)?, name)?, take_optional(&mut fields, "tools"))
            }
            Self::Answered(answer) => {
                let mut side = |name, role| match take(&mut fields, name)? {
                    Value::Array(messages) => Ok::<_, String>(messages),
                    text => Ok(vec![message(role, filled(as_text(text, name)?, name)?)]),
                };
                let messages = [side("prompt", "user")?, side(answer, "assistant")?].concat();
                conversation(messages, take_optional(&mut fields, "tools"))
            }
            Self::Alpaca => {
                let mut prompt = text_of(&mut fields, "instruction")?;
                let input = take_optional(&mut fields, "input").map(|input| as_text(input, "input")).transpose()?;
                prompt.extend(input.filter(|input| !input.trim().is_empty()).map(|input| format!("\n\n{input}")));
                conversation(vec![message("user", prompt), message("assistant", text_of(&mut fields, "output")?)], None)
            }
            Self::TemplatedExchange => {
                let [system, prompt, response] = templates.render([SYSTEM, PROMPT, RESPONSE], fields)?;
                let system = (!system.is_empty()).then(|| message("system", system));
                let exchange =
                    [message("user", filled(prompt, PROMPT)?), message("assistant", filled(response, RESPONSE)?)];
                conversation(system.into_iter().chain(exchange).collect(), None)
            }
            Self::Text => text_of(&mut fields, "text").map(Example::Text),
            Self::TemplatedText => {
                templates.render([TEXT], fields).and_then(|[text]| filled(text, TEXT)).map(Example::Text)
            }
            Self::Tokens(name) => token_row(fields, name).map(Example::Tokens),
        }
    }
}

fn token_row(mut fields: Fields, name: &str) -> Result<Row, String> {
    let ids = integers(take(&mut fields, name)?, name)?;
    let mut beside = |other: &str| {
        let is_there = other != name && fields.contains_key(other);
        match is_there.then(|| integers(take(&mut fields, other)?, other)).transpose()? {
            Some(values) if values.len() != ids.len() => {
                Err(format!("`{other}` has {} values, but `{name}` has {}", values.len(), ids.len()))
            }
            values => Ok(values),
        }
    };
    let (labels, attended) = (beside("labels")?, beside("attention_mask")?);
    let mut row = Row { tokens: Vec::with_capacity(ids.len()), mask: Vec::with_capacity(ids.len()) };
    for (at, &id) in ids.iter().enumerate() {
        let is_padding = attended.as_ref().is_some_and(|attended| attended[at] == 0);
        if is_padding {
            continue;
        }
        let label = labels.as_ref().map_or(id, |labels| labels[at]);
        row.tokens.push(token_id(id)?);
        if label != id && label != NOT_TRAINED {
            return Err(format!(
                "`labels` has {label} where `{name}` has {id}; a label is its own token or -100, and is not shifted"
            ));
        }
        row.mask.push(u8::from(label == id));
    }
    Ok(row)
}

fn integers(list: Value, name: &str) -> Result<Vec<i64>, String> {
    let integer = |item: &Value| {
        item.as_i64().ok_or_else(|| format!("`{name}` must hold integers, not {:.40}", item.to_string()))
    };
    as_list(list, name)?.iter().map(integer).collect()
}
