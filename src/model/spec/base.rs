//! Which of the base's parameters are frozen, quantised or given new rows.

use std::collections::BTreeSet;
use std::ops::Range;

use glob::Pattern;
use regex::RegexSet;

use super::file_names::FileNames;
use crate::model::params::{Format, Parameter, Role};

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
    pub(super) frozen_tensors: BTreeSet<String>,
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
