//! A conversation, with all else that its chat template is given.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::fields::texts_in;
use super::message::{Message, REASONING, TEMPLATE_SPECIFIC_KEYS};
use super::tools::FUNCTION;
use crate::data::read::Fields;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    /// The row's own variables for the template.
    pub arguments: Fields,
}

impl Conversation {
    /// The indices of the messages that the model is to learn.
    pub fn trained_turns(&self) -> impl Iterator<Item = usize> {
        let is_trained = |message: &Message| message.is_assistant() && !message.is_context;
        self.messages.iter().enumerate().filter(move |(_, message)| is_trained(message)).map(|(index, _)| index)
    }

    /// All the texts that the row gives to the template.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.messages.iter().map(|message| &message.body).chain(&self.tools).flat_map(texts_in)
    }

    /// The kinds of things that the conversation has and its rendered `text` lacks.
    pub fn left_out_of(&self, text: &str) -> BTreeSet<String> {
        // A template may trim a text, or write it as JSON.
        let lacks = |part: &str| {
            !text.contains(part.trim()) && !text.contains(json!(part.trim()).to_string().trim_matches('"'))
        };
        let lacks_name = |tool: &Value| tool.get(FUNCTION).unwrap_or(tool)["name"].as_str().is_some_and(lacks);
        let mut kinds = BTreeSet::new();
        for message in &self.messages {
            let content = message.body["content"].as_str().unwrap_or_default();
            let (reasoning, answer) = content.rsplit_once("</think>").unwrap_or(("", content));
            let reasoning = reasoning.rsplit("<think>").next().unwrap_or(reasoning);
            if lacks(reasoning) || message.body[REASONING].as_str().is_some_and(lacks) {
                kinds.insert("reasoning".into());
            }
            if lacks(answer) {
                kinds.insert(format!("the text of {:?} messages", message.role()));
            }
            for key in TEMPLATE_SPECIFIC_KEYS {
                if message.body[key].as_str().is_some_and(lacks) {
                    kinds.insert(format!("`{key}`"));
                }
            }
            if message.calls().iter().any(lacks_name) {
                kinds.insert("tool calls".into());
            }
        }
        if self.tools.iter().any(lacks_name) {
            kinds.insert("tool definitions".into());
        }
        kinds
    }
}
