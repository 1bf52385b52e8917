//! A fast path for byte-level BPE, which most current models use.
//!
//! On GSM8K with SmolLM2's tokenizer it takes a sixth of the CPU time of the `tokenizers` crate (0.23) alone.
//! The crate tracks the alignment of every byte through every stage, and that is most of what encoding costs. If the
//! only stages are to split by a pattern and to merge each word, a word's tokens can be cached, and their spans follow
//! from their lengths.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use regex::Regex;
use serde_json::{Value, json};
use tokenizers::{Model, ModelWrapper, OffsetReferential, OffsetType};

use super::Encoded;

const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const ONE_DIGIT: &str = r"\p{N}";
const UP_TO_THREE_DIGITS: &str = r"\p{N}{1,3}";
/// Every supported pattern ends with this rule: a run of white space leaves its last character to the next word.
const SPACE_RULE: &str = r"|\s+(?!\S)|\s+";
/// These bound the size of each thread's cache.
const MAX_CACHED_WORDS: usize = 1 << 15;
const MAX_CACHED_WORD_BYTES: usize = 32;

/// The split pattern of Qwen and Llama 3. They differ only in `number`: one digit for Qwen, up to three for Llama 3.
pub fn qwen_llama3_pattern(number: &str) -> String {
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
    format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+{SPACE_RULE}")
}

/// Qwen3.5's pattern counts combining marks as letters.
pub fn qwen3_5_pattern() -> String {
    qwen_llama3_pattern(ONE_DIGIT).replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
}

/// One of the tokens that a word is merged into.
struct WordToken {
    id: u32,
    /// How many bytes of the word it covers.
    length: u32,
}

/// One thread's cache. It belongs to one encoder, and is rebuilt if the thread uses another.
struct WordCache {
    encoder_id: u64,
    /// Each thread has its own copy, since threads that share a regex contend for its scratch space.
    pattern: Regex,
    words: HashMap<Box<str>, Box<[WordToken]>>,
}

thread_local! {
    static CACHE: RefCell<Option<WordCache>> = const { RefCell::new(None) };
}

pub struct WordEncoder {
    id: u64,
    /// The pattern without `SPACE_RULE`, whose look-ahead the regex crate lacks. It matches at the start only.
    pattern: Regex,
}

impl WordEncoder {
    /// Returns `None` unless the fast path is known to give the same result as this tokenizer.
    pub fn new(backend: &tokenizers::Tokenizer) -> Option<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let ModelWrapper::BPE(model) = backend.get_model() else { return None };
        let is_blank = |affix: &Option<String>| affix.as_deref().is_none_or(str::is_empty);
        let is_plain = model.dropout.is_none()
            && is_blank(&model.continuing_subword_prefix)
            && is_blank(&model.end_of_word_suffix);
        if !is_plain {
            return None;
        }
        let pattern = word_pattern(&json!(backend.get_pre_tokenizer()))?;
        let pattern = Regex::new(&format!("^(?:{})", pattern.strip_suffix(SPACE_RULE)?)).ok()?;
        Some(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), pattern })
    }

    /// Returns `None` if this text needs the full pipeline, as when the normalizer changes it.
    pub fn encode(&self, backend: &tokenizers::Tokenizer, text: &str) -> Option<Encoded> {
        let parts = backend.get_added_vocabulary().extract_and_normalize(backend.get_normalizer(), text);
        CACHE.with_borrow_mut(|cache| {
            let cache = match cache {
                Some(cache) if cache.encoder_id == self.id => cache,
                _ => cache.insert(WordCache {
                    encoder_id: self.id,
                    pattern: self.pattern.clone(),
                    words: HashMap::new(),
                }),
            };
            let mut encoded = Encoded::default();
            for (part, (start, end), added_tokens) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
                match added_tokens.as_deref() {
                    Some([token]) => {
                        encoded.ids.push(token.id);
                        encoded.spans.push(start..end);
                    }
                    None if text.get(start..end) == Some(part) => cache.encode(backend, part, start, &mut encoded)?,
                    _ => return None,
                }
            }
            Some(encoded)
        })
    }
}

impl WordCache {
    /// Encodes a part of the text that has no added token and begins at byte `offset`.
    fn encode(
        &mut self,
        backend: &tokenizers::Tokenizer,
        part: &str,
        offset: usize,
        output: &mut Encoded,
    ) -> Option<()> {
        let mut position = 0;
        while position < part.len() {
            let rest = &part[position..];
            let word_length = match self.pattern.find(rest) {
                Some(word) => word.end(),
                None => space_run(rest)?,
            };
            let word = &rest[..word_length];
            let mut emit = |tokens: &[WordToken]| {
                for token in tokens {
                    let end = position + token.length as usize;
                    // A token that holds part of a character spans all of it.
                    let is_boundary = |index: &usize| part.is_char_boundary(*index);
                    let span_start = (0..=position).rfind(is_boundary).unwrap_or(0);
                    let span_end = (end..part.len()).find(is_boundary).unwrap_or(part.len());
                    output.ids.push(token.id);
                    output.spans.push(offset + span_start..offset + span_end);
                    position = end;
                }
            };
            if let Some(tokens) = self.words.get(word) {
                emit(tokens);
                continue;
            }
            let tokens = merge(backend, word)?;
            emit(&tokens);
            if self.words.len() == MAX_CACHED_WORDS {
                self.words.clear();
            }
            if word.len() <= MAX_CACHED_WORD_BYTES {
                self.words.insert(word.into(), tokens);
            }
        }
        Some(())
    }
}

/// The pattern by which this pre-tokenizer splits text into words, if it is one that the fast path supports.
fn word_pattern(pre_tokenizer: &Value) -> Option<String> {
    let is_byte_level = |stage: &Value, use_regex: bool| {
        stage["type"] == "ByteLevel" && stage["add_prefix_space"] == false && stage["use_regex"] == use_regex
    };
    if is_byte_level(pre_tokenizer, true) {
        return Some(GPT2_PATTERN.into());
    }
    let [split, byte_level] = pre_tokenizer["pretokenizers"].as_array()?.as_slice() else { return None };
    let isolates_matches = split["type"] == "Split" && split["behavior"] == "Isolated" && split["invert"] == false;
    if !isolates_matches || !is_byte_level(byte_level, false) {
        return None;
    }
    let supported = [qwen_llama3_pattern(ONE_DIGIT), qwen_llama3_pattern(UP_TO_THREE_DIGITS), qwen3_5_pattern()];
    supported.into_iter().find(|pattern| split["pattern"]["Regex"] == *pattern)
}

/// The length of what `SPACE_RULE` matches at the start of `text`.
fn space_run(text: &str) -> Option<usize> {
    let run = &text[..text.len() - text.trim_start().len()];
    let (last_char_start, _) = run.char_indices().next_back()?;
    let is_single_char = last_char_start == 0;
    let ends_text = run.len() == text.len();
    Some(if is_single_char || ends_text { run.len() } else { last_char_start })
}

/// Applies the BPE merges to one word. Returns `None` if the vocabulary lacks one of the word's bytes.
fn merge(backend: &tokenizers::Tokenizer, word: &str) -> Option<Box<[WordToken]>> {
    let mapped: String = word.bytes().map(byte_to_char).collect();
    let tokens = backend.get_model().tokenize(&mapped).ok()?;
    let is_complete = tokens.iter().flat_map(|token| token.value.chars()).eq(mapped.chars());
    if !is_complete {
        return None;
    }
    Some(tokens.iter().map(|token| WordToken { id: token.id, length: token.value.chars().count() as u32 }).collect())
}

/// The printable character that stands for a byte in the vocabulary.
pub fn byte_to_char(byte: u8) -> char {
    let code = match u32::from(byte) {
        byte @ 0..=32 => 256 + byte,
        byte @ 127..=160 => 256 + 33 + byte - 127,
        173 => 256 + 67,
        byte => byte,
    };
    char::from_u32(code).expect("it is below the surrogates")
}
