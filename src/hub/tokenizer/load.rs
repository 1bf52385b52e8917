//! Builds a tokenizer from a folder's files, by transformers 5's rules.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, PostProcessorWrapper};
use xxhash_rust::xxh3::Xxh3;

use super::class::Class;
use super::words::WordEncoder;
use super::{SpecialIds, Tokenizer};
use crate::error::{Error, FileContext, Result};
use crate::hub::files::{TOKENIZER_FILES, refuse_lfs_pointer};
use crate::hub::{ModelFolder, TOKENIZER_CONFIG, special_token_setting};

pub const TOKENIZER_JSON: &str = "tokenizer.json";
/// If the vocabulary lacks some of these tokens, transformers gives them new ids in this order.
const STANDARD_NAMES: [&str; 12] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    // The rest are Code Llama's.
    "prefix_token",
    "middle_token",
    "suffix_token",
    "eot_token",
    "fill_token",
];

pub fn load(folder: &ModelFolder) -> Result<Tokenizer> {
    let has_tokenizer_json = folder.dir.join(TOKENIZER_JSON).is_file();
    let mut backend =
        if has_tokenizer_json { from_tokenizer_json(folder)? } else { from_vocabulary_and_merges(folder)? };
    let settings = read_settings(folder)?;
    let model_config = folder.config()?;
    let class = Class::of(&settings, &model_config, &backend, has_tokenizer_json);
    let settings_error = |problem| Error::input(folder.dir.join(TOKENIZER_CONFIG).display(), problem);
    let mut named_tokens = named_tokens(&settings, class);
    if let Some(class) = class {
        class.apply(&settings, named_tokens.get("unk_token"), &mut backend).map_err(settings_error)?;
    }
    add_tokens(folder, &settings, &named_tokens, &mut backend)?;
    // If the tokenizer names no EOS, transformers' generic class has none. We take the one in the model's config.
    let model_eos = special_token_setting(&model_config, "eos_token_id");
    let model_eos = model_eos.as_u64().or(model_eos[0].as_u64());
    if let Some(token) = model_eos.and_then(|id| backend.id_to_token(id.try_into().ok()?)) {
        named_tokens.entry("eos_token".into()).or_insert(token);
    }
    backend.with_padding(None).with_truncation(None).map_err(settings_error)?;
    let named_token_ids = |name| match named_tokens.get(name).and_then(|token| backend.token_to_id(token)) {
        Some(id) => vec![id],
        None => Vec::new(),
    };
    let is_set = |flag| settings.get(flag) == Some(&Value::Bool(true));
    let special_ids = match class {
        _ if !has_tokenizer_json => SpecialIds {
            prefix: if is_set("add_bos_token") { named_token_ids("bos_token") } else { Vec::new() },
            suffix: if is_set("add_eos_token") { named_token_ids("eos_token") } else { Vec::new() },
        },
        // These two classes replace the file's post-processor, whatever the settings say.
        Some(Class::CodeLlama) => SpecialIds { prefix: named_token_ids("bos_token"), suffix: Vec::new() },
        Some(Class::GptNeoX) => SpecialIds::default(),
        _ => special_ids_from_post_processor(&backend).map_err(settings_error)?,
    };
    backend.with_post_processor(None::<PostProcessorWrapper>);

    // This hash is part of the data cache's keys, and it includes the name of the `Class` variant.
    let mut identity = Xxh3::new();
    identity.update(format!("{class:?} {named_tokens:?}").as_bytes());
    for name in TOKENIZER_FILES {
        let content = folder.bytes(name).unwrap_or_default();
        identity.update(&xxhash_rust::xxh3::xxh3_128(&content).to_le_bytes());
    }
    Ok(Tokenizer {
        fast_path: WordEncoder::new(&backend),
        backend,
        special_ids,
        named_tokens,
        identity: identity.digest128(),
    })
}

fn from_tokenizer_json(folder: &ModelFolder) -> Result<tokenizers::Tokenizer> {
    let path = folder.dir.join(TOKENIZER_JSON);
    refuse_lfs_pointer(&path)?;
    folder.text(TOKENIZER_JSON)?.parse().in_file(&path)
}

fn from_vocabulary_and_merges(folder: &ModelFolder) -> Result<tokenizers::Tokenizer> {
    let vocabulary = folder.dir.join("vocab.json");
    let merges = folder.dir.join("merges.txt");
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

/// Reads `tokenizer_config.json`. In older folders, where that has no `added_tokens_decoder`, the entries of
/// `special_tokens_map.json` override it.
pub fn read_settings(folder: &ModelFolder) -> Result<Map<String, Value>> {
    let mut settings = folder.optional_object(TOKENIZER_CONFIG)?.unwrap_or_default();
    if !settings.contains_key("added_tokens_decoder") {
        settings.extend(folder.optional_object("special_tokens_map.json")?.unwrap_or_default());
    }
    Ok(settings)
}

fn named_tokens(settings: &Map<String, Value>, class: Option<Class>) -> BTreeMap<String, String> {
    let mut named = BTreeMap::new();
    for &(name, token) in class.map(Class::default_tokens).unwrap_or_default() {
        // A setting of null removes the class's default.
        if !settings.contains_key(name) {
            named.insert(name.to_owned(), token.to_owned());
        }
    }
    let mut given: Vec<_> = settings.iter().filter(|(name, _)| name.ends_with("_token")).collect();
    if let Some(Value::Object(extra)) = settings.get("extra_special_tokens") {
        given.extend(extra);
    }
    for (name, token) in given {
        if let Some(token) = added_token(token, true) {
            named.insert(name.clone(), token.content);
        }
    }
    named
}

/// Reads a token that is given as its text, or as an object with its flags.
fn added_token(token: &Value, special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str()).filter(|content| !content.is_empty())?;
    let flag = |name, default| token[name].as_bool().unwrap_or(default);
    let special = flag("special", special);
    let token = AddedToken::from(content, special).normalized(flag("normalized", !special));
    Some(token.lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false)).single_word(flag("single_word", false)))
}

/// Registers the added tokens that the side files list, since `tokenizer.json` may lack them.
fn add_tokens(
    folder: &ModelFolder,
    settings: &Map<String, Value>,
    named: &BTreeMap<String, String>,
    backend: &mut tokenizers::Tokenizer,
) -> Result<()> {
    let special = special_tokens(settings, named);
    let mut by_id = BTreeMap::new();
    if let Some(Value::Object(tokens)) = settings.get("added_tokens_decoder") {
        for (id, token) in tokens {
            if let Ok(id) = id.parse::<u64>()
                && let Some(token) = added_token(token, false)
            {
                by_id.insert(id, token);
            }
        }
    } else {
        let known = backend.get_added_vocabulary().get_vocab();
        for (text, id) in folder.optional_object("added_tokens.json")?.unwrap_or_default() {
            if let Some(id) = id.as_u64()
                && !known.contains_key(&text)
            {
                let is_special = special.iter().any(|token| token.content == text);
                by_id.insert(id, AddedToken::from(text, is_special));
            }
        }
    }
    backend.add_tokens(by_id.into_values()).in_file(&folder.dir)?;
    let known = backend.get_added_vocabulary().get_vocab();
    let new: Vec<_> = special.into_iter().filter(|token| !known.contains_key(&token.content)).collect();
    backend.add_tokens(new).in_file(&folder.dir)?;
    Ok(())
}

/// The special tokens in the order in which transformers adds them. A token may appear more than once.
fn special_tokens(settings: &Map<String, Value>, named: &BTreeMap<String, String>) -> Vec<AddedToken> {
    let mut special = Vec::new();
    let standard = STANDARD_NAMES.iter().filter_map(|name| named.get_key_value(*name));
    for (name, text) in standard.chain(named) {
        // The settings may give the token's flags as well as its text.
        if let Some(token) = added_token(settings.get(name).unwrap_or(&json!(text)), true) {
            special.push(token);
        }
    }
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        if let Some(Value::Array(tokens)) = settings.get(key) {
            special.extend(tokens.iter().filter_map(|token| added_token(token, true)));
        }
    }
    special
}

/// Runs the post-processor on one placeholder token, to see what it puts before and after a text.
fn special_ids_from_post_processor(backend: &tokenizers::Tokenizer) -> tokenizers::Result<SpecialIds> {
    const PLACEHOLDER: u32 = u32::MAX;
    let text = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(PLACEHOLDER, String::new(), (0, 0))], 0);
    let processed = backend.post_process(text, None, true)?;
    let mut parts = processed.get_ids().split(|&id| id == PLACEHOLDER);
    let prefix = parts.next().unwrap_or_default().to_vec();
    let suffix = parts.next().unwrap_or_default().to_vec();
    Ok(SpecialIds { prefix, suffix })
}
