//! Fills in `page.html`. The template's name makes the engine escape every value.

use std::collections::BTreeSet;

use minijinja::value::Serde;
use minijinja::{Environment, context};

use super::folder::Run;
use super::{chart, table};

pub fn render(runs: &[Run]) -> String {
    let rows: Vec<_> = runs.iter().map(table::cells).collect();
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

/// Each key that the runs do not agree on, with every run's value.
fn differing_settings(runs: &[Run]) -> Vec<(&str, Vec<&str>)> {
    let keys: BTreeSet<_> =
        runs.iter().flat_map(|run| run.settings.keys()).filter(|key| *key != "output.dir").collect();
    let differs = |key: &&String| {
        let configured = runs.iter().filter(|run| !run.settings.is_empty());
        configured.map(|run| run.settings.get(*key)).collect::<BTreeSet<_>>().len() > 1
    };
    let values = |key| runs.iter().map(|run| run.settings.get(key).map_or("-", String::as_str)).collect();
    keys.into_iter().filter(differs).map(|key| (key.as_str(), values(key))).collect()
}
