//! A record becomes tokens and labels, by the settings or by its columns' names.

mod chat;
mod conversation;
mod fields;
mod jinja;
mod shape;
mod template;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::read::{self, Content, Format, Source};
use super::{Row, Split, Summary, store};
use crate::config;
use crate::error::{Error, Result};
use crate::hub::{ModelFolder, Tokenizer, TrainedTemplate};
use chat::Chat;
use fields::FieldTemplates;
use shape::{Example, Kind, Shape};

const TEMPLATE_KEYS: [&str; 2] = ["data.chat_template", "data.template_args"];

pub struct Encoder {
    /// One for each source. None for a file that holds only token ids, or no rows.
    shapes: Vec<Option<(Shape, Format)>>,
    templates: FieldTemplates,
    tokenizer: Option<Tokenizer>,
    chat: Option<Chat>,
    row_settings: BTreeMap<String, String>,
    /// The template of a source that `meshtune prepare` wrote.
    inherited: Option<TrainedTemplate>,
}

impl Encoder {
    pub fn new(
        settings: &config::Data,
        split: Split,
        sources: &[Source],
        model: &ModelFolder,
        today: &str,
    ) -> Result<Self> {
        let templates = FieldTemplates::new(settings)?;
        let shapes: Vec<_> = sources.iter().map(|source| Shape::of(source, settings)).collect::<Result<_>>()?;
        let summaries: Vec<_> = sources.iter().filter_map(summary_in).collect();
        let row_settings = row_settings(settings);
        if let Some(key) = unused_key(&row_settings, &shapes, &summaries)
            && !serves_other_split(settings, split, key)
        {
            let wanted = if TEMPLATE_KEYS.contains(&key) { "conversations" } else { "rows with fields" };
            let problem =
                format!("would have no effect: it applies to {wanted}, and {} has none", sources[0].path.display());
            return Err(Error::config(key, problem));
        }
        let has = |kind| shapes.iter().flatten().any(|shape| shape.kind() == kind);
        let tokenizer = (has(Kind::Conversation) || has(Kind::Text)).then(|| Tokenizer::load(model)).transpose()?;
        let chat = tokenizer.as_ref().filter(|_| has(Kind::Conversation));
        let chat = chat.map(|tokenizer| Chat::new(settings, model, tokenizer, today)).transpose()?;
        let shapes = shapes.into_iter().zip(sources).map(|(shape, source)| Some((shape?, source.format))).collect();
        let inherited = summaries.into_iter().find_map(|summary| summary.template);
        Ok(Self { shapes, templates, tokenizer, chat, row_settings, inherited })
    }

    /// The whole row, and what the chat template left out of it.
    pub fn encode(&self, source: usize, content: Content) -> Result<(Row, Vec<String>), String> {
        if let Content::Tokens(row) = content {
            return Ok((row, Vec::new()));
        }
        let (shape, format) = self.shapes[source].as_ref().ok_or("the file changed while it was being read")?;
        let example = shape.example(content.into_fields()?, &self.templates, *format == Format::Csv)?;
        let tokenizer = || self.tokenizer.as_ref().expect("it is loaded if any shape has text");
        match example {
            Example::Tokens(row) => Ok((row, Vec::new())),
            Example::Text(text) => {
                let tokens = tokenizer().encode_document(&text)?;
                Ok((Row { mask: vec![1; tokens.len()], tokens }, Vec::new()))
            }
            Example::Conversation(conversation) => self
                .chat
                .as_ref()
                .expect("it is built if any shape is a conversation")
                .encode(&conversation, tokenizer()),
        }
    }

    /// All that decides the tokens of a record.
    pub fn identity(&self) -> Value {
        let tokenizer = self.tokenizer.as_ref().map(|tokenizer| tokenizer.identity.to_string());
        json!([self.row_settings, tokenizer, self.chat.as_ref().map(Chat::identity)])
    }

    pub fn template(&self) -> Option<TrainedTemplate> {
        self.chat.as_ref().map(Chat::trained).or_else(|| self.inherited.clone())
    }

    pub fn row_settings(&self) -> BTreeMap<String, String> {
        self.row_settings.clone()
    }
}

fn row_settings(settings: &config::Data) -> BTreeMap<String, String> {
    let arguments =
        settings.template_args.as_ref().filter(|table| !table.is_empty()).map(|table| json!(table).to_string());
    let all = [
        ("data.messages", &settings.messages),
        ("data.system", &settings.system),
        ("data.prompt", &settings.prompt),
        ("data.response", &settings.response),
        ("data.text", &settings.text),
        ("data.tokens", &settings.tokens),
        (TEMPLATE_KEYS[0], &settings.chat_template),
        (TEMPLATE_KEYS[1], &arguments),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value.clone()?))).collect()
}

fn summary_in(source: &Source) -> Option<Summary> {
    (source.format == Format::Hdf5).then(|| store::summary(&store::open_file(&source.path).ok()?))?
}

/// A setting has its effect on a file of these shapes, or had it when one of these files was prepared.
fn is_used(key: &str, value: &str, shapes: &[Option<Shape>], summaries: &[Summary]) -> bool {
    shapes.iter().flatten().any(|shape| shape.kind() == Kind::Conversation || !TEMPLATE_KEYS.contains(&key))
        || summaries.iter().any(|summary| summary.row_settings.get(key).is_some_and(|then| then == value))
}

fn unused_key<'a>(
    settings: &'a BTreeMap<String, String>,
    shapes: &[Option<Shape>],
    summaries: &[Summary],
) -> Option<&'a str> {
    settings.iter().find(|(key, value)| !is_used(key, value, shapes, summaries)).map(|(key, _)| key.as_str())
}

/// Both splits share the settings. If the other cannot be read, that is for its own preparation to say.
fn serves_other_split(settings: &config::Data, split: Split, key: &str) -> bool {
    let other = if split == Split::Train { Split::Validation } else { Split::Train };
    let serves = || -> Result<bool> {
        let sources = read::sources(settings, other)?;
        let shapes: Vec<_> = sources.iter().map(|source| Shape::of(source, settings)).collect::<Result<_>>()?;
        let summaries: Vec<_> = sources.iter().filter_map(summary_in).collect();
        Ok(is_used(key, &row_settings(settings)[key], &shapes, &summaries))
    };
    other.patterns(settings).is_some() && serves().unwrap_or(true)
}
