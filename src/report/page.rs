//! Fills in `page.html`. The template's name ends in `.html`, which makes minijinja escape every value.

use std::collections::BTreeSet;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::folder::Run;
use super::{chart, table};

/// A run's row in the table. The page adds a checkbox to its name, and a colour to its state.
#[derive(Serialize)]
struct Row {
    name: String,
    state: String,
    numbers: Vec<String>,
}

/// A key that the runs do not agree on.
#[derive(Serialize)]
struct Setting<'a> {
    key: &'a str,
    /// Each run's value, in the table's order.
    per_run: Vec<&'a str>,
}

pub fn render(runs: &[Run]) -> String {
    let rows: Vec<_> = runs.iter().map(row).collect();
    let values = context! {
        headings => Serde(table::HEADINGS),
        rows => Serde(rows),
        settings => Serde(differing_settings(runs)),
        charts => Serde(chart::charts(runs)),
        width => chart::WIDTH,
        height => chart::HEIGHT,
    };
    let page = Environment::new().render_named_str("page.html", include_str!("page.html"), values);
    page.expect("the template is ours, and takes any text")
}

fn row(run: &Run) -> Row {
    let [name, state, numbers @ ..] = table::cells(run);
    Row { name, state, numbers: numbers.into() }
}

fn differing_settings(runs: &[Run]) -> Vec<Setting<'_>> {
    let keys: BTreeSet<_> =
        runs.iter().flat_map(|run| run.settings.keys()).filter(|key| *key != "output.dir").collect();
    let mut settings = Vec::new();
    for key in keys {
        let runs_with_config = runs.iter().filter(|run| !run.settings.is_empty());
        let distinct_values: BTreeSet<_> = runs_with_config.map(|run| run.settings.get(key)).collect();
        if distinct_values.len() > 1 {
            let per_run = runs.iter().map(|run| run.settings.get(key).map_or("-", String::as_str)).collect();
            settings.push(Setting { key, per_run });
        }
    }
    settings
}
