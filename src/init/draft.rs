//! A config that is being written, with the reason for each setting.

use toml::Value;

use crate::config::Config;
use crate::error::Result;

const TABLE_ORDER: [&str; 9] =
    ["model", "data", "lora", "dpo", "train", "optimizer", "parallel", "checkpoint", "output"];
const LINE_WIDTH: usize = 110;

#[derive(Clone, Default)]
pub struct Draft {
    settings: Vec<Setting>,
}

#[derive(Clone)]
struct Setting {
    key: String,
    value: Value,
    /// It may be empty. Any of the user's own text in it must be escaped, since a comment allows no control characters.
    reason: String,
}

impl Draft {
    pub fn set(&mut self, key: &str, value: impl Into<Value>, reason: impl Into<String>) {
        self.settings.push(Setting { key: key.into(), value: value.into(), reason: reason.into() });
    }

    /// Reads the text back, so that every choice is judged by what `train` would make of it.
    pub fn config(&self) -> Result<Config> {
        Config::from_table(self.text().parse().expect("each value is written as TOML"), &[])
    }

    pub fn text(&self) -> String {
        let mut tables = Vec::new();
        for table in TABLE_ORDER {
            let mut lines = Vec::new();
            for Setting { key, value, reason } in &self.settings {
                if let Some(name) = key.strip_prefix(table).and_then(|rest| rest.strip_prefix('.')) {
                    lines.extend(comment_lines(reason));
                    lines.push(format!("{name} = {value}"));
                }
            }
            if !lines.is_empty() {
                tables.push(format!("[{table}]\n{}", lines.join("\n")));
            }
        }
        tables.join("\n\n")
    }
}

fn comment_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < LINE_WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("# {word}")),
        }
    }
    lines
}
