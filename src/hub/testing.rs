//! Small model folders for tests.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::ModelFolder;

pub const MARKERS: [&str; 7] =
    ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"];
pub const VOCAB_SIZE: usize = 300;
/// Some join across what a word pattern may split, so that a wrong split changes the ids.
const MERGES: [&str; 12] = ["Ġ a", "a b", "Ġ Ġ", "Ċ Ċ", "1 2", "12 3", "Ġ 1", "' s", ". Ċ", "Ã ©", "Ġa b", "Ġ Ã"];

/// A folder with these files, which lasts as long as the `TempDir`.
pub fn folder_with(files: &[(&str, &str)]) -> (TempDir, ModelFolder) {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let folder = ModelFolder { dir: dir.path().into(), revision: None };
    (dir, folder)
}

/// A byte-level `tokenizer.json`. The markers have the first ids, and a plain text starts with the first of them.
pub fn tokenizer_file(markers: &[&str]) -> Value {
    let mut letters: Vec<_> = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
    letters.sort();
    let tokens = markers.iter().map(|marker| marker.to_string()).chain(letters.into_iter().map(String::from));
    let tokens = tokens.chain(MERGES.map(|merge| merge.replace(' ', "")));
    let vocab: Map<_, _> = tokens.enumerate().map(|(id, token)| (token, json!(id))).collect();
    let added = markers.iter().enumerate().map(|(id, marker)| {
        json!({"id": id, "content": marker, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let frame = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "post_processor": {"type": "TemplateProcessing", "single": frame, "pair": frame,
                           "special_tokens": {"bos": {"id": "bos", "ids": [0], "tokens": [markers[0]]}}},
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES},
    })
}

/// A model with no weights and no chat template, whose first two markers are BOS and EOS.
pub fn model_with(markers: &[&str]) -> (TempDir, ModelFolder) {
    folder_with(&[
        ("config.json", r#"{"model_type": "llama"}"#),
        ("tokenizer.json", &tokenizer_file(markers).to_string()),
        ("tokenizer_config.json", &json!({"bos_token": markers[0], "eos_token": markers[1]}).to_string()),
    ])
}
