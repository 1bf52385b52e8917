//! What a forward or backward pass works with: a micro-batch on the device, and the model's seams to the mesh.

use std::ops::Range;

use tch::{Device, Tensor};

use super::architecture::{Architecture, Positions};
use super::parameters::{Contribution, SlotId, Weights};
use crate::data::MicroBatch;
use crate::device::{TensorExt, upload, upload_indices, zeros};
use crate::ops::attention::Rows;
use crate::ops::dropout::Dropout;
use crate::ops::rope::Angles;
use crate::ops::{Kernels, matmul};
use crate::random::Key;

/// Where activations enter and leave a tensor-parallel region. Each of the two is the other's backward pass.
///
/// Inside a region a rank has all the tokens and some of the columns. Outside it has all the columns of its
/// [`Seams::own_tokens`].
pub trait Seams {
    fn own_tokens(&self, count: usize) -> Range<usize>;
    /// All `count` tokens, from this rank's.
    fn enter(&self, own: &Tensor, count: usize) -> Tensor;
    /// Starts summing the ranks' partial results. The closure waits, and gives this rank's tokens of the sum.
    fn leave(&self, partial: Tensor) -> Box<dyn FnOnce() -> Tensor>;
    /// Every rank's tensor, stacked.
    fn stack(&self, own: Tensor) -> Tensor;
}

/// Above the last layer's attention, only the tokens that predict a label are computed.
#[derive(Clone, Copy, PartialEq)]
pub enum Tokens {
    All,
    Labelled,
}

pub struct TokenSet {
    pub count: usize,
    pub own: Range<usize>,
    /// Dropout's key for each token, when dropout is on.
    keys: Option<Tensor>,
}

pub struct Batch<'a> {
    pub host: &'a MicroBatch,
    pub device: Device,
    pub rows: Rows,
    pub positions: Tensor,
    pub angles: Option<Angles>,
    pub labelled: Tensor,
    /// Random bits for a kernel that makes its own dropout mask.
    pub kernel_seed: u32,
    all_tokens: TokenSet,
    labelled_tokens: TokenSet,
}

impl<'a> Batch<'a> {
    /// `dropout` is the step's key, if any dropout applies.
    pub fn new(
        host: &'a MicroBatch,
        architecture: &Architecture,
        seams: &dyn Seams,
        dropout: Option<Key>,
        device: Device,
    ) -> Self {
        let positions = upload_indices(host.positions.iter().copied(), device);
        let labelled = upload_indices(host.labelled.iter().copied(), device);
        let angles = match &architecture.positions {
            Positions::Rotary(rotary) => {
                Some(Angles::new(&positions, &upload(&rotary.frequencies, device), rotary.magnitude))
            }
            Positions::Learned { .. } => None,
        };
        let token_key =
            |key: Key, token: usize| key.with(host.rows[token] as u64).with(host.positions[token] as u64).bits();
        let keys = dropout
            .map(|key| upload_indices((0..host.tokens.len()).map(|token| token_key(key, token) as usize), device));
        let set = |count, keys| TokenSet { count, own: seams.own_tokens(count), keys };
        Self {
            labelled_tokens: set(host.labelled.len(), keys.as_ref().map(|keys| keys.index_select(0, &labelled))),
            all_tokens: set(host.tokens.len(), keys),
            kernel_seed: dropout.map_or(0, |key| token_key(key, 0)),
            rows: Rows::new(&host.segments, device),
            host,
            device,
            positions,
            angles,
            labelled,
        }
    }

    pub fn tokens(&self, which: Tokens) -> &TokenSet {
        if which == Tokens::All { &self.all_tokens } else { &self.labelled_tokens }
    }
}

pub struct Pass<'a> {
    pub kernels: &'a Kernels,
    pub seams: &'a dyn Seams,
    pub batch: &'a Batch<'a>,
    pub weights: &'a Weights,
    /// Receives the terms of the trained slots' gradients.
    pub gradients: &'a dyn Fn(SlotId, Contribution),
    /// Whether to save norms' and activations' outputs, or compute them again in the backward pass.
    pub saves_cheap_outputs: bool,
}

/// A place in the model that has dropout.
#[derive(Clone, Copy)]
pub struct DropoutSite {
    pub rate: f64,
    pub key: u32,
}

impl DropoutSite {
    /// `None` at a rate of 0. `place` is a name that no other site has.
    pub fn new(rate: f64, place: &str) -> Option<Self> {
        (rate > 0.0).then(|| Self { rate, key: Key::new(0, place).bits() })
    }
}

impl Pass<'_> {
    pub fn weight(&self, slot: SlotId) -> &Tensor {
        &self.weights[&slot]
    }

    pub fn contribute(&self, slot: SlotId, contribution: impl FnOnce() -> Contribution) {
        if slot.trained {
            (self.gradients)(slot, contribution());
        }
    }

    /// Contributes `grad_output^T input`.
    pub fn contribute_product(&self, slot: SlotId, grad_output: &Tensor, input: &Tensor) {
        self.contribute(slot, || Contribution::Product {
            kernels: self.kernels.clone(),
            grad_output: grad_output.shallow_clone(),
            input: input.shallow_clone(),
        });
    }

    pub fn product(&self, a: &Tensor, b: &Tensor) -> Tensor {
        matmul::product(self.kernels, a, b, None, &[])
    }

    pub fn enter(&self, own: &Tensor, tokens: Tokens) -> Tensor {
        self.seams.enter(own, self.batch.tokens(tokens).count)
    }

    pub fn dropout_keys(&self, tokens: Tokens) -> Option<&Tensor> {
        self.batch.tokens(tokens).keys.as_ref()
    }

    /// Dropout of `x`, which has all the `tokens` or this rank's own, and the columns from `first_column`.
    pub fn dropout(&self, site: Option<DropoutSite>, x: &Tensor, tokens: Tokens, first_column: usize) -> Tensor {
        let (Some(site), Some(keys)) = (site, self.dropout_keys(tokens)) else { return x.shallow_clone() };
        let set = self.batch.tokens(tokens);
        let token_keys = &keys.rows(if x.row_count() == set.count { 0..set.count } else { set.own.clone() });
        Dropout { rate: site.rate, token_keys, site: site.key, first_column }.apply(self.kernels, x)
    }

    /// A row for every token, from one for every labelled token; the others are zero.
    pub fn spread_labelled(&self, rows: &Tensor) -> Tensor {
        zeros([self.batch.all_tokens.count, rows.column_count()], rows.options()).index_copy_(
            0,
            &self.batch.labelled,
            rows,
        )
    }
}

/// The residual stream. The last sublayer's output is kept apart, for the next norm to add in the same pass.
pub struct Stream {
    pub residual: Tensor,
    pub pending: Option<Tensor>,
}

impl Stream {
    pub fn new(residual: Tensor) -> Self {
        Self { residual, pending: None }
    }

    pub fn sum(self) -> Tensor {
        match self.pending {
            Some(pending) => self.residual + pending,
            None => self.residual,
        }
    }
}
