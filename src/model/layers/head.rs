//! From the residual stream to each label's log-probability, and straight back.
//!
//! ```text
//! logits      = scale * norm(x) W^T                 [labels, vocabulary], and then under any soft cap
//! log_probs   = logits[target] - logsumexp(logits)  [labels]
//! grad_logits = weight * (softmax(logits) - one_hot(target))
//! ```
//!
//! Logits exist for only one chunk of labels at a time, and are overwritten with their own gradient. So nothing is
//! saved, and the head's backward pass runs inside its forward pass.

use std::ops::Range;

use tch::Tensor;

use super::linear::Linear;
use super::norm::Norm;
use super::trained_rows::TrainedRows;
use crate::data::{Cost, MicroBatch};
use crate::device::{TensorExt, upload_indices};
use crate::mesh::split;
use crate::model::batch::Tokens;
use crate::model::context_parallel::ContextParallel;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::HiddenStates;
use crate::model::params::{Builder, LocalId, Unit};
use crate::model::pass::{PassContext, scaled};
use crate::model::spec::ModelSpec;
use crate::ops::loss::{Logits, Scores};
use crate::ops::matmul::write_product;

pub struct Head {
    pub units: Vec<Unit>,
    norm: Option<Norm>,
    projection: Option<Linear>,
    weight: LocalId,
    trained_rows: Option<TrainedRows>,
    /// The token ids whose logits this rank computes.
    vocabulary: Range<usize>,
    /// The width of the matrix's input.
    width: usize,
    logit_scale: f64,
    soft_cap: Option<f64>,
}

/// What an objective sees of the model: the head, ready to score one micro-batch's labels.
pub struct LabelScorer<'a> {
    head: &'a Head,
    pass: &'a PassContext<'a>,
    /// The matrix's input, `[labels, width]`.
    features: Tensor,
    /// The gradient of this rank's local `features`, once there is one.
    grad_features: Option<Tensor>,
}

/// One entry for each of the [`LabelScorer::labels`]. All tensor ranks have the same values.
pub struct LabelScores {
    /// In fp32.
    pub log_probs: Tensor,
    /// Whether the label is the likeliest token.
    pub is_correct: Tensor,
}

/// The most labels in a chunk. Each chunk rewrites the matrix's whole gradient, so a GPU needs many to keep busy.
fn max_chunk_labels(on_gpu: bool) -> usize {
    if on_gpu { 4096 } else { 320 }
}

impl Head {
    pub fn new(builder: &mut Builder, model: &ModelSpec) -> Self {
        let spec = &model.head;
        let name = model.head_weight();
        Self {
            units: if spec.is_tied { vec![Unit::Output, Unit::Embedding] } else { vec![Unit::Output] },
            norm: spec.norm.as_ref().map(|norm| Norm::new(builder, norm)),
            projection: spec
                .projection
                .as_ref()
                .map(|projection| Linear::new(builder, &[projection], Tokens::Labelled)),
            weight: builder.local(&name),
            trained_rows: TrainedRows::of(builder, &name),
            vocabulary: builder.shard(&name).slice.rows,
            width: model.embedding.tokens.width,
            logit_scale: spec.logit_scale,
            soft_cap: spec.soft_cap,
        }
    }

    /// Lets `objective` score the labels. If that asks for a backward pass, returns the gradient of `input`.
    pub fn run(
        &self,
        pass: &PassContext,
        input: HiddenStates,
        objective: &mut dyn FnMut(&mut LabelScorer),
    ) -> Option<HiddenStates> {
        let (normed, norm_saved) = match &self.norm {
            Some(norm) => {
                let (normed, saved) = norm.forward(pass, &input.residual, input.branch_output.as_ref());
                drop(input);
                (normed, Some(saved))
            }
            None => (input.summed().residual, None),
        };
        let (projected, projection_saved) =
            self.projection.as_ref().map(|projection| projection.forward(pass, &normed)).unzip();

        if let Some(trained_rows) = &self.trained_rows {
            trained_rows.write_into(pass, self.weight);
        }
        // Scaling the features is far cheaper than scaling the logits.
        let features = scaled(pass.gather(projected.as_ref().unwrap_or(&normed), Tokens::Labelled), self.logit_scale);
        let mut scorer = LabelScorer { head: self, pass, features, grad_features: None };
        objective(&mut scorer);
        let mut grad = scaled(scorer.grad_features?, self.logit_scale);

        if let (Some(projection), Some(saved)) = (&self.projection, projection_saved) {
            grad = projection.backward(pass, || normed, saved, &grad)?;
        }
        if let (Some(norm), Some(saved)) = (&self.norm, norm_saved) {
            grad = norm.backward(pass, &saved, &grad, None);
        }
        Some(HiddenStates::new(grad))
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let local_labels = sizing.local_count(Tokens::Labelled);
        let chunk = sizing.labels.min(max_chunk_labels(sizing.on_gpu));
        let vocabulary = self.vocabulary.len();
        let scratch = sizing.matmul_scratch_bytes(chunk, self.width, vocabulary, self.weight.is_trained);
        let for_trained_rows = self.trained_rows.as_ref().map_or(0, |rows| {
            2 * sizing.bytes(chunk, rows.count) + sizing.matmul_scratch_bytes(chunk, self.width, rows.count, true)
        });
        let scratch = scratch.max(for_trained_rows).max(sizing.copy_bytes(chunk, vocabulary));
        let logits = sizing.bytes(chunk, vocabulary) + scratch;
        // The features, and their gradient in chunks. The chunks are joined once the logits are gone.
        let features = sizing.bytes(sizing.labels, self.width);
        let joined = features + sizing.collective_bytes(Tokens::Labelled, self.width);
        let mut parts = Memory { transient: logits.max(joined), ..Memory::default() };
        if let Some(norm) = &self.norm {
            parts = parts.followed_by(norm.memory(sizing, local_labels));
        }
        if let Some(projection) = &self.projection {
            let input = sizing.bytes(local_labels, projection.inputs);
            parts = parts.followed_by(projection.memory(sizing).plus_saved(input).plus_transient(input));
        }
        // Its two passes are one, so nothing outlives them.
        Memory {
            saved: 0,
            deferred: 0,
            transient: (2 + usize::from(self.logit_scale != 1.0)) * features + parts.saved + parts.transient,
        }
    }

    pub fn work(&self) -> Work {
        let logits = Work::of_matrix(self.vocabulary.len() * self.width, self.weight.is_trained, Cost::each_label);
        let logits = Work { backward_all_reduce: Cost::each_label(self.width), ..logits };
        logits + self.projection.as_ref().map_or_else(Work::default, Linear::work)
    }
}

impl LabelScorer<'_> {
    /// The labels that this context rank scores, as indices among those of [`Self::micro_batch`].
    pub fn labels(&self) -> &[usize] {
        &self.pass.batch.labels
    }

    /// The rows and tokens that the labels belong to.
    pub fn micro_batch(&self) -> &MicroBatch {
        self.pass.batch.host
    }

    /// The ranks that score the micro-batch's other labels.
    pub fn context_parallel(&self) -> ContextParallel<'_> {
        self.pass.context_parallel
    }

    pub fn device(&self) -> tch::Device {
        self.pass.batch.device
    }

    /// Scores the labels, and computes no gradient.
    pub fn score(&self) -> LabelScores {
        self.score_in_chunks(|_, _, _| {})
    }

    /// Scores the labels and, in the same pass, starts the backward pass of `-sum(weights * log_probs)`. `weights` is
    /// `[labels]` in fp32. An objective whose weights depend on the scores calls [`Self::score`] first.
    pub fn score_and_backward(&mut self, weights: &Tensor) -> LabelScores {
        assert!(self.grad_features.is_none(), "a micro-batch has one backward pass");
        let pass = self.pass;
        let mut grads = Vec::new();
        let scores = self.score_in_chunks(|chunk, logits, logsumexp| {
            let grad_logits = logits.values;
            logits.into_gradient(pass.kernels, logsumexp, &weights.rows(chunk.clone()));
            grads.push(pass.matmul(grad_logits, pass.weight(self.head.weight)));
            let features = self.features.rows(chunk);
            pass.add_matrix_gradient(self.head.weight, grad_logits, &features);
            if let Some(trained_rows) = &self.head.trained_rows {
                trained_rows.add_head_gradient(pass, grad_logits, &features);
            }
        });
        let sum = pass.tensor_parallel.reduce(Tensor::cat(&grads, 0));
        self.grad_features = Some(sum.wait());
        scores
    }

    /// `use_logits` gets each chunk's labels, logits and log-sum-exps before they are freed.
    fn score_in_chunks(&self, mut use_logits: impl FnMut(Range<usize>, Logits, &Tensor)) -> LabelScores {
        let pass = self.pass;
        let target_of = |&label: &usize| self.micro_batch().targets[label] as usize;
        let all_targets = upload_indices(self.labels().iter().map(target_of), self.device());
        let labels = self.features.row_count();
        let chunks = labels.div_ceil(max_chunk_labels(self.device().is_cuda())).max(1);
        let mut log_probs = Vec::new();
        let mut is_correct = Vec::new();
        for chunk in (0..chunks).map(|index| split(labels, chunks, index)) {
            let targets = all_targets.rows(chunk.clone());
            let vocabulary = self.head.vocabulary.len();
            let buffer = Logits::buffer(pass.kernels, [chunk.len(), vocabulary], self.features.options());
            let values = buffer.columns(0..vocabulary);
            let weight = pass.weight(self.head.weight).tr();
            write_product(pass.kernels, &values, &self.features.rows(chunk.clone()), &weight, None, &[]);
            let logits = Logits {
                values: &values,
                buffer: &buffer,
                targets: &targets,
                first_id: self.head.vocabulary.start,
                soft_cap: self.head.soft_cap,
            };
            let scores = Scores::combine(&pass.tensor_parallel.stack(logits.summarise(pass.kernels)), &targets);
            use_logits(chunk, logits, &scores.logsumexp);
            log_probs.push(scores.log_probs);
            is_correct.push(scores.is_correct);
        }
        LabelScores { log_probs: Tensor::cat(&log_probs, 0), is_correct: Tensor::cat(&is_correct, 0) }
    }
}
