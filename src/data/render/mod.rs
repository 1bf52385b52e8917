//! Turns a record into tokens and labels. The settings say how to read it, or else the names of its columns do.
//!
//! `shape` finds the example in a row, and `columns`, `message` and `tools` read what other trainers' formats add to
//! it. `chat` takes a conversation through the chat template: `tool_format` converts its tools and calls to the form
//! that the template takes, and `turns` or `blocks` finds the labels in the rendered text.

mod blocks;
mod chat;
mod choice;
mod columns;
mod conversation;
mod field_templates;
mod fields;
mod jinja;
mod message;
mod mistakes;
mod plain;
mod roles;
mod shape;
mod template;
#[cfg(test)]
mod tests;
mod token_row;
mod tool_format;
mod tools;
mod turns;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::read::{self, Content, Format, Source};
use super::summary::Diagnostics;
use super::{Row, Split, Summary, Target, store};
use crate::config;
use crate::error::{Error, Result};
use crate::hub::{Tokenizer, TrainedTemplate};
use chat::Chat;
use field_templates::FieldTemplates;
use shape::{Example, Kind, Shape};

const TEMPLATE_ARGS_KEY: &str = "data.template_args";
const RAW_KEY: &str = "data.raw";

pub struct Encoder {
    /// One for each source. None for a file that holds only token ids, or no rows.
    shapes: Vec<Option<Shape>>,
    templates: FieldTemplates,
    tokenizer: Option<Tokenizer>,
    chat: Option<Chat>,
    row_settings: BTreeMap<String, String>,
    /// The template to export if no row goes through one. It comes from a source that `meshtune prepare` wrote, or else
    /// from the adapter.
    inherited_template: Option<TrainedTemplate>,
}

impl Encoder {
    pub fn new(settings: &config::Data, split: Split, sources: &[Source], target: &Target) -> Result<Self> {
        let templates = FieldTemplates::new(settings)?;
        let contents = SplitContents::of(sources, settings)?;
        refuse_unused(settings, split, &contents, &sources[0])?;
        let SplitContents { shapes, summaries } = contents;
        let kinds: Vec<_> = shapes.iter().flatten().map(Shape::kind).collect();
        let has_text = kinds.iter().any(|&kind| kind != Kind::Tokens);
        let tokenizer = has_text.then(|| Tokenizer::load(target.model)).transpose()?;
        let chat = match &tokenizer {
            Some(tokenizer) if kinds.contains(&Kind::Conversation) => Some(Chat::new(settings, target, tokenizer)?),
            _ => None,
        };
        let mut inherited_template = summaries.into_iter().find_map(|summary| summary.template);
        if chat.is_none()
            && inherited_template.is_none()
            && let Some(adapter) = target.adapter
        {
            inherited_template = adapter.trained_template()?;
        }
        Ok(Self { shapes, templates, tokenizer, chat, row_settings: row_settings(settings), inherited_template })
    }

    /// Returns the row before any truncation, and what the user should hear about it.
    pub fn encode(&self, source: usize, content: Content) -> Result<(Row, Diagnostics), String> {
        let mut diagnostics = Diagnostics::default();
        if let Content::Tokens(row) = content {
            return Ok((row, diagnostics));
        }
        let shape = self.shapes[source].as_ref().ok_or("the file changed while it was being read")?;
        let tokenizer = || self.tokenizer.as_ref().expect("it is loaded if any shape has text");
        let row = match shape.example(content.into_fields()?, &self.templates, &mut diagnostics)? {
            Example::Nothing => Row::default(),
            Example::Tokens(row) => row,
            Example::Text { text, trained_from } => plain::encode(&text, trained_from, tokenizer(), &mut diagnostics)?,
            Example::Segments(segments) => plain::encode_segments(&segments, tokenizer())?,
            Example::Conversation(conversation) => {
                let chat = self.chat.as_ref().expect("it is built if any shape is a conversation");
                chat.encode(conversation, tokenizer(), &mut diagnostics)?
            }
        };
        Ok((row, diagnostics))
    }

    /// The encoder's part of the cache key: everything that decides a record's tokens, and the template that is stored
    /// with them.
    pub fn identity(&self) -> Value {
        let tokenizer = self.tokenizer.as_ref().map(|tokenizer| tokenizer.identity.to_string());
        json!([self.row_settings, tokenizer, self.chat.as_ref().map(Chat::identity), self.inherited_template])
    }

    pub fn template(&self) -> Option<TrainedTemplate> {
        self.chat.as_ref().map(Chat::trained).or_else(|| self.inherited_template.clone())
    }

    pub fn row_settings(&self) -> BTreeMap<String, String> {
        self.row_settings.clone()
    }
}

/// Those of the settings that say how to read a row which are set, by key.
fn row_settings(settings: &config::Data) -> BTreeMap<String, String> {
    let arguments = match &settings.template_args {
        Some(table) if !table.is_empty() => Some(json!(table).to_string()),
        _ => None,
    };
    let raw = settings.raw.then(|| true.to_string());
    let all = [
        ("data.messages", &settings.messages),
        ("data.system", &settings.system),
        ("data.prompt", &settings.prompt),
        ("data.response", &settings.response),
        ("data.text", &settings.text),
        ("data.tokens", &settings.tokens),
        (RAW_KEY, &raw),
        (choice::KEY, &settings.chat_template),
        (TEMPLATE_ARGS_KEY, &arguments),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value.clone()?))).collect()
}

/// What a split's files hold.
struct SplitContents {
    shapes: Vec<Option<Shape>>,
    /// The summaries of those files that `meshtune prepare` wrote.
    summaries: Vec<Summary>,
}

impl SplitContents {
    fn of(sources: &[Source], settings: &config::Data) -> Result<Self> {
        let stored = sources.iter().filter(|source| source.format == Format::Hdf5);
        Ok(Self {
            shapes: sources.iter().map(|source| Shape::of(source, settings)).collect::<Result<_>>()?,
            summaries: stored.filter_map(|source| store::summary(&store::open_file(&source.path).ok()?)).collect(),
        })
    }

    /// Whether a setting has its effect on one of the files, or had it when one of them was prepared.
    fn uses(&self, key: &str, value: &str) -> bool {
        let applies_to = |shape: &Shape| kind_for(key).is_none_or(|kind| shape.kind() == kind);
        let was_applied = |summary: &Summary| summary.row_settings.get(key).is_some_and(|stored| stored == value);
        self.shapes.iter().flatten().any(applies_to) || self.summaries.iter().any(was_applied)
    }
}

/// The one kind of row that a setting applies to. None for a setting that applies to any row with fields.
fn kind_for(key: &str) -> Option<Kind> {
    match key {
        RAW_KEY => Some(Kind::RawPromptResponse),
        choice::KEY | TEMPLATE_ARGS_KEY => Some(Kind::Conversation),
        _ => None,
    }
}

/// Refuses a setting that would have no effect. Both splits share the settings, so it is enough that one of them uses
/// it.
fn refuse_unused(settings: &config::Data, split: Split, contents: &SplitContents, example: &Source) -> Result<()> {
    let mut unused = row_settings(settings);
    unused.retain(|key, value| !contents.uses(key, value));
    let other = if split == Split::Train { Split::Validation } else { Split::Train };
    if !unused.is_empty() && other.patterns(settings).is_some() {
        // If the other split cannot be read, preparing that split reports the error.
        let other = read::sources(settings, other).and_then(|sources| SplitContents::of(&sources, settings));
        unused.retain(|key, value| other.as_ref().is_ok_and(|other| !other.uses(key, value)));
    }
    let Some(key) = unused.keys().next() else { return Ok(()) };
    let wanted = match kind_for(key) {
        Some(Kind::Conversation) => "conversations",
        Some(_) => "rows of a prompt and a response",
        None => "rows with fields",
    };
    let problem = format!("would have no effect: it applies to {wanted}, and {} has none", example.path.display());
    Err(Error::config(key, problem))
}
