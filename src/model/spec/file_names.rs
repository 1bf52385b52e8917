//! How the names in a model's files differ from those in transformers' module tree.

/// The start of some names in the module tree, and what the files have in its place.
#[derive(Clone, Copy, Debug)]
pub struct Prefix {
    pub module: &'static str,
    pub stored: &'static str,
}

#[derive(Clone, Debug, Default)]
pub struct FileNames {
    /// How transformers saves the model.
    pub usual: Vec<Prefix>,
    /// Other spellings that transformers loads. It always loads the module tree's own.
    pub others: Vec<Prefix>,
    /// Whether an export takes along the tensors that are not the text model's, such as a vision tower's.
    pub carries_other_tensors: bool,
}

impl Prefix {
    fn to_stored(self, name: &str) -> Option<String> {
        name.strip_prefix(self.module).map(|rest| format!("{}{rest}", self.stored))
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

    /// Each name that the files may give to the module tree's `name`.
    pub fn spellings(&self, name: &str) -> Vec<String> {
        let renamed = self.usual.iter().chain(&self.others).filter_map(|prefix| prefix.to_stored(name));
        [name.to_owned()].into_iter().chain(renamed).collect()
    }
}
