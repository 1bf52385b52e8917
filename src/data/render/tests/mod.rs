mod labels;
mod pairs;
mod shapes;
mod tools;
mod turns;

use super::message::Message;
use super::*;
use crate::data::ModelLimits;
use crate::data::describe::marked;
use crate::hub::testing::{MARKERS, VOCAB_SIZE, model_with};

const PLAIN_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}={{ m.content }}</s>{% endfor %}";

#[derive(Debug, PartialEq)]
struct ShownRow {
    /// The row's text, with its labels in ⟦brackets⟧. A bar separates a pair's two.
    text: String,
    /// What the template left out, and then the warnings.
    diagnostics: Vec<String>,
}

type Shown = Result<ShownRow, String>;

/// Encodes and shows the first row of a file with this name and content.
fn show_file(settings: &str, template: Option<&str>, name: &str, content: &str) -> Shown {
    let (dir, model) = model_with(&MARKERS);
    let path = dir.path().join(name);
    std::fs::write(&path, content).unwrap();
    std::fs::write(dir.path().join("chat_template.jinja"), template.unwrap_or(PLAIN_TEMPLATE)).unwrap();
    let table = format!("model.path = 'm'\n[data]\n{settings}").parse().unwrap();
    let config = config::Config::from_table(table, &[]).map_err(|error| error.to_string())?;
    let limits = ModelLimits { vocab_size: VOCAB_SIZE, max_positions: 4096 };
    let target =
        Target { model: &model, adapter: None, limits, wants_pairs: config.dpo.is_some(), today: "2024-02-29" };
    let sources = [DataFile::new(path).unwrap()];
    let encoder = Encoder::new(&config.data, Split::Train, &sources, &target).map_err(|error| error.to_string())?;
    let (example, mut diagnostics) = encoder.example(0, sources[0].first_record().unwrap().unwrap().content)?;
    let rows = encoder.encode(example, &mut diagnostics)?;
    Ok(ShownRow {
        text: Vec::from_iter(rows.iter().map(|row| marked(row, encoder.tokenizer.as_ref()))).join(" | "),
        diagnostics: diagnostics.left_out.into_iter().chain(diagnostics.warnings).collect(),
    })
}

fn show(settings: &str, template: Option<&str>, row: Value) -> Shown {
    show_file(settings, template, "rows.jsonl", &row.to_string())
}

/// A row whose values are the cells of a CSV file. Those that are not text are written as JSON.
fn show_csv(settings: &str, row: Value) -> Shown {
    let mut file = csv::Writer::from_writer(Vec::new());
    let cells = row.as_object().unwrap();
    file.write_record(cells.keys()).unwrap();
    file.write_record(cells.values().map(|cell| cell.as_str().map_or_else(|| cell.to_string(), Into::into))).unwrap();
    show_file(settings, None, "rows.csv", &String::from_utf8(file.into_inner().unwrap()).unwrap())
}

/// What `show` gives for a row that draws no warning.
fn no_warnings(text: &str) -> Shown {
    Ok(ShownRow { text: text.into(), diagnostics: Vec::new() })
}

#[track_caller]
fn assert_warned(shown: Shown, text: &str, words: &str) {
    let ShownRow { text: found, diagnostics } = shown.unwrap();
    assert_eq!(found, text);
    assert!(diagnostics.iter().any(|message| message.contains(words)), "{diagnostics:?}");
}

#[track_caller]
fn assert_refused(shown: Shown, words: &str) {
    let message = shown.expect_err(words);
    assert!(message.contains(words), "{message}");
}

fn turns(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, text)| Message::text(role, *text).body).collect()
}

fn chat(messages: &[(&str, &str)]) -> Value {
    json!({"messages": turns(messages)})
}

fn two_answers() -> Value {
    chat(&[("system", "S"), ("user", "q"), ("assistant", "x"), ("user", "r"), ("assistant", "y")])
}

/// `object` with the keys of `more` added.
fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}
