//! How the names in a model's files differ from those in transformers' module tree.

use serde::{Deserialize, Serialize};

use crate::model::params::{FileView, Parameter, weight_name};

/// The start of some names in the module tree, and what the files have in its place.
#[derive(Clone, Copy, Debug)]
pub struct Prefix {
    pub module: &'static str,
    pub stored: &'static str,
}

/// A part of some names in the module tree, and what transformers 4 had in its place.
#[derive(Clone, Copy, Debug)]
pub struct Renaming {
    pub current: &'static str,
    pub older: &'static str,
}

/// How a base's files hold its experts. The default is as the module tree does. Checkpoints store this, so that an
/// export can do the same without the base.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertFiles {
    /// Whether each expert's matrices are tensors of their own.
    pub are_separate: bool,
    pub have_older_names: bool,
}

#[derive(Clone, Debug, Default)]
pub struct FileNames {
    /// How transformers saves the model.
    pub usual: Vec<Prefix>,
    /// Other spellings that transformers loads. It always loads the module tree's own.
    pub others: Vec<Prefix>,
    /// These apply, one after another, to files whose experts have the older names.
    pub renamings: &'static [Renaming],
    /// Whether the experts may be packed in MXFP4.
    pub may_be_mxfp4: bool,
    /// Whether an export takes along the tensors that are not the text model's, such as a vision tower's.
    pub carries_other_tensors: bool,
}

impl Prefix {
    fn to_stored(self, name: &str) -> Option<String> {
        name.strip_prefix(self.module).map(|rest| format!("{}{rest}", self.stored))
    }
}

impl ExpertFiles {
    pub const ALL: [Self; 4] = [
        Self { are_separate: false, have_older_names: false },
        Self { are_separate: false, have_older_names: true },
        Self { are_separate: true, have_older_names: false },
        Self { are_separate: true, have_older_names: true },
    ];

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl FileNames {
    /// For a family whose files may also be a bare decoder's, with no `root` before the names.
    pub fn with_optional(root: &'static str) -> Self {
        Self { others: vec![Prefix { module: root, stored: "" }], ..Self::default() }
    }

    pub fn usual_name(&self, name: &str) -> String {
        self.usual.iter().find_map(|prefix| prefix.to_stored(name)).unwrap_or_else(|| name.into())
    }

    pub fn older_name(&self, name: &str) -> String {
        self.renamings.iter().fold(name.into(), |name, renaming| name.replace(renaming.current, renaming.older))
    }

    pub fn older_module(&self, module: &str) -> String {
        self.older_name(&weight_name(module)).trim_end_matches(".weight").into()
    }

    /// Each name by which users may know a `module`, from its files or from either major version of transformers.
    pub fn module_names(&self, module: &str) -> Vec<String> {
        let weights = [module, &self.older_module(module)].map(|name| self.spellings(&weight_name(name))).concat();
        weights.iter().filter_map(|weight| weight.strip_suffix(".weight")).map(String::from).collect()
    }

    /// The same `parameter`, as a view of files that hold their `experts` so.
    pub fn as_stored(&self, parameter: &Parameter, experts: ExpertFiles) -> Parameter {
        let mut stored = parameter.clone();
        if experts.are_separate && parameter.expert.is_some() {
            stored.file = FileView::whole(&parameter.name, &parameter.shape);
        }
        if experts.have_older_names {
            stored.file.tensor = self.older_name(&stored.file.tensor);
        }
        stored
    }

    /// Each name that the files may give to the module tree's `name`.
    pub fn spellings(&self, name: &str) -> Vec<String> {
        let renamed = self.usual.iter().chain(&self.others).filter_map(|prefix| prefix.to_stored(name));
        [name.to_owned()].into_iter().chain(renamed).collect()
    }
}
