use serde_json::{Value, json};

use super::*;
use crate::hub::testing::{MARKERS, folder_with, model_with, tokenizer_file};

fn load(file: &Value, settings: Value) -> Tokenizer {
    let file = file.to_string();
    let settings = settings.to_string();
    let (_dir, folder) =
        folder_with(&[("config.json", "{}"), ("tokenizer.json", &file), ("tokenizer_config.json", &settings)]);
    Tokenizer::load(&folder).unwrap()
}

fn tokenize(tokenizer: &Tokenizer, text: &str) -> Vec<String> {
    tokenizer.encode(text).unwrap().ids.iter().map(|&id| tokenizer.backend.id_to_token(id).unwrap()).collect()
}

#[test]
fn the_fast_path_gives_the_backends_ids_and_spans() {
    let file = tokenizer_file(&MARKERS);
    let qwen = load(&file, json!({"tokenizer_class": "Qwen2Tokenizer"}));
    let mut llama3 = file.clone();
    llama3["pre_tokenizer"] = json!(qwen.backend.get_pre_tokenizer());
    let pattern = &mut llama3["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"];
    *pattern = pattern.as_str().unwrap().replace(r"|\p{N}|", r"|\p{N}{1,3}|").into();
    let parts = [
        "a",
        "b",
        "ab",
        " ",
        " ",
        "\n",
        "\r\n",
        "\t",
        "1",
        "123",
        "'s",
        "'S",
        "'",
        ".",
        "é",
        "e\u{301}",
        "東",
        "😀",
        "٣",
        "\u{a0}",
        "\u{85}",
        "\u{2028}",
        "\u{1c}",
        "\u{200b}",
        "\u{ad}",
        "\0",
        "<|im_end|>",
        "<s",
        "ſ",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for tokenizer in [load(&file, json!({})), qwen, load(&llama3, json!({}))] {
        let mut fast_path_count = 0;
        for _ in 0..3000 {
            let text: String = (0..random.usize(0..12)).map(|_| parts[random.usize(..parts.len())]).collect();
            if let Some(encoded) = tokenizer.fast_path.as_ref().unwrap().encode(&tokenizer.backend, &text) {
                assert_eq!(encoded, tokenizer.encode_with_backend(&text).unwrap(), "{text:?}");
                fast_path_count += 1;
            }
        }
        assert!(fast_path_count > 2000);
    }
}

#[test]
fn bytes_map_to_the_backends_alphabet() {
    let ours = (0..=255).map(words::byte_to_char).collect();
    assert_eq!(tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet(), ours);
}

#[test]
fn a_declared_class_decides_how_text_is_split() {
    let mut file = tokenizer_file(&MARKERS);
    let digits = json!({"type": "Digits", "individual_digits": true});
    file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [digits, file["pre_tokenizer"]]});
    let split = |class: &str| tokenize(&load(&file, json!({"tokenizer_class": class})), "123.\n").join(" ");
    assert_eq!(split("PreTrainedTokenizerFast"), "1 2 3 . Ċ");
    assert_eq!(split("LlamaTokenizerFast"), "1 2 3 . Ċ");
    assert_eq!(split("GPT2Tokenizer"), "123 . Ċ");
    assert_eq!(split("Qwen2TokenizerFast"), "1 2 3 .Ċ");
}

#[test]
fn llamas_class_puts_a_space_after_a_special_token_only_if_legacy() {
    let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5});
    let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"]}});
    let split =
        |legacy| tokenize(&load(&file, json!({"tokenizer_class": "LlamaTokenizer", "legacy": legacy})), "a</s>a");
    assert_eq!(split(false), ["▁a", "</s>", "a"]);
    assert_eq!(split(true), ["▁a", "</s>", "▁a"]);
}

#[test]
fn a_document_starts_with_bos_and_ends_in_one_eos() {
    let (_dir, folder) = model_with(&MARKERS);
    let tokenizer = Tokenizer::load(&folder).unwrap();
    for text in ["ab", "ab</s>"] {
        assert_eq!(tokenizer.encode_document(text).unwrap().ids, [0, tokenizer.id("ab").unwrap(), 1]);
    }
}

#[test]
fn padding_and_truncation_saved_in_the_file_do_not_apply() {
    let mut file = tokenizer_file(&MARKERS);
    file["pre_tokenizer"]["use_regex"] = false.into();
    file["truncation"] = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    file["padding"] =
        json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"});
    assert_eq!(tokenize(&load(&file, json!({})), "wxyz"), ["w", "x", "y", "z"]);
}

#[test]
fn a_vocabulary_and_merges_make_a_tokenizer() {
    let (_dir, folder) = folder_with(&[
        ("config.json", r#"{"model_type": "opt"}"#),
        ("vocab.json", r#"{"<pad>": 0, "</s>": 1, "a": 2, "Ġ": 3, "Ġa": 4}"#),
        ("merges.txt", "#version: 0.2\nĠ a\n"),
        ("tokenizer_config.json", r#"{"add_bos_token": true, "bos_token": "<pad>"}"#),
        ("special_tokens_map.json", r#"{"bos_token": {"content": "</s>"}, "eos_token": "</s>", "unk_token": "</s>"}"#),
        ("added_tokens.json", r#"{"<y>": 6, "<x>": 5}"#),
    ]);
    assert_eq!(Tokenizer::load(&folder).unwrap().encode_document("a a<y></s><x>").unwrap().ids, [1, 2, 4, 6, 1, 5, 1]);
}

#[test]
fn a_folder_without_a_usable_tokenizer_is_explained() {
    for (file, text, advice) in [
        ("tokenizer.model", "", "save('tokenizer.json')"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("vocab.json", "{}", "merges.txt"),
    ] {
        let (_dir, folder) = folder_with(&[("config.json", "{}"), (file, text)]);
        assert!(Tokenizer::load(&folder).err().unwrap().to_string().contains(advice));
    }
}
