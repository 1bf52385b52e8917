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
        let (survey, row_settings) = (Survey::of(sources, settings)?, row_settings(settings));
        refuse_unused(settings, split, &survey, &sources[0])?;
        let Survey { shapes, summaries } = survey;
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

/// What a split's files hold.
struct Survey {
    shapes: Vec<Option<Shape>>,
    /// Of the files that `meshtune prepare` wrote.
    summaries: Vec<Summary>,
}

impl Survey {
    fn of(sources: &[Source], settings: &config::Data) -> Result<Self> {
        let stored = sources.iter().filter(|source| source.format == Format::Hdf5);
        Ok(Self {
            shapes: sources.iter().map(|source| Shape::of(source, settings)).collect::<Result<_>>()?,
            summaries: stored.filter_map(|source| store::summary(&store::open_file(&source.path).ok()?)).collect(),
        })
    }

    /// Whether a setting has its effect on one of the files, or had it when one of them was prepared.
    fn uses(&self, key: &str, value: &str) -> bool {
        self.shapes.iter().flatten().any(|shape| shape.kind() == Kind::Conversation || !TEMPLATE_KEYS.contains(&key))
            || self.summaries.iter().any(|summary| summary.row_settings.get(key).is_some_and(|then| then == value))
    }
}

/// Both splits share the settings, so it is enough that one of them has a use for each.
fn refuse_unused(settings: &config::Data, split: Split, survey: &Survey, example: &Source) -> Result<()> {
    let mut unused = row_settings(settings);
    unused.retain(|key, value| !survey.uses(key, value));
    let other = if split == Split::Train { Split::Validation } else { Split::Train };
    if !unused.is_empty() && other.patterns(settings).is_some() {
        // If the other split cannot be read, that is for its own preparation to say.
        let other = read::sources(settings, other).and_then(|sources| Survey::of(&sources, settings));
        unused.retain(|key, value| other.as_ref().is_ok_and(|other| !other.uses(key, value)));
    }
    let Some(key) = unused.keys().next() else { return Ok(()) };
    let wanted = if TEMPLATE_KEYS.contains(&key.as_str()) { "conversations" } else { "rows with fields" };
    let problem = format!("would have no effect: it applies to {wanted}, and {} has none", example.path.display());
    Err(Error::config(key, problem))
}
