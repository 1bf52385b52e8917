//! Adding special tokens to a model's tokenizer files.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::Tokenizer;
use super::load::{TOKENIZER_JSON, read_settings};
use crate::error::{Error, Result};
use crate::hub::{ModelFolder, TOKENIZER_CONFIG};

const KEY: &str = "model.add_tokens";

impl ModelFolder {
    /// Gives the `tokens` the ids after the tokenizer's last, and returns those.
    pub fn add_tokens(&mut self, tokens: &[String]) -> Result<Range<usize>> {
        let old = Tokenizer::load(self)?;
        if let Some(token) = tokens.iter().find(|token| old.id(token).is_some()) {
            let problem = format!(
                "the tokenizer has {token:?} already, so leave it out. To train it under LoRA, list it in \
                 lora.train_tokens"
            );
            return Err(Error::config(KEY, problem));
        }
        let first = old.backend.get_vocab(true).into_values().max().map_or(0, |last| last + 1);
        // Both files then list every added token, so that no reader has an id left to choose.
        let mut added = BTreeMap::from_iter(old.backend.get_added_tokens_decoder());
        added.extend((first..).zip(tokens.iter().map(|token| AddedToken::from(token, true))));

        let mut settings = Value::Object(read_settings(self)?);
        for (_, token) in
            settings.as_object_mut().expect("it is a table").iter_mut().filter(|(key, _)| names_tokens(key))
        {
            keep_only_text(token);
        }
        settings["added_tokens_decoder"] = json!(added);
        self.edit(TOKENIZER_CONFIG, &settings);
        if let Some(definition) = self.optional_object(TOKENIZER_JSON)? {
            let with_id = |(id, token): (&u32, &AddedToken)| {
                let mut entry = json!(token);
                entry["id"] = json!(id);
                entry
            };
            let mut definition = Value::Object(definition);
            definition["added_tokens"] = added.iter().map(with_id).collect();
            self.edit(TOKENIZER_JSON, &definition);
        }

        let new = Tokenizer::load(self)?;
        if added.iter().any(|(&id, token)| new.id(&token.content) != Some(id)) {
            return Err(Error::config(
                KEY,
                "the tokenizer's ids have gaps, so new tokens would take ids that are in use",
            ));
        }
        self.new_tokens.extend(tokens.iter().cloned());
        Ok(first as usize..first as usize + tokens.len())
    }

    /// The added tokens of this folder's `tokenizer.json`, if it has one, to which `other` gives another id or none.
    pub fn tokens_missing_from(&self, other: &Self) -> Result<Vec<String>> {
        let Some(definition) = self.optional_object(TOKENIZER_JSON)? else { return Ok(Vec::new()) };
        let other = Tokenizer::load(other)?;
        let added = definition.get("added_tokens").and_then(Value::as_array).into_iter().flatten();
        let missing = added.filter_map(|entry| {
            let token = entry["content"].as_str()?;
            (other.id(token).map(u64::from) != entry["id"].as_u64()).then(|| token.to_owned())
        });
        Ok(missing.collect())
    }
}

fn names_tokens(key: &str) -> bool {
    key.ends_with("_token") || key.ends_with("_special_tokens")
}

/// `special_tokens_map.json` may give a token with its flags, in a form that transformers does not read from
/// `tokenizer_config.json`. There the flags are in `added_tokens_decoder`.
fn keep_only_text(token: &mut Value) {
    match token {
        Value::Array(tokens) => tokens.iter_mut().for_each(keep_only_text),
        _ if token["content"].is_string() => *token = token["content"].take(),
        _ => {}
    }
}
