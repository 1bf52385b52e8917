//! Chooses the chat template, and takes a conversation through it to tokens and labels.

use std::path::Path;

use chrono::NaiveDate;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::jinja;
use super::template::Template;
use super::turns::Layout;
use crate::config;
use crate::data::Row;
use crate::error::{Error, Result};
use crate::files::read_text;
use crate::hub::{DEFAULT_TEMPLATE, ModelFolder, Templates, Tokenizer, TrainedTemplate};

const KEY: &str = "data.chat_template";
/// The name under which a model may keep a template for rows that have tools.
const TOOL_TEMPLATE: &str = "tool_use";

/// Each with its name, the tokens that it writes, and its source.
const BUILT_IN: [(&str, &[&str], &str); 2] = [
    ("llama3", &["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], include_str!("llama3.jinja")),
    ("chatml", &["<|im_start|>", "<|im_end|>"], include_str!("chatml.jinja")),
];

pub struct Chat {
    sources: Templates,
    usual: (Template, Layout),
    with_tools: Option<(Template, Layout)>,
    /// Set only if a template asks for the date.
    today: Option<NaiveDate>,
}

impl Chat {
    pub fn new(settings: &config::Data, model: &ModelFolder, tokenizer: &Tokenizer, today: &str) -> Result<Self> {
        let today: NaiveDate = today.parse().map_err(|_| Error::Failed(format!("{today:?} is not a date")))?;
        let (origin, sources) = choose(settings.chat_template.as_deref(), model, tokenizer)?;
        let is_mentioned = |word: &str| sources.values().any(|source| source.contains(word));
        let mut variables: Vec<_> =
            tokenizer.named_tokens.iter().map(|(name, token)| (name.clone(), token.into())).collect();
        for (name, value) in settings.template_args.iter().flatten() {
            let refuse = |problem| Err(Error::config(format!("data.template_args.{name}"), problem));
            if ["messages", "tools", "add_generation_prompt"].contains(&&**name) {
                return refuse("is given to the template by meshtune, row by row".into());
            }
            if !is_mentioned(name) {
                return refuse(format!("would have no effect: {origin} does not use it"));
            }
            let value = value.as_datetime().map_or_else(|| jinja::value(value), |date| date.to_string().into());
            variables.push((name.clone(), value));
        }
        let compile = |source: &String| {
            let template = Template::new(source, &variables, today)?;
            Layout::learn(&template, tokenizer).map(|layout| (template, layout))
        };
        let named =
            |name| sources.get(name).map(compile).transpose().map_err(|problem: String| Error::input(&origin, problem));
        let no_default = || {
            Error::config(KEY, format!("is needed: the model has several templates, and none is {DEFAULT_TEMPLATE:?}"))
        };
        let (usual, with_tools) = (named(DEFAULT_TEMPLATE)?.ok_or_else(no_default)?, named(TOOL_TEMPLATE)?);
        if usual.1.last_end.is_none() {
            log::warn!(
                "{origin} ends a turn with none of the tokenizer's special tokens, so the model will not learn to stop"
            );
        }
        Ok(Self { today: is_mentioned("strftime_now").then_some(today), sources, usual, with_tools })
    }

    pub fn identity(&self) -> Value {
        json!([self.sources, self.today.map(|today| today.to_string())])
    }

    pub fn trained(&self) -> TrainedTemplate {
        let layouts = std::iter::once(&self.usual).chain(&self.with_tools).map(|(_, layout)| layout);
        let mut stop_tokens: Vec<_> = layouts.filter_map(|layout| Some(layout.last_end.as_ref()?.1)).collect();
        stop_tokens.dedup();
        TrainedTemplate { sources: self.sources.clone(), stop_tokens }
    }

    /// The row, and what the template left out of it.
    pub fn encode(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<(Row, Vec<String>), String> {
        if conversation.messages.is_empty() {
            return Ok((Row { tokens: Vec::new(), mask: Vec::new() }, Vec::new()));
        }
        let (template, layout) =
            self.with_tools.as_ref().filter(|_| conversation.tools.is_some()).unwrap_or(&self.usual);
        let messages: Vec<_> = conversation.messages.iter().map(jinja::value).collect();
        let tools = jinja::value(&conversation.tools);
        let whole = template.render(&messages, &tools, false)?;
        let trained = if layout.marks_itself {
            whole.marked
        } else {
            let render =
                |count, prompt| template.render(&messages[..count], &tools, prompt).map(|rendered| rendered.text);
            layout.assistant_spans(conversation, &whole.text, render)?
        };
        let encoded = tokenizer.encode(&whole.text)?;
        let mut trained = trained.iter().filter(|span| !span.is_empty()).peekable();
        let mask = encoded.spans.iter().map(|token| {
            while trained.next_if(|span| span.end <= token.start).is_some() {}
            u8::from(trained.peek().is_some_and(|span| span.start < token.end))
        });
        Ok((Row { mask: mask.collect(), tokens: encoded.ids }, conversation.left_out_of(&whole.text)))
    }
}

/// What to call the templates in a message, and their sources.
fn choose(setting: Option<&str>, model: &ModelFolder, tokenizer: &Tokenizer) -> Result<(String, Templates)> {
    let only = |name: &str, source: &str| {
        Ok((format!("the chat template {name}"), [(DEFAULT_TEMPLATE.into(), source.into())].into()))
    };
    if let Some(setting) = setting {
        return match BUILT_IN.iter().find(|(name, ..)| *name == setting) {
            Some((name, _, source)) => only(name, source),
            None if Path::new(setting).is_file() => only(setting, &read_text(Path::new(setting))?),
            None => Err(Error::config(KEY, format!("{setting:.80} is not a file, \"llama3\" or \"chatml\""))),
        };
    }
    let own = model.chat_templates()?;
    if own.values().any(|source| !source.trim().is_empty()) {
        return Ok((format!("the chat template in {}", model.dir.display()), own));
    }
    let fits = BUILT_IN.iter().find(|(_, tokens, _)| tokens.iter().all(|token| tokenizer.id(token).is_some()));
    let problem = "is needed: the model has no chat template, and its tokenizer has the tokens of neither \
                   \"llama3\" nor \"chatml\". Name a Jinja file, or train on plain text with data.text";
    let (name, _, source) = fits.ok_or_else(|| Error::config(KEY, problem))?;
    log::info!("the model has no chat template; using {name}, whose tokens its tokenizer has");
    only(name, source)
}
