//! A model's tokenizer, which gives the ids that transformers 5 gives.

mod class;
mod load;
mod new_tokens;
#[cfg(test)]
mod tests;
mod words;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::ModelFolder;
use crate::error::Result;
use words::WordEncoder;

pub struct Tokenizer {
    /// Its post-processor is removed, because that would trim the white space off tokens' spans.
    backend: tokenizers::Tokenizer,
    fast_path: Option<WordEncoder>,
    special_ids: SpecialIds,
    /// The text of each token that chat templates refer to by name, such as "eos_token".
    pub named_tokens: BTreeMap<String, String>,
    /// A hash of all that the tokenizer was built from.
    pub identity: u128,
}

/// The special tokens that `add_special_tokens=True` puts around a text in transformers.
#[derive(Default)]
struct SpecialIds {
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

/// Token ids, and the bytes of the text that each stands for.
#[derive(Debug, Default, PartialEq)]
pub struct Encoded {
    pub ids: Vec<u32>,
    pub spans: Vec<Range<usize>>,
}

impl Tokenizer {
    pub fn load(folder: &ModelFolder) -> Result<Self> {
        load::load(folder)
    }

    /// Encodes `text` without adding special tokens.
    pub fn encode(&self, text: &str) -> Result<Encoded, String> {
        if let Some(fast_path) = &self.fast_path
            && let Some(encoded) = fast_path.encode(&self.backend, text)
        {
            return Ok(encoded);
        }
        self.encode_with_backend(text)
    }

    fn encode_with_backend(&self, text: &str) -> Result<Encoded, String> {
        let encoding = self.backend.encode(text, false).map_err(|error| format!("the tokenizer failed: {error}"))?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
        Ok(Encoded { ids: encoding.get_ids().to_vec(), spans })
    }

    /// Encodes a plain text with the tokenizer's own special tokens, and makes it end in EOS. The tokens that are added
    /// have empty spans at the text's start or end.
    pub fn encode_document(&self, text: &str) -> Result<Encoded, String> {
        let eos = self.named_tokens.get("eos_token").and_then(|token| self.id(token));
        let eos = eos.ok_or("plain text must end in an EOS token, and the model's tokenizer names none")?;
        let body = self.encode(text)?;
        let SpecialIds { prefix, suffix } = &self.special_ids;
        let mut ids = [prefix.as_slice(), &body.ids, suffix].concat();
        if ids.last() != Some(&eos) {
            ids.push(eos);
        }
        let mut spans = [vec![0..0; prefix.len()], body.spans].concat();
        spans.resize(ids.len(), text.len()..text.len());
        Ok(Encoded { ids, spans })
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.backend.decode(ids, false).unwrap_or_else(|_| format!("{ids:?}"))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.backend.token_to_id(token)
    }

    /// The id of a token that is given as the vocabulary spells it, or as the text that it stands for.
    pub fn id_of_text(&self, text: &str) -> Option<u32> {
        self.id(text).or_else(|| match self.encode(text).ok()?.ids[..] {
            [id] => Some(id),
            _ => None,
        })
    }

    /// The token as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.backend.id_to_token(id)
    }

    /// The added tokens that `other` lacks, in the order of their ids.
    pub fn added_tokens_missing_from(&self, other: &Self) -> Vec<String> {
        let by_id = BTreeMap::from_iter(self.backend.get_added_tokens_decoder());
        by_id.into_values().map(|token| token.content).filter(|token| other.id(token).is_none()).collect()
    }

    /// The first token to which `other` gives another id, or none.
    pub fn first_difference_from(&self, other: &Self) -> Option<String> {
        let differing = self.backend.get_vocab(true).into_iter().filter(|(token, id)| other.id(token) != Some(*id));
        differing.min_by_key(|(_, id)| *id).map(|(token, _)| token)
    }

    /// The special tokens, in the order of their ids.
    pub fn special_tokens(&self) -> Vec<String> {
        let added = BTreeMap::from_iter(self.backend.get_added_tokens_decoder());
        added.into_values().filter(|token| token.special).map(|token| token.content).collect()
    }

    /// The text and id of the first added token in `text`, such as `<|im_end|>`, that is not white space. Of two that
    /// start at the same place, the longer wins.
    pub fn first_added_token(&self, text: &str) -> Option<(String, u32)> {
        let added = self.backend.get_added_vocabulary().get_vocab();
        let present = added.iter().filter(|(token, _)| !token.trim().is_empty() && text.contains(token.as_str()));
        let (token, &id) = present.min_by_key(|(token, _)| (text.find(token.as_str()), Reverse(token.len())))?;
        Some((token.clone(), id))
    }
}
