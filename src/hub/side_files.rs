//! A model's files other than its weights, as they are written to a checkpoint or an export.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Map, Value, json};

use super::files::{NAMED_TEMPLATES_DIR, PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, is_named_template, is_side_file};
use super::{
    CONFIG, DEFAULT_TEMPLATE, ModelFolder, TOKENIZER_CONFIG, Templates, TrainedTemplate, special_token_setting,
};
use crate::error::{FileContext, Result};
use crate::files::readable_entries;

pub(super) const GENERATION_CONFIG: &str = "generation_config.json";

const SPECIAL_TOKEN_IDS: [&str; 3] = ["bos_token_id", "eos_token_id", "pad_token_id"];

/// A model's small files, by name.
pub type SideFiles = BTreeMap<String, Vec<u8>>;

/// The config, tokenizer and other small files at the top of `base`.
/// A `template` replaces the base's own, and its end-of-turn token becomes a stop token.
pub fn side_files(base: &ModelFolder, template: Option<&TrainedTemplate>) -> Result<SideFiles> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(&base.dir).in_file(&base.dir)? {
        let path = entry.in_file(&base.dir)?.path();
        let Some(name) = path.file_name().and_then(|name| name.to_str()) else { continue };
        let Ok(metadata) = fs::metadata(&path) else { continue };
        if metadata.is_file() && is_side_file(name, metadata.len()) {
            files.insert(name.to_owned(), fs::read(&path).in_file(&path)?);
        }
    }
    files.extend(base.edited.iter().map(|(name, text)| (name.clone(), text.clone().into())));
    if let Some(template) = template {
        set_templates(base, &template.sources, &mut files)?;
    } else if has_named_templates(base) {
        set_templates(base, &base.chat_templates()?, &mut files)?;
    }
    // An adapter's folder has no config.json, so generation_config.json is the only place for its stop tokens.
    if template.is_some() || !files.contains_key(GENERATION_CONFIG) {
        let stop_tokens = template.map_or(&[][..], |template| &template.stop_tokens);
        files.insert(GENERATION_CONFIG.into(), pretty_json(generation_config(base, stop_tokens)?));
    }
    Ok(files)
}

impl ModelFolder {
    /// The ids at which the model's own generation stops.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        Ok(eos_token_ids(&generation_config(self, &[])?).iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    /// Repeats the special tokens among these `changes` to `config.json` in the file that generation reads them from.
    pub fn edit_generation_config(&mut self, changes: &Value) -> Result<()> {
        for key in SPECIAL_TOKEN_IDS {
            if let (Some(id), Some(mut config)) = (changes.get(key), self.optional_object(GENERATION_CONFIG)?) {
                config.insert(key.into(), id.clone());
                self.edit(GENERATION_CONFIG, &config.into());
            }
        }
        Ok(())
    }
}

fn has_named_templates(base: &ModelFolder) -> bool {
    let mut entries = readable_entries(&base.dir.join(NAMED_TEMPLATES_DIR));
    entries.any(|entry| is_named_template(&format!("{NAMED_TEMPLATES_DIR}/{}", entry.file_name().display())))
}

/// Every version of transformers reads templates from `tokenizer_config.json`. Newer versions prefer a template file,
/// so the two must agree.
fn set_templates(base: &ModelFolder, sources: &Templates, files: &mut SideFiles) -> Result<()> {
    files.remove(TEMPLATE_FILE);
    // A processor prefers this file of its own, so it stays only if the template has not changed.
    if *sources != base.chat_templates()? {
        files.remove(PROCESSOR_TEMPLATE_FILE);
    }
    let entry = match sources.get(DEFAULT_TEMPLATE) {
        Some(source) if sources.len() == 1 => {
            files.insert(TEMPLATE_FILE.into(), source.clone().into_bytes());
            json!(source)
        }
        _ => sources.iter().map(|(name, source)| json!({"name": name, "template": source})).collect(),
    };
    let mut config = base.optional_object(TOKENIZER_CONFIG)?.unwrap_or_default();
    config.insert("chat_template".into(), entry);
    files.insert(TOKENIZER_CONFIG.into(), pretty_json(config));
    Ok(())
}

fn generation_config(base: &ModelFolder, stop_tokens: &[u32]) -> Result<Map<String, Value>> {
    let mut config = match base.optional_object(GENERATION_CONFIG)? {
        Some(config) => config,
        None => {
            let model_config = base.optional_object(CONFIG)?.unwrap_or_default().into();
            let entry = |key: &str| (key.to_owned(), special_token_setting(&model_config, key).clone());
            let entries = SPECIAL_TOKEN_IDS.map(entry);
            entries.into_iter().filter(|(_, id)| !id.is_null()).collect()
        }
    };
    let mut eos_ids = eos_token_ids(&config);
    let missing: Vec<_> = stop_tokens.iter().map(|id| json!(id)).filter(|id| !eos_ids.contains(id)).collect();
    if !missing.is_empty() {
        eos_ids.extend(missing);
        config.insert("eos_token_id".into(), eos_ids.into());
        // With this flag, transformers may rebuild the settings from config.json and lose the new stop token.
        config.shift_remove("_from_model_config");
    }
    Ok(config)
}

/// A config's `eos_token_id`, which may be one id or a list.
pub(super) fn eos_token_ids(config: &Map<String, Value>) -> Vec<Value> {
    match config.get("eos_token_id") {
        Some(Value::Array(ids)) => ids.clone(),
        Some(Value::Null) | None => Vec::new(),
        Some(id) => vec![id.clone()],
    }
}

fn pretty_json(object: Map<String, Value>) -> Vec<u8> {
    format!("{:#}\n", Value::Object(object)).into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::testing::folder_with;

    fn export(base: &ModelFolder, template: Option<&TrainedTemplate>) -> (tempfile::TempDir, ModelFolder) {
        let (dir, folder) = folder_with(&[]);
        for (name, bytes) in side_files(base, template).unwrap() {
            fs::write(dir.path().join(name), bytes).unwrap();
        }
        (dir, folder)
    }

    fn trained(stop: u32) -> TrainedTemplate {
        TrainedTemplate { sources: [(DEFAULT_TEMPLATE.into(), "new".into())].into(), stop_tokens: vec![stop] }
    }

    #[test]
    fn links_are_followed_and_weights_and_trainer_leftovers_are_not_copied() {
        let names = [CONFIG, "model.safetensors", "model.safetensors.index.json", "trainer_state.json", "runs/a.txt"];
        let (_base_dir, base) = folder_with(&names.map(|name| (name, "{}")));
        std::os::unix::fs::symlink("runs/a.txt", base.dir.join("LICENSE")).unwrap();
        let (_dir, out) = export(&base, None);
        assert_eq!(
            Vec::from_iter(side_files(&base, None).unwrap().into_keys()),
            ["LICENSE", CONFIG, GENERATION_CONFIG]
        );
        assert!(out.dir.join(CONFIG).is_file() && fs::symlink_metadata(out.dir.join("LICENSE")).unwrap().is_file());
    }

    #[test]
    fn the_trained_template_replaces_the_bases_in_both_places() {
        let (_base_dir, base) = folder_with(&[
            (TEMPLATE_FILE, "old"),
            ("additional_chat_templates/tool_use.jinja", "old"),
            (TOKENIZER_CONFIG, r#"{"eos_token": "x", "chat_template": "older"}"#),
        ]);
        let (_dir, out) = export(&base, Some(&trained(7)));
        assert_eq!(out.chat_templates().unwrap(), trained(7).sources);
        let config = out.optional_object(TOKENIZER_CONFIG).unwrap().unwrap();
        assert_eq!(Value::Object(config), json!({"eos_token": "x", "chat_template": "new"}));

        let (_dir, untouched) = export(&base, None);
        assert_eq!(untouched.chat_templates().unwrap(), base.chat_templates().unwrap());
        assert_eq!(base.chat_templates().unwrap().len(), 2);
    }

    #[test]
    fn a_processors_template_is_read_and_stays_unless_another_was_trained() {
        let (_base_dir, base) = folder_with(&[
            (CONFIG, r#"{"text_config": {"eos_token_id": 2}}"#),
            (PROCESSOR_TEMPLATE_FILE, r#"{"chat_template": "own"}"#),
        ]);
        let own = TrainedTemplate { sources: base.chat_templates().unwrap(), stop_tokens: vec![7] };
        assert_eq!(own.sources[DEFAULT_TEMPLATE], "own");
        let (_dir, out) = export(&base, Some(&own));
        assert!(out.dir.join(PROCESSOR_TEMPLATE_FILE).exists());
        assert_eq!(out.optional_object(GENERATION_CONFIG).unwrap().unwrap()["eos_token_id"], json!([2, 7]));
        assert!(!side_files(&base, Some(&trained(7))).unwrap().contains_key(PROCESSOR_TEMPLATE_FILE));
    }

    #[test]
    fn the_end_of_turn_token_joins_the_stop_tokens() {
        for (file, before, after) in [
            (GENERATION_CONFIG, r#"{"eos_token_id": 2, "top_k": 3}"#, json!({"eos_token_id": [2, 7], "top_k": 3})),
            (GENERATION_CONFIG, r#"{"eos_token_id": [7, 2]}"#, json!({"eos_token_id": [7, 2]})),
            (CONFIG, r#"{"eos_token_id": 2, "pad_token_id": null, "vocab_size": 9}"#, json!({"eos_token_id": [2, 7]})),
        ] {
            let (_base_dir, base) = folder_with(&[(file, before)]);
            let (_dir, out) = export(&base, Some(&trained(7)));
            assert_eq!(Value::Object(out.optional_object(GENERATION_CONFIG).unwrap().unwrap()), after);
        }
    }
}
