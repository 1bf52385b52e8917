//! A shortcut for byte-level BPE, which most current models use.
//!
//! The library keeps an alignment for every byte through every stage, and that is most of what encoding costs. Where
//! the stages are only "split by a pattern, then merge each word", a word's tokens can be remembered and their spans
//! follow from their lengths.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use regex::Regex;
use serde_json::{Value, json};
use tokenizers::{Model, ModelWrapper, OffsetReferential, OffsetType};

use super::Encoded;

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const ONE_DIGIT: &str = r"\p{N}";
/// How GPT-2's and the recent patterns end: a run of white space leaves its last character to the word that follows.
const SPACE_RULE: &str = r"|\s+(?!\S)|\s+";
/// Bounds on what each thread remembers.
const MAX_WORDS: usize = 1 << 15;
const LONGEST_WORD: usize = 32;

/// Qwen's pattern, whose numbers are one digit, or Llama 3's, whose are up to three.
pub fn recent_words(number: &str) -> String {
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
    format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+{SPACE_RULE}")
}

/// Each token's id and its length in bytes.
type Pieces = Box<[(u32, u32)]>;

/// One thread's working state, for the encoder with the serial number `owner`.
struct Memory {
    owner: u64,
    /// A copy, since threads that share a regex contend for its scratch space.
    pattern: Regex,
    words: HashMap<Box<str>, Pieces>,
}

thread_local! {
    static MEMORY: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

pub struct WordEncoder {
    serial: u64,
    /// The pattern without `SPACE_RULE`, whose look-ahead the regex crate lacks. It matches at the start only.
    pattern: Regex,
}

impl WordEncoder {
    /// None, unless the tokenizer is of the kind that the shortcut is known to match.
    pub fn new(core: &tokenizers::Tokenizer) -> Option<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let ModelWrapper::BPE(model) = core.get_model() else { return None };
        let is_blank = |affix: &Option<String>| affix.as_deref().is_none_or(str::is_empty);
        let is_plain = model.dropout.is_none()
            && is_blank(&model.continuing_subword_prefix)
            && is_blank(&model.end_of_word_suffix);
        let pattern = word_pattern(&json!(core.get_pre_tokenizer())).filter(|_| is_plain)?;
        let pattern = Regex::new(&format!("^(?:{})", pattern.strip_suffix(SPACE_RULE)?)).ok()?;
        Some(Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), pattern })
    }

    /// None where this text needs the library's whole pipeline.
    pub fn encode(&self, core: &tokenizers::Tokenizer, text: &str) -> Option<Encoded> {
        let parts = core.get_added_vocabulary().extract_and_normalize(core.get_normalizer(), text);
        MEMORY.with_borrow_mut(|memory| {
            memory.take_if(|memory| memory.owner != self.serial);
            let fresh = || Memory { owner: self.serial, pattern: self.pattern.clone(), words: HashMap::new() };
            let memory = memory.get_or_insert_with(fresh);
            let mut encoded = Encoded::default();
            for (part, (start, end), whole) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
                match whole.as_deref() {
                    Some([token]) => {
                        encoded.ids.push(token.id);
                        encoded.spans.push(start..end);
                    }
                    None if text.get(start..end) == Some(part) => memory.encode(core, part, start, &mut encoded)?,
                    _ => return None,
                }
            }
            Some(encoded)
        })
    }
}

impl Memory {
    /// Encodes a part of the text that has no added token and begins at byte `offset`.
    fn encode(&mut self, core: &tokenizers::Tokenizer, part: &str, offset: usize, to: &mut Encoded) -> Option<()> {
        let mut at = 0;
        while at < part.len() {
            let rest = &part[at..];
            let word = &rest[..self.pattern.find(rest).map(|word| word.end()).or_else(|| space_run(rest))?];
            let mut emit = |pieces: &Pieces| {
                for &(id, length) in pieces {
                    // A token that holds part of a character spans all of it.
                    let end = at + length as usize;
                    let is_boundary = |index: &usize| part.is_char_boundary(*index);
                    let whole_start = (0..=at).rfind(is_boundary).unwrap_or(0);
                    let whole_end = (end..part.len()).find(is_boundary).unwrap_or(part.len());
                    to.ids.push(id);
                    to.spans.push(offset + whole_start..offset + whole_end);
                    at = end;
                }
            };
            if let Some(pieces) = self.words.get(word) {
                emit(pieces);
                continue;
            }
            let pieces = merge(core, word)?;
            emit(&pieces);
            if self.words.len() == MAX_WORDS {
                self.words.clear();
            }
            if word.len() <= LONGEST_WORD {
                self.words.insert(word.into(), pieces);
            }
        }
        Some(())
    }
}

fn word_pattern(stages: &Value) -> Option<String> {
    let is_bytes = |stage: &Value, splits: bool| {
        stage["type"] == "ByteLevel" && stage["add_prefix_space"] == false && stage["use_regex"] == splits
    };
    if is_bytes(stages, true) {
        return Some(GPT2_WORDS.into());
    }
    let [split, bytes] = stages["pretokenizers"].as_array()?.as_slice() else { return None };
    let isolates = split["type"] == "Split" && split["behavior"] == "Isolated" && split["invert"] == false;
    let mut known = [ONE_DIGIT, r"\p{N}{1,3}"].map(recent_words).into_iter();
    known.find(|known| isolates && is_bytes(bytes, false) && split["pattern"]["Regex"] == *known)
}

/// The length of what `SPACE_RULE` matches at the start of `text`.
fn space_run(text: &str) -> Option<usize> {
    let run = &text[..text.len() - text.trim_start().len()];
    let (last, _) = run.char_indices().next_back()?;
    Some(if last == 0 || run.len() == text.len() { run.len() } else { last })
}

/// None if the vocabulary lacks one of the word's bytes.
fn merge(core: &tokenizers::Tokenizer, word: &str) -> Option<Pieces> {
    let spelled: String = word.bytes().map(byte_letter).collect();
    let tokens = core.get_model().tokenize(&spelled).ok()?;
    let is_complete = tokens.iter().flat_map(|token| token.value.chars()).eq(spelled.chars());
    is_complete.then(|| tokens.iter().map(|token| (token.id, token.value.chars().count() as u32)).collect())
}

/// The printable character that stands for a byte in the vocabulary.
pub fn byte_letter(byte: u8) -> char {
    let code = match u32::from(byte) {
        byte @ 0..=32 => 256 + byte,
        byte @ 127..=160 => 256 + 33 + byte - 127,
        173 => 256 + 67,
        byte => byte,
    };
    char::from_u32(code).expect("it is below the surrogates")
}
