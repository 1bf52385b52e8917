//! From the residual stream to the loss, and straight back.
//!
//! Logits exist only for a chunk of label tokens at a time, and turn into their own gradient. So the head has one
//! pass where other modules have two.

use tch::{Device, Kind, Tensor};

use super::embedding::declare_table;
use super::linear::{Linear, Module, Split};
use super::norm::NormModule;
use super::parameters::{Block, Builder, Sharing, SlotId};
use super::pass::{Pass, Stream, Tokens};
use crate::device::{TensorExt, upload_indices, zeros};
use crate::mesh::split;
use crate::ops::loss::{Logits, Scores};

pub struct Head {
    norm: Option<NormModule>,
    projection: Option<Linear>,
    table: SlotId,
    first_id: usize,
}

/// The most tokens in a chunk. Each chunk rewrites the table's whole gradient, so a GPU needs many to keep busy.
pub fn chunk_tokens(device: Device) -> usize {
    if device == Device::Cpu { 320 } else { 4096 }
}

impl Head {
    pub fn new(builder: &mut Builder) -> Self {
        let model = builder.architecture;
        builder.block = if model.tied { Block::TokenTable } else { Block::Output };
        let table = declare_table(builder, model.head_table());
        builder.block = Block::Output;
        let projection = Module::whole(model.module("project_out"), [model.embedding_width, model.hidden]);
        Self {
            norm: model.final_norm.then(|| {
                NormModule::new(builder, &model.module(model.names.final_norm), model.hidden, Sharing::Outside)
            }),
            projection: model
                .is_projected()
                .then(|| Linear::new(builder, &[projection], Split::None, false, Tokens::Labelled)),
            table,
            first_id: builder.share.vocabulary.start,
        }
    }

    /// Returns the summed loss and the correct predictions and, given a `scale`, that multiple of the summed loss's gradient.
    pub fn run(&self, pass: &Pass, stream: Stream, scale: Option<f64>) -> (Tensor, Option<Tensor>) {
        let (normed, norm_saved) = match &self.norm {
            Some(norm) => {
                let (normed, saved) = norm.forward(pass, &stream.residual, stream.pending.as_ref());
                (normed, Some(saved))
            }
            None => (stream.sum(), None),
        };
        let (projected, projection_saved) =
            self.projection.as_ref().map(|projection| projection.forward(pass, &normed)).unzip();
        let (sums, mut grad) =
            self.score(pass, &pass.enter(projected.as_ref().unwrap_or(&normed), Tokens::Labelled), scale);
        if let Some((projection, saved)) = self.projection.as_ref().zip(projection_saved) {
            grad = grad.and_then(|grad| projection.backward(pass, || normed, saved, &grad, true));
        }
        if let Some((norm, saved)) = self.norm.as_ref().zip(norm_saved) {
            grad = grad.map(|grad| norm.backward(pass, &saved, &grad, None));
        }
        (sums, grad)
    }

    fn score(&self, pass: &Pass, x: &Tensor, scale: Option<f64>) -> (Tensor, Option<Tensor>) {
        let (table, device) = (pass.weight(self.table), pass.batch.device);
        let targets = upload_indices(pass.batch.host.targets.iter().map(|&id| id as usize), device);
        let (sums, mut grads) = (zeros([2], (Kind::Double, device)), Vec::new());
        let chunks = x.row_count().div_ceil(chunk_tokens(device));
        for chunk in (0..chunks).map(|index| split(x.row_count(), chunks, index)) {
            let (input, targets) = (x.rows(chunk.clone()), targets.rows(chunk));
            let values = pass.product(&input, &table.tr());
            let logits = Logits { values: &values, targets: &targets, first_id: self.first_id };
            let scores = Scores::combine(&pass.seams.stack(logits.summarise(pass.kernels)), &targets);
            sums.accumulate(&Tensor::stack(
                &[-scores.log_probs.sum(Kind::Double), scores.is_correct.sum(Kind::Double)],
                0,
            ));
            if let Some(scale) = scale {
                logits.into_gradient(pass.kernels, &scores.logsumexp, &scores.logsumexp.full_like(scale));
                grads.push(pass.product(&values, table));
                pass.contribute_product(self.table, &values, &input);
            }
        }
        (sums, scale.map(|_| pass.seams.leave(Tensor::cat(&grads, 0))()))
    }
}
