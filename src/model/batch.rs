//! A micro-batch on the device, with what the layers derive from it.

use std::ops::Range;

use tch::{Device, Tensor};

use super::spec::{ModelSpec, Rope};
use super::tensor_parallel::TensorParallel;
use crate::data::MicroBatch;
use crate::device::{upload, upload_indices};
use crate::ops::attention::Rows;
use crate::ops::rope::Angles;
use crate::random::Key;

/// The tokens that a module computes. Above the last layer's attention, only those that predict a label matter.
#[derive(Clone, Copy, PartialEq)]
pub enum Tokens {
    All,
    /// The tokens whose next token is a label.
    Labelled,
}

pub struct TokenSet {
    pub count: usize,
    /// The ones that this rank has outside the tensor-parallel regions.
    pub local: Range<usize>,
    /// Each token's key for dropout masks, when dropout is on. It depends on the token's row and position in the step,
    /// and so on no mesh.
    pub dropout_keys: Option<Tensor>,
}

pub struct Batch<'a> {
    pub host: &'a MicroBatch,
    pub device: Device,
    /// Where each row and shared prefix lies among the tokens, for attention.
    pub sequence_layout: Rows,
    pub positions: Tensor,
    /// One for each of the spec's `ropes`.
    pub angles: Vec<Angles>,
    /// The indices of the tokens that predict a label.
    pub labelled: Tensor,
    /// Random bits for a kernel that makes its own dropout mask.
    pub kernel_seed: u32,
    all_tokens: TokenSet,
    labelled_tokens: TokenSet,
}

impl<'a> Batch<'a> {
    /// `dropout` is the step's random key, if any dropout applies.
    pub fn new(
        host: &'a MicroBatch,
        spec: &ModelSpec,
        tensor_parallel: &dyn TensorParallel,
        dropout: Option<Key>,
        device: Device,
    ) -> Self {
        let positions = upload_indices(host.positions.iter().copied(), device);
        let labelled = upload_indices(host.labelled.iter().copied(), device);
        let angles_of =
            |rope: &Rope| Angles::new(&positions, &upload(&rope.frequencies, device), rope.attention_factor);
        let angles = spec.ropes.iter().map(angles_of).collect();
        let token_key =
            |key: Key, token: usize| key.with(host.rows[token] as u64).with(host.positions[token] as u64).bits();
        let keys = dropout
            .map(|key| upload_indices((0..host.tokens.len()).map(|token| token_key(key, token) as usize), device));
        let set = |count, dropout_keys| TokenSet { count, local: tensor_parallel.local_tokens(count), dropout_keys };
        Self {
            labelled_tokens: set(host.labelled.len(), keys.as_ref().map(|keys| keys.index_select(0, &labelled))),
            all_tokens: set(host.tokens.len(), keys),
            kernel_seed: dropout.map_or(0, |key| token_key(key, 0)),
            sequence_layout: Rows::new(&host.segments, device),
            host,
            device,
            positions,
            angles,
            labelled,
        }
    }

    pub fn tokens(&self, which: Tokens) -> &TokenSet {
        match which {
            Tokens::All => &self.all_tokens,
            Tokens::Labelled => &self.labelled_tokens,
        }
    }
}
