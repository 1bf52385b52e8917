//! Builds a tokenizer from a folder's files, by transformers 5's rules.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};
use xxhash_rust::xxh3::Xxh3;

use super::Tokenizer;
use super::words::{ONE_DIGIT, WordEncoder, recent_words};
use crate::error::{Error, FileContext, Result};
use crate::files::read_text;
use crate::hub::files::{TOKENIZER_FILES, refuse_lfs_pointer};
use crate::hub::{ModelFolder, TOKENIZER_CONFIG};

const WHOLE: &str = "tokenizer.json";
/// In the order in which transformers gives ids to those that the vocabulary lacks.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A `tokenizer_class` that takes only the vocabulary and merges from the files, and splits text in its own way.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Gpt2,
    Qwen2,
    Llama,
}

pub fn load(folder: &ModelFolder) -> Result<Tokenizer> {
    let is_whole = folder.dir.join(WHOLE).is_file();
    let mut core = if is_whole { from_whole_file(folder)? } else { from_vocabulary_and_merges(folder)? };
    let (settings, model) = (settings(folder)?, folder.config()?);
    let class = class(&settings, &model, &core, is_whole);
    let in_settings = |problem| Error::input(folder.dir.join(TOKENIZER_CONFIG).display(), problem);
    if let Some(class) = class {
        impose(class, &settings, &mut core).map_err(in_settings)?;
    }
    let mut named_tokens = named_tokens(&settings, class);
    add_tokens(folder, &settings, &named_tokens, &mut core)?;
    // transformers' generic class would have no EOS here, but the model knows its own.
    let model_eos = model["eos_token_id"].as_u64().or(model["eos_token_id"][0].as_u64());
    if let Some(token) = model_eos.and_then(|id| core.id_to_token(id.try_into().ok()?)) {
        named_tokens.entry("eos_token".into()).or_insert(token);
    }
    core.with_padding(None).with_truncation(None).map_err(in_settings)?;
    let frame = if is_whole {
        frame_from_post_processor(&core).map_err(in_settings)?
    } else {
        let added = |flag, name| {
            let token = named_tokens.get(name).filter(|_| settings.get(flag) == Some(&Value::Bool(true)));
            token.and_then(|token| core.token_to_id(token)).into_iter().collect()
        };
        (added("add_bos_token", "bos_token"), added("add_eos_token", "eos_token"))
    };
    core.with_post_processor(None::<PostProcessorWrapper>);

    let mut identity = Xxh3::new();
    identity.update(format!("{class:?} {named_tokens:?}").as_bytes());
    for name in TOKENIZER_FILES {
        let content = fs::read(folder.dir.join(name)).unwrap_or_default();
        identity.update(&xxhash_rust::xxh3::xxh3_128(&content).to_le_bytes());
    }
    Ok(Tokenizer { shortcut: WordEncoder::new(&core), core, frame, named_tokens, identity: identity.digest128() })
}

fn from_whole_file(folder: &ModelFolder) -> Result<tokenizers::Tokenizer> {
    let path = folder.dir.join(WHOLE);
    refuse_lfs_pointer(&path)?;
    read_text(&path)?.parse().in_file(&path)
}

fn from_vocabulary_and_merges(folder: &ModelFolder) -> Result<tokenizers::Tokenizer> {
    let [vocabulary, merges] = ["vocab.json", "merges.txt"].map(|name| folder.dir.join(name));
    if vocabulary.is_file() && merges.is_file() {
        let model = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
        let place = format!("{} and merges.txt", vocabulary.display());
        return model.map(tokenizers::Tokenizer::new).map_err(|problem| Error::input(place, problem));
    }
    let problem = if folder.dir.join("tokenizer.model").is_file() {
        "its tokenizer is only in SentencePiece's tokenizer.model. Convert that once, in that folder:\n  \
         pip install transformers sentencepiece protobuf\n  \
         python -c \"import transformers as t; \
         t.AutoTokenizer.from_pretrained('.').backend_tokenizer.save('tokenizer.json')\""
    } else {
        "has no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt"
    };
    Err(Error::input(folder.dir.display(), problem))
}

/// `tokenizer_config.json`. In folders from before `added_tokens_decoder`, `special_tokens_map.json` overrides it.
fn settings(folder: &ModelFolder) -> Result<Map<String, Value>> {
    let mut settings = folder.optional_object(TOKENIZER_CONFIG)?.unwrap_or_default();
    if !settings.contains_key("added_tokens_decoder") {
        settings.extend(folder.optional_object("special_tokens_map.json")?.unwrap_or_default());
    }
    Ok(settings)
}

/// None: `tokenizer.json` holds as it is written.
fn class(settings: &Map<String, Value>, model: &Value, core: &tokenizers::Tokenizer, is_whole: bool) -> Option<Class> {
    let declared = settings.get("tokenizer_class").and_then(Value::as_str).or(model["tokenizer_class"].as_str());
    let is_byte_level = || json!([core.get_pre_tokenizer(), core.get_decoder()]).to_string().contains("\"ByteLevel\"");
    match (declared.map(|name| name.trim_end_matches("Fast")), model["model_type"].as_str()) {
        (_, Some("mistral")) if is_whole => None,
        (Some("Qwen2Tokenizer"), _) | (Some("GPT2Tokenizer"), Some("qwen2")) => Some(Class::Qwen2),
        (Some("GPT2Tokenizer"), _) => Some(Class::Gpt2),
        (Some("LlamaTokenizer"), _) if is_whole && !is_byte_level() => Some(Class::Llama),
        _ if is_whole => None,
        (_, Some("qwen2" | "qwen3")) => Some(Class::Qwen2),
        _ => Some(Class::Gpt2),
    }
}

fn impose(class: Class, settings: &Map<String, Value>, core: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
    let flag = |name| settings.get(name).and_then(Value::as_bool);
    let prefix_space = flag("add_prefix_space").unwrap_or(class == Class::Llama);
    let bytes = |splits: bool| ByteLevel::new(prefix_space, false, splits);
    let (normalizer, splitter) = match class {
        Class::Gpt2 => (Value::Null, json!(bytes(true))),
        Class::Qwen2 => {
            let pattern = json!({"Regex": recent_words(ONE_DIGIT)});
            let words = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
            (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}))
        }
        Class::Llama => {
            let scheme = match (prefix_space, flag("legacy")) {
                (false, _) => "never",
                (true, Some(true)) => "always",
                (true, _) => "first",
            };
            (Value::Null, json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}))
        }
    };
    core.with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&normalizer.to_string())?)?;
    core.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&splitter.to_string())?));
    if class != Class::Llama {
        core.with_decoder(Some(bytes(true)));
    }
    if let tokenizers::ModelWrapper::BPE(model) = core.get_model()
        && (model.ignore_merges || model.dropout.is_some())
    {
        let mut model = model.clone();
        (model.ignore_merges, model.dropout) = (false, None);
        core.with_model(model);
    }
    Ok(())
}

fn named_tokens(settings: &Map<String, Value>, class: Option<Class>) -> BTreeMap<String, String> {
    const END: &str = "<|endoftext|>";
    let defaults: &[_] = match class {
        Some(Class::Gpt2) => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        Some(Class::Qwen2) => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        Some(Class::Llama) => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        None => &[],
    };
    let defaults = defaults.iter().filter(|(name, _)| !settings.contains_key(*name));
    let extra = settings.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let given = settings.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
    let given = given.filter_map(|(name, token)| Some((name.clone(), added_token(token, true)?.content)));
    defaults.map(|&(name, token)| (name.to_owned(), token.to_owned())).chain(given).collect()
}

/// Reads a token that is given as its text, or as an object with its flags.
fn added_token(token: &Value, special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str()).filter(|content| !content.is_empty())?;
    let flag = |name, default| token[name].as_bool().unwrap_or(default);
    let special = flag("special", special);
    let token = AddedToken::from(content, special).normalized(flag("normalized", !special));
    Some(token.lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false)).single_word(flag("single_word", false)))
}

/// Makes whole tokens of those that the side files list and `tokenizer.json` may not.
fn add_tokens(
    folder: &ModelFolder,
    settings: &Map<String, Value>,
    named: &BTreeMap<String, String>,
    core: &mut tokenizers::Tokenizer,
) -> Result<()> {
    let standard = STANDARD_NAMES.iter().filter_map(|name| named.get_key_value(*name));
    let named = standard
        .chain(named)
        .filter_map(|(name, token)| added_token(settings.get(name).unwrap_or(&json!(token)), true));
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|key| settings.get(key).and_then(Value::as_array));
    let special: Vec<_> =
        named.chain(lists.into_iter().flatten().flatten().filter_map(|token| added_token(token, true))).collect();

    let numbered: BTreeMap<u64, AddedToken> = match settings.get("added_tokens_decoder").and_then(Value::as_object) {
        Some(tokens) => {
            tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))).collect()
        }
        None => {
            let mut tokens = folder.optional_object("added_tokens.json")?.unwrap_or_default();
            tokens.retain(|token, _| !core.get_added_vocabulary().get_vocab().contains_key(token));
            let token = |text: &str| AddedToken::from(text, special.iter().any(|token| token.content == text));
            tokens.iter().filter_map(|(text, id)| Some((id.as_u64()?, token(text)))).collect()
        }
    };
    core.add_tokens(numbered.into_values()).in_file(&folder.dir)?;
    let known = core.get_added_vocabulary().get_vocab();
    let new: Vec<_> = special.into_iter().filter(|token| !known.contains_key(&token.content)).collect();
    core.add_tokens(new).map(drop).in_file(&folder.dir)
}

fn frame_from_post_processor(core: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let text = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = core.post_process(text, None, true)?;
    let mut parts = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
    Ok((parts.next().unwrap_or_default(), parts.next().unwrap_or_default()))
}
