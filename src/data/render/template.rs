//! One chat template, compiled and rendered as transformers does.

use std::fmt::Write;
use std::ops::Range;

use chrono::NaiveDate;
use minijinja::Value;
use minijinja::syntax::SyntaxConfig;
use regex::Regex;

use super::jinja;

/// This is written on both sides of a `{% generation %}` block's text. It is made of Unicode's noncharacters.
const MARK: &str = "\u{fdd0}\u{fdef}\u{fdd1}";

/// A name that a template may use, and its value.
pub type Variable = (String, Value);

pub struct Template {
    program: jinja::Program,
}

#[derive(Default)]
pub struct Rendered {
    pub text: String,
    /// The byte ranges that the template's `{% generation %}` blocks wrote.
    pub marked: Vec<Range<usize>>,
}

impl Template {
    /// `variables` are the tokenizer's named tokens and the user's arguments.
    pub fn new(source: &str, variables: &[Variable], today: NaiveDate) -> Result<Self, String> {
        let mut environment = jinja::environment();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the usual delimiters"),
        );
        environment.add_global("tools", Value::from(()));
        environment.add_global("documents", Value::from(()));
        for (name, value) in variables {
            environment.add_global(name.clone(), value.clone());
        }
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            let written = write!(text, "{}", today.and_time(chrono::NaiveTime::MIN).format(format));
            written.map(|()| text).map_err(|_| jinja::failure(format!("strftime_now cannot format {format:?}")))
        });
        // minijinja has no `{% generation %}` tag. It becomes a filter block, which takes the same white space control.
        environment.add_filter("generation", |text: &str| format!("{MARK}{text}{MARK}"));
        let tags = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
        let source = source.replace("\r\n", "\n");
        let source = tags.replace_all(&source, |tag: &regex::Captures| {
            let keyword = if tag.get(2).is_some() { "endfilter" } else { "filter generation" };
            format!("{}{keyword}{}", &tag[1], &tag[3])
        });
        let program =
            jinja::Program::compile(environment, &source).map_err(|error| explain("is not valid Jinja", &error))?;
        Ok(Self { program })
    }

    /// `variables` are a row's own: its tools and its arguments.
    pub fn render(
        &self,
        messages: &[Value],
        variables: &[Variable],
        add_generation_prompt: bool,
    ) -> Result<Rendered, String> {
        let given = [("messages", messages.to_vec().into()), ("add_generation_prompt", add_generation_prompt.into())];
        let variables = variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let context = Value::from_pairs(variables.chain(given));
        let text = self.program.render(context).map_err(|error| explain("the chat template fails", &error))?;
        let mut rendered = Rendered::default();
        for (index, part) in text.split(MARK).enumerate() {
            let start = rendered.text.len();
            rendered.text.push_str(part);
            if index % 2 == 1 {
                rendered.marked.push(start..rendered.text.len());
            }
        }
        Ok(rendered)
    }
}

fn explain(what: &str, error: &minijinja::Error) -> String {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    format!("{what}{line}: {}", jinja::cause(error))
}
