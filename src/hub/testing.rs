//! Small model folders for tests.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::ModelFolder;

pub const MARKERS: [&str; 7] =
    ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"];
pub const VOCAB_SIZE: usize = 300;
/// Some of these merges cross places where a pre-tokenizer may split, so that a wrong split changes the ids.
const MERGES: [&str; 12] = ["Ġ a", "a b", "Ġ Ġ", "Ċ Ċ", "1 2", "12 3", "Ġ 1", "' s", ". Ċ", "Ã ©", "Ġa b", "Ġ Ã"];

/// A folder with these files, which lasts as long as the `TempDir`.
pub fn folder_with(files: &[(&str, &str)]) -> (TempDir, ModelFolder) {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let folder = ModelFolder::new(dir.path().into(), None);
    (dir, folder)
}

/// A byte-level `tokenizer.json`. `special_tokens` get the first ids, and the first of them is added as BOS.
pub fn tokenizer_file(special_tokens: &[&str]) -> Value {
    let mut alphabet: Vec<_> = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
    alphabet.sort();
    let tokens = special_tokens.iter().map(|token| token.to_string()).chain(alphabet.into_iter().map(String::from));
    let tokens = tokens.chain(MERGES.map(|merge| merge.replace(' ', "")));
    let vocab: Map<_, _> = tokens.enumerate().map(|(id, token)| (token, json!(id))).collect();
    let added = special_tokens.iter().enumerate().map(|(id, token)| {
        json!({"id": id, "content": token, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let template = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": template,
                           "special_tokens": {"bos": {"id": "bos", "ids": [0], "tokens": [special_tokens[0]]}}},
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES},
    })
}

/// A model with no weights and no chat template, whose first two special tokens are BOS and EOS.
pub fn model_with(special_tokens: &[&str]) -> (TempDir, ModelFolder) {
    folder_with(&[
        ("config.json", r#"{"model_type": "llama"}"#),
        ("tokenizer.json", &tokenizer_file(special_tokens).to_string()),
        ("tokenizer_config.json", &json!({"bos_token": special_tokens[0], "eos_token": special_tokens[1]}).to_string()),
    ])
}
