//! A micro-batch on the device, with what the layers derive from it.
//!
//! Under context parallelism, "the tokens" are this context rank's, here and in the modules. Only what describes the
//! rows for a mixer covers the *whole* micro-batch.

use tch::{Device, Tensor};

use super::balance::RowMembership;
use super::context_parallel::ContextParallel;
use super::spec::{ModelSpec, Rope};
use super::tensor_parallel::TensorParallel;
use super::token_set::TokenSet;
use crate::data::MicroBatch;
use crate::device::{upload, upload_indices};
use crate::ops::attention::Rows;
use crate::ops::convolution::Windows;
use crate::ops::delta_rule::Chunks;
use crate::ops::rope::Angles;
use crate::random::Key;

/// The tokens that a module computes. Above the last layer's mixer, only those that predict a label matter.
#[derive(Clone, Copy, PartialEq)]
pub enum Tokens {
    All,
    /// The tokens whose next token is a label.
    Labelled,
}

/// A rotary embedding at the positions of a micro-batch's tokens.
pub struct Rotation {
    pub angles: Angles,
    /// `[tokens, 1]`: what each token's queries are multiplied by. It is `None` where all would be 1.
    pub query_factors: Option<Tensor>,
}

/// The order of the tokens, in the forms that a delta-rule layer's ops take.
pub struct Recurrence {
    pub windows: Windows,
    pub chunks: Chunks,
}

pub struct Batch<'a> {
    /// The whole micro-batch.
    pub host: &'a MicroBatch,
    pub device: Device,
    pub token_ids: Vec<u32>,
    /// The labels that the tokens predict, as indices among the whole micro-batch's.
    pub labels: Vec<usize>,
    /// Where each row and shared prefix lies in the whole micro-batch, for attention.
    pub sequence_layout: Rows,
    pub positions: Tensor,
    /// One for each of the spec's `ropes`.
    pub rotations: Vec<Rotation>,
    recurrence: Option<Recurrence>,
    row_membership: Option<RowMembership>,
    /// The indices of the tokens that predict a label.
    pub labelled: Tensor,
    /// The dropout keys of the whole micro-batch, for attention.
    pub whole_dropout_keys: Option<Tensor>,
    /// Random bits for a kernel that makes its own dropout mask.
    pub kernel_seed: u32,
    all_tokens: TokenSet,
    labelled_tokens: TokenSet,
}

impl Rotation {
    fn new(rope: &Rope, host: &MicroBatch, context: ContextParallel, positions: &Tensor) -> Self {
        let tokens = || context.own_tokens(host.tokens.len());
        let device = positions.device();
        let mut frequencies = upload(&rope.frequencies, device);
        if let Some(long) = &rope.long {
            let both = Tensor::stack(&[frequencies, upload(&long.frequencies, device)], 0);
            let is_long = tokens().map(|token| usize::from(host.row_lengths[token] > long.max_short_tokens));
            frequencies = both.index_select(0, &upload_indices(is_long, device));
        }
        let scaling = rope.query_scaling.filter(|scaling| host.positions.iter().any(|&at| at >= scaling.period));
        let query_factors = scaling.map(|scaling| {
            let factors = Vec::from_iter(tokens().map(|token| scaling.factor(host.positions[token])));
            upload(&factors, device).unsqueeze(1)
        });
        Self { angles: Angles::new(positions, &frequencies, rope.attention_factor, rope.head_dim), query_factors }
    }
}

impl<'a> Batch<'a> {
    /// `dropout` is the step's random key, if any dropout applies.
    pub fn new(
        host: &'a MicroBatch,
        spec: &ModelSpec,
        tensor_parallel: TensorParallel,
        context: ContextParallel,
        dropout: Option<Key>,
        device: Device,
    ) -> Self {
        let dropout = dropout.filter(|_| !host.tokens.is_empty());
        let tokens = || context.own_tokens(host.tokens.len());
        let positions = upload_indices(tokens().map(|token| host.positions[token]), device);
        let own_label = |(label, &token)| Some((label, context.own_index_of(token)?));
        let (labels, labelled): (Vec<_>, Vec<_>) = host.labelled.iter().enumerate().filter_map(own_label).unzip();
        let labelled = upload_indices(labelled, device);
        let rotations = spec.ropes.iter().map(|rope| Rotation::new(rope, host, context, &positions)).collect();
        let recurrence = spec.convolution_taps().map(|taps| Recurrence {
            windows: Windows::new(&host.segments, taps, device),
            chunks: Chunks::new(&host.segments, device),
        });
        let token_key =
            |key: Key, token: usize| key.with(host.rows[token] as u64).with(host.positions[token] as u64).bits();
        let whole_dropout_keys = dropout
            .map(|key| upload_indices((0..host.tokens.len()).map(|token| token_key(key, token) as usize), device));
        let keys = whole_dropout_keys.as_ref().map(|keys| context.rows_of(context.index(), keys).contiguous());
        let segment_of = |token: usize| host.segments.partition_point(|segment| segment.tokens.end <= token);
        let segments = spec.has_balance_loss().then(|| upload_indices(tokens().map(segment_of), device));
        let set = |count, dropout_keys, segments| TokenSet {
            count,
            local: tensor_parallel.local_tokens(count),
            dropout_keys,
            segments,
        };
        Self {
            labelled_tokens: set(labels.len(), keys.as_ref().map(|keys| keys.index_select(0, &labelled)), None),
            all_tokens: set(tokens().len(), keys, segments),
            token_ids: tokens().map(|token| host.tokens[token]).collect(),
            labels,
            whole_dropout_keys,
            kernel_seed: dropout.map_or(0, |key| token_key(key, 0)),
            sequence_layout: Rows::new(&host.segments, device),
            row_membership: spec.has_balance_loss().then(|| RowMembership::new(host, device)),
            host,
            device,
            positions,
            rotations,
            recurrence,
            labelled,
        }
    }

    /// Whether the whole micro-batch is empty. A context rank may also have no tokens of one that is not.
    pub fn is_empty(&self) -> bool {
        self.host.tokens.is_empty()
    }

    pub fn row_membership(&self) -> &RowMembership {
        self.row_membership.as_ref().expect("the run has a balance loss")
    }

    pub fn recurrence(&self) -> &Recurrence {
        self.recurrence.as_ref().expect("the model has delta-rule layers")
    }

    pub fn tokens(&self, which: Tokens) -> &TokenSet {
        match which {
            Tokens::All => &self.all_tokens,
            Tokens::Labelled => &self.labelled_tokens,
        }
    }
}
