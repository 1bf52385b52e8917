//! Which of the base's parameters are frozen, quantised or given new rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use glob::Pattern;
use regex::RegexSet;

use super::file_names::{ExpertFiles, FileNames};
use super::model::ModelSpec;
use crate::error::{Error, Result};
use crate::model::params::{Format, Parameter, Role};

const FREEZE: &str = "train.freeze";

#[derive(Clone, Debug, Default)]
pub struct BaseSpec {
    /// The ids of the tokens that the run adds. The weight files may end before their rows.
    pub new_tokens: Range<usize>,
    /// Whether every projection is quantised as it loads.
    pub quantizes: bool,
    /// Set where bitsandbytes saved the base in NF4. It matches the modules that were left as they were.
    pub skipped_by_bitsandbytes: Option<RegexSet>,
    /// The globs of `train.freeze` that match no parameter, and so must match a tensor that is only taken along.
    pub globs_for_carried: Vec<Pattern>,
    /// As the module tree names them.
    frozen_tensors: BTreeSet<String>,
}

impl BaseSpec {
    pub(super) fn apply_to(&self, parameter: &mut Parameter, names: &FileNames) {
        parameter.is_trained &= !self.frozen_tensors.contains(&parameter.file.tensor);
        // bitsandbytes quantises linear modules, and transformers' experts are none.
        let is_saved_so = self.skipped_by_bitsandbytes.as_ref().is_some_and(|skipped| {
            let spellings = || names.spellings(parameter.lora_target());
            parameter.expert.is_none() && !spellings().iter().any(|module| skipped.is_match(module))
        });
        if parameter.role == Role::Projection && (self.quantizes || is_saved_so) {
            parameter.format = Format::Nf4;
        }
    }
}

impl ModelSpec {
    /// Freezes the tensors that match one of the `globs`, under any name that the model's files may give them.
    pub fn freeze(&mut self, globs: &[String]) -> Result<()> {
        if globs.is_empty() {
            return Ok(());
        }
        let parse =
            |glob: &String| Pattern::new(glob).map_err(|error| Error::config(FREEZE, format!("{glob:?}: {error}")));
        let patterns: Vec<_> = globs.iter().map(parse).collect::<Result<_>>()?;
        let mut unused = BTreeSet::from_iter(&patterns);
        let mut is_frozen_by_tensor = BTreeMap::new();
        let parameters = self.parameters();
        for parameter in &parameters {
            let names = self.file_names.all_names_of(parameter);
            let matching = Vec::from_iter(patterns.iter().filter(|glob| names.iter().any(|name| glob.matches(name))));
            unused.retain(|glob| !matching.contains(glob));
            let tensor = &parameter.file.tensor;
            let is_frozen = !matching.is_empty();
            if *is_frozen_by_tensor.entry(tensor).or_insert(is_frozen) != is_frozen {
                let problem = format!("matches only a part of the experts' {tensor}; freeze all of that, or none");
                return Err(Error::config(FREEZE, problem));
            }
        }
        self.base.globs_for_carried = unused.into_iter().cloned().collect();
        if !self.file_names.carries_other_tensors {
            self.require_globs_to_match(&[])?;
        }
        if parameters.iter().all(|parameter| !parameter.is_trained || is_frozen_by_tensor[&parameter.file.tensor]) {
            return Err(Error::config(FREEZE, "leaves nothing to train"));
        }
        let frozen = is_frozen_by_tensor.into_iter().filter(|&(_, is_frozen)| is_frozen);
        self.base.frozen_tensors = frozen.map(|(tensor, _)| tensor.clone()).collect();
        Ok(())
    }

    /// `carried` has the names of the files' other tensors, such as a vision tower's, which are never trained anyway.
    pub fn require_globs_to_match(&self, carried: &[&String]) -> Result<()> {
        let mut globs = self.base.globs_for_carried.iter();
        let Some(glob) = globs.find(|glob| !carried.iter().any(|name| glob.matches(name))) else { return Ok(()) };
        let example = self.file_names.usual_name(&self.parameters()[0].file.tensor);
        let problem =
            format!("{:?} matches no tensor. A glob must match a whole name, such as {example}", glob.as_str());
        Err(Error::config(FREEZE, problem))
    }
}

impl FileNames {
    fn all_names_of(&self, parameter: &Parameter) -> BTreeSet<String> {
        let tensors = ExpertFiles::ALL.map(|layout| self.as_stored(parameter, layout).file.tensor);
        let distinct = BTreeSet::from_iter(tensors.iter().chain(&parameter.file.alias));
        distinct.into_iter().flat_map(|tensor| self.spellings(tensor)).collect()
    }
}
