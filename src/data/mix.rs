//! A split's prepared sources. Their rows are numbered one source after another.

use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::prepare::prepare;
use super::render::{drop_unused, row_settings};
use super::{Dataset, PackedStep, Packer, Prepared, Row, Split, Target};
use crate::config::{self, Source};
use crate::error::{Error, Result};
use crate::hub::TrainedTemplate;

/// It has at least one part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mix {
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// What the log calls it.
    pub title: String,
    /// The index of its table in `data.sources`, if it has one.
    pub source: Option<usize>,
    pub weight: Option<f64>,
    pub prepared: Prepared,
}

pub struct MixReader {
    datasets: Vec<Dataset>,
    sources: Vec<Option<usize>>,
}

impl Mix {
    /// `sources` are those of `settings`, with local paths in place of remote ones.
    pub fn prepare(settings: &config::Data, mut sources: Vec<Source>, split: Split, target: &Target) -> Result<Self> {
        if settings.sources.is_some() {
            share_out_settings(settings, &mut sources, split)?;
        }
        let mut parts = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            if settings.sources.is_some() && !has_split(source, split) {
                continue;
            }
            let title = source.name.as_ref().map_or(split.key().into(), |name| format!("{}, {name}", split.key()));
            let prepared = prepare(&source.settings, split, target, &title).map_err(|error| source.explain(error))?;
            match prepared {
                Some(prepared) => {
                    let weight = source.weight.filter(|_| split == Split::Train);
                    parts.push(Part { title, source: source.name.is_some().then_some(index), weight, prepared });
                }
                None if source.name.is_some() => log::warn!("{title}: data.validation_split rounds to no rows"),
                None => {}
            }
        }
        if parts.is_empty() && settings.has_validation_data() {
            return Err(Error::config(
                "data.validation_split",
                "rounds to no rows; raise it, or give a number of rows",
            ));
        }
        if parts.is_empty() {
            return Err(Error::config(split.key(), "is required, in [data] or in a source"));
        }
        let mix = Self { parts };
        mix.warn_of_other_templates();
        Ok(mix)
    }

    #[cfg(test)]
    pub fn of_one(prepared: Prepared) -> Self {
        Self { parts: vec![Part { title: String::new(), source: None, weight: None, prepared }] }
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.prepared.rows).sum()
    }

    /// Each part's fraction of the rows that a run takes.
    pub fn shares(&self) -> Vec<f64> {
        let weights = || self.parts.iter().map(|part| part.weight.unwrap_or(part.prepared.rows as f64));
        let total: f64 = weights().sum();
        weights().map(|weight| weight / total).collect()
    }

    /// Whether each step has a fixed share of each part, so that an epoch may take a row twice or not at all.
    pub fn is_weighted(&self) -> bool {
        self.parts.len() > 1 && self.parts[0].weight.is_some()
    }

    /// A hash of the rows and the weights, which no release may change: a resume compares it.
    pub fn fingerprint(&self) -> String {
        let of_parts = Vec::from_iter(self.parts.iter().map(|part| &part.prepared.summary.fingerprint));
        if let [only] = of_parts[..] {
            return only.clone();
        }
        let shares = self.is_weighted().then(|| Vec::from_iter(self.shares().into_iter().map(f64::to_bits)));
        format!("{:032x}", xxh3_128(json!([of_parts, shares]).to_string().as_bytes()))
    }

    fn templates(&self) -> impl Iterator<Item = (&Part, &TrainedTemplate)> {
        self.parts.iter().filter_map(|part| Some((part, part.prepared.summary.template.as_ref()?)))
    }

    /// The first part's that has one, with every part's stop tokens.
    pub fn template(&self) -> Option<TrainedTemplate> {
        let mut first = self.templates().next()?.1.clone();
        for &token in self.templates().flat_map(|(_, template)| &template.stop_tokens) {
            if !first.stop_tokens.contains(&token) {
                first.stop_tokens.push(token);
            }
        }
        Some(first)
    }

    fn warn_of_other_templates(&self) {
        let Some((first, exported)) = self.templates().next() else { return };
        for (part, _) in self.templates().filter(|(_, template)| template.sources != exported.sources) {
            log::warn!(
                "{}: has another chat template than {}, and an export has only the first",
                part.title,
                first.title
            );
        }
    }

    pub fn open(&self) -> Result<MixReader> {
        let datasets = self.parts.iter().map(|part| Dataset::open(&part.prepared.path)).collect::<Result<_>>()?;
        Ok(MixReader { datasets, sources: self.parts.iter().map(|part| part.source).collect() })
    }
}

fn has_split(source: &Source, split: Split) -> bool {
    split.read_from(&source.settings).patterns(&source.settings).is_some()
}

/// Leaves each source only the settings of `[data]` that it can use, and refuses one that none can.
fn share_out_settings(shared: &config::Data, sources: &mut [Source], split: Split) -> Result<()> {
    let mut unused = row_settings(shared);
    for source in sources {
        let own_split = match (has_split(source, split), split) {
            (true, _) => split,
            (false, Split::Train) => Split::Validation,
            (false, Split::Validation) => continue,
        };
        drop_unused(source, own_split).map_err(|error| source.explain(error))?;
        let own = row_settings(&source.settings);
        unused.retain(|key, _| !own.contains_key(key) || source.sets(key));
    }
    match unused.keys().next() {
        Some(key) if split == Split::Train => Err(Error::config(key, "would have no effect on any of data.sources")),
        _ => Ok(()),
    }
}

impl MixReader {
    /// The part that has the row at `index`, and the row's index there.
    fn locate(&self, mut index: usize) -> (usize, usize) {
        let mut part = 0;
        while index >= self.datasets[part].len() {
            index -= self.datasets[part].len();
            part += 1;
        }
        (part, index)
    }

    pub fn row(&self, index: usize) -> Result<Row> {
        let (part, index) = self.locate(index);
        self.datasets[part].row(index)
    }

    /// Packs the rows at `indices` for one data-parallel rank, and reads only that rank's rows whole.
    pub fn read_step(&self, indices: &[usize], packer: &Packer, rank: usize) -> Result<PackedStep> {
        let places = Vec::from_iter(indices.iter().map(|&index| self.locate(index)));
        let outlines = places.iter().map(|&(part, index)| self.datasets[part].outline(index, packer.share_prefixes));
        let outlines = outlines.collect::<Result<Vec<_>>>()?;
        let mut packed = packer.pack_outlines(&outlines, rank, |row| self.row(indices[row]))?;
        packed.note_sources(&Vec::from_iter(places.iter().map(|&(part, _)| self.sources[part])));
        Ok(packed)
    }
}
