//! `train.freeze`.

use std::collections::{BTreeMap, BTreeSet};

use glob::Pattern;

use super::file_names::{ExpertFiles, FileNames};
use super::model::ModelSpec;
use crate::error::{Error, Result};
use crate::model::params::Parameter;

const FREEZE: &str = "train.freeze";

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
