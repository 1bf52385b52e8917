//! The form in which a template takes tools, calls and results, detected by rendering test conversations.
//!
//! Templates disagree on all of these, and given the wrong form they fail, print Python's repr or print nothing.

use serde_json::{Value, json};

use super::conversation::Conversation;
use super::fields::{decode_json, has_content, is_filled};
use super::jinja;
use super::message::{CALLS, Message};
use super::roles;
use super::template::Template;
use super::tools::{ARGUMENTS, FUNCTION};

/// Words that no template writes by itself.
const NAME: &str = "qzname";
const KEY: &str = "qzkey";
const WORD: &str = "qzword";
const NUMBER: u32 = 73519;
const CONTENT: &str = "qzsaid";
const UNKNOWN_ROLE: &str = "qzrole";

/// The ways to say that a turn of calls has no text.
#[derive(Clone, Copy, PartialEq)]
enum NoText {
    Absent,
    Empty,
    Null,
}

#[derive(Clone, Default)]
pub struct ToolFormat {
    /// The template takes a function, and not the wrapper around it.
    bare_tools: bool,
    bare_calls: bool,
    arguments_as_text: bool,
    needs_call_type: bool,
    needs_call_ids: bool,
    /// The ways of saying "no text" that the template accepts. It is empty if the template can render no form of call.
    no_text: Vec<NoText>,
    /// The template renders a result of this kind. Otherwise it gets the result's JSON text.
    takes_objects: bool,
    takes_lists: bool,
    takes_numbers: bool,
    /// The names of roles that the template renders differently from a role that it does not know.
    known_roles: Vec<&'static str>,
    /// The template writes the same text with and without a turn's calls.
    pub ignores_calls: bool,
}

impl ToolFormat {
    pub fn detect(template: &Template) -> Self {
        let mut format = Self::default();
        let probe = Probe { template };
        let shows_tool = |bare_tools| {
            let format = Self { bare_tools, ..Self::default() };
            probe.render(&format, vec![user(), answer()]).is_some_and(|text| text.contains(NAME))
        };
        format.bare_tools = !shows_tool(false) && shows_tool(true);
        format.detect_calls(&probe);
        format.needs_call_ids |= format.matches_results_by_id(&probe);
        format.detect_results(&probe);
        format
    }

    fn detect_calls(&mut self, probe: &Probe) {
        let ways = [NoText::Absent, NoText::Empty, NoText::Null];
        for bare_calls in [false, true] {
            for arguments_as_text in [false, true] {
                let mut trial = Self { bare_calls, arguments_as_text, ..self.clone() };
                trial.no_text = ways.into_iter().filter(|&way| probe.shows_call(&trial, call(way))).collect();
                let Some(&way) = trial.no_text.first() else { continue };
                let needs = |key| !probe.shows_call(&trial, without(call(way), key));
                *self = Self { needs_call_type: needs("type"), needs_call_ids: needs("id"), ..trial };
                return;
            }
        }
        let with_call = probe.render(self, vec![user(), call(NoText::Empty)]);
        let without_call = probe.render(self, vec![user(), Message::text(roles::ASSISTANT, "")]);
        self.ignores_calls = with_call.is_some() && with_call == without_call;
        if self.ignores_calls {
            self.no_text = vec![NoText::Empty];
        }
    }

    /// Some templates take a call with no id, and then refuse its result.
    fn matches_results_by_id(&self, probe: &Probe) -> bool {
        let takes_result = |needs_call_ids| {
            let messages =
                vec![user(), without(call(NoText::Empty), "id"), Message::text(roles::TOOL, "Result."), answer()];
            probe.render(&Self { needs_call_ids, ..self.clone() }, messages).is_some()
        };
        !takes_result(false) && takes_result(true)
    }

    fn detect_results(&mut self, probe: &Probe) {
        let unchanged = Self { takes_objects: true, takes_lists: true, takes_numbers: true, ..self.clone() };
        let with_result = |role: &str, content: Value| {
            let body = json!({"role": role, "content": content, "name": NAME, "tool_call_id": call_id(1)});
            let result = Message { body, is_context: false };
            probe.render(&unchanged, vec![user(), call(NoText::Empty), result, answer()])
        };
        let with_system = |role: &str| probe.render(&unchanged, vec![Message::text(role, CONTENT), user(), answer()]);
        let is_known = |role: &str, render: &dyn Fn(&str) -> Option<String>| {
            let as_unknown = render(UNKNOWN_ROLE).map(|text| text.to_lowercase().replace(UNKNOWN_ROLE, role));
            render(role).is_some_and(|text| text.contains(CONTENT) && Some(text.to_lowercase()) != as_unknown)
        };
        for role in roles::SYSTEM_NAMES {
            if is_known(role, &with_system) {
                self.known_roles.push(role);
            }
        }
        for role in roles::TOOL_NAMES {
            if is_known(role, &|role| with_result(role, CONTENT.into())) {
                self.known_roles.push(role);
            }
        }

        let role = self.role_for(roles::TOOL).unwrap_or(roles::TOOL);
        let shows = |content| {
            with_result(role, content).is_some_and(|text| text.contains(&NUMBER.to_string()) && !has_repr(&text))
        };
        self.takes_objects = shows(json!({KEY: NUMBER}));
        self.takes_lists = shows(json!([{KEY: NUMBER}]));
        self.takes_numbers = shows(json!(NUMBER));
    }

    /// The template's own name for a role, if it does not know this one.
    fn role_for(&self, role: &str) -> Option<&'static str> {
        let names = [&roles::SYSTEM_NAMES[..], &roles::TOOL_NAMES].into_iter().find(|names| names.contains(&role))?;
        let is_known = |name: &&str| self.known_roles.contains(name);
        if is_known(&role) { None } else { names.iter().copied().find(is_known) }
    }

    /// Puts the conversation's tools, calls and results into the template's form.
    pub fn adapt(&self, conversation: &mut Conversation) -> Result<(), String> {
        if self.bare_tools {
            for tool in &mut conversation.tools {
                unwrap_function(tool);
            }
        }
        if self.needs_call_ids {
            assign_call_ids(&mut conversation.messages);
        }
        for (number, message) in (1..).zip(&mut conversation.messages) {
            if message.is_result() {
                self.adapt_result(&mut message.body["content"]);
            }
            if let Some(role) = self.role_for(message.role()) {
                message.body["role"] = role.into();
            }
            if !message.calls().is_empty() {
                self.adapt_calls(&mut message.body).map_err(|problem| format!("message {number}: {problem}"))?;
            }
        }
        Ok(())
    }

    fn adapt_result(&self, result: &mut Value) {
        let is_taken = match result {
            Value::Object(_) => self.takes_objects,
            Value::Array(_) => self.takes_lists,
            Value::Number(_) | Value::Bool(_) => self.takes_numbers,
            Value::String(_) | Value::Null => true,
        };
        if !is_taken {
            *result = jinja::json_text(result).into();
        }
    }

    fn adapt_calls(&self, message: &mut Value) -> Result<(), String> {
        let calls = message[CALLS].as_array_mut().expect("the message has calls");
        for call in calls {
            let arguments = &mut call[FUNCTION][ARGUMENTS];
            let decoded = decode_json(arguments.clone(), ARGUMENTS)?;
            if !self.arguments_as_text {
                *arguments = decoded;
            } else if !arguments.as_str().is_some_and(|text| text.trim_start().starts_with('{')) {
                *arguments = jinja::json_text(&decoded).into();
            }
            if self.needs_call_type && call["type"].is_null() {
                call["type"] = FUNCTION.into();
            }
            if self.bare_calls {
                let id = call.get("id").cloned();
                unwrap_function(call);
                if let Some(id) = id {
                    call["id"] = id;
                }
            }
        }
        let way = match message.get("content") {
            None => NoText::Absent,
            Some(Value::Null) => NoText::Null,
            Some(content) if has_content(content) => return Ok(()),
            Some(_) => NoText::Empty,
        };
        if !self.no_text.contains(&way)
            && let Some(&usual) = self.no_text.first()
        {
            set_no_text(message, usual);
        }
        Ok(())
    }
}

fn unwrap_function(wrapper: &mut Value) {
    if let Some(function) = wrapper.get_mut(FUNCTION) {
        *wrapper = function.take();
    }
}

fn set_no_text(message: &mut Value, way: NoText) {
    let fields = message.as_object_mut().expect("a message is an object");
    match way {
        NoText::Absent => fields.shift_remove("content"),
        NoText::Empty => fields.insert("content".into(), "".into()),
        NoText::Null => fields.insert("content".into(), Value::Null),
    };
}

/// Nine letters and digits, as Mistral's templates demand.
fn call_id(number: usize) -> String {
    format!("call{number:05}")
}

/// Gives an id to each call that has none. Results that name no call answer the turn's calls in order.
fn assign_call_ids(messages: &mut [Message]) {
    let mut count = 0;
    let mut unanswered = Vec::new();
    for message in messages {
        if let Some(calls) = message.body.get_mut(CALLS).and_then(Value::as_array_mut) {
            for call in calls.iter_mut() {
                count += 1;
                if !is_filled(&call["id"]) {
                    call["id"] = call_id(count).into();
                }
            }
            unanswered = calls.iter().rev().map(|call| call["id"].clone()).collect();
        } else if message.is_result()
            && let Some(id) = unanswered.pop()
            && !is_filled(&message.body["tool_call_id"])
        {
            message.body["tool_call_id"] = id;
        }
    }
}

/// Renders test conversations.
struct Probe<'a> {
    template: &'a Template,
}

impl Probe<'_> {
    /// The text of these messages with one tool, or None if the template refuses them.
    fn render(&self, format: &ToolFormat, messages: Vec<Message>) -> Option<String> {
        let property = json!({"type": "string", "description": "A word."});
        let parameters = json!({"type": "object", "properties": {"word": property}, "required": ["word"]});
        let function = json!({"name": NAME, "description": "Takes a word.", "parameters": parameters});
        let tools = vec![json!({"type": FUNCTION, FUNCTION: function})];
        let mut conversation = Conversation { messages, tools, ..Conversation::default() };
        format.adapt(&mut conversation).ok()?;
        let messages: Vec<_> = conversation.messages.iter().map(|message| jinja::value(&message.body)).collect();
        let variables = [("tools".into(), jinja::value(&conversation.tools))];
        Some(self.template.render(&messages, &variables, false).ok()?.text)
    }

    /// Whether the template writes the call's arguments, and writes neither Python's repr nor a stray `None`.
    fn shows_call(&self, format: &ToolFormat, turn: Message) -> bool {
        let count_none = |text: &str| text.matches("None").count();
        let plain = self.render(format, vec![user(), answer()]).unwrap_or_default();
        self.render(format, vec![user(), turn])
            .is_some_and(|text| text.contains(WORD) && !has_repr(&text) && count_none(&text) == count_none(&plain))
    }
}

fn has_repr(text: &str) -> bool {
    text.contains(&format!("'{KEY}'"))
}

fn user() -> Message {
    Message::text("user", "Question.")
}

fn answer() -> Message {
    Message::text(roles::ASSISTANT, "Answer.")
}

fn call(way: NoText) -> Message {
    let call = json!({"id": call_id(1), "type": FUNCTION, FUNCTION: {"name": NAME, ARGUMENTS: {KEY: WORD}}});
    let mut body = json!({"role": roles::ASSISTANT, CALLS: [call]});
    set_no_text(&mut body, way);
    Message { body, is_context: false }
}

/// A turn of one call, with a key of the call removed.
fn without(mut turn: Message, key: &str) -> Message {
    turn.body[CALLS][0].as_object_mut().expect("a call is an object").shift_remove(key);
    turn
}
