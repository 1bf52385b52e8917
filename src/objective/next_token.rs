//! Supervised training: the mean cross-entropy of a step's labels.

use tch::{Kind, Tensor};

use super::interface::{Metrics, Objective, Totals};
use crate::data::PackedStep;
use crate::device::upload_indices;
use crate::model::{LabelScorer, LabelScores};

// The indices of the sums. Each source's loss and labels follow them.
const LOSS: usize = 0;
const CORRECT_LABELS: usize = 1;
const FIRST_SOURCE: usize = 2;

pub struct NextToken {
    /// The names of `data.sources`.
    pub sources: Vec<String>,
}

impl Objective for NextToken {
    fn sum_count(&self) -> usize {
        FIRST_SOURCE + 2 * self.sources.len()
    }

    fn denominator(&self, step: &PackedStep) -> usize {
        step.label_tokens
    }

    fn evaluate(&self, scorer: &LabelScorer, step: &PackedStep) -> Tensor {
        self.sums(&scorer.score(), scorer, step)
    }

    /// Every label has the same weight, which is known beforehand. So the logits are computed only once.
    fn train(&self, scorer: &mut LabelScorer, step: &PackedStep, scale: f64) -> Tensor {
        let labels = scorer.labels().len() as i64;
        let weights = Tensor::full([labels], scale, (Kind::Float, scorer.device()));
        self.sums(&scorer.score_and_backward(&weights), scorer, step)
    }

    fn metrics(&self, totals: &Totals) -> Metrics {
        let (by_source, _) = totals.sums[FIRST_SOURCE..].as_chunks();
        let with_labels = self.sources.iter().zip(by_source).filter(|(_, [_, labels])| *labels > 0.0);
        Metrics {
            loss: totals.mean(LOSS),
            accuracy: totals.mean(CORRECT_LABELS),
            loss_by_source: with_labels.map(|(name, [loss, labels])| (name.clone(), loss / labels)).collect(),
            rewards: None,
        }
    }
}

impl NextToken {
    fn sums(&self, scores: &LabelScores, scorer: &LabelScorer, step: &PackedStep) -> Tensor {
        let loss = -scores.log_probs.sum(Kind::Double);
        let correct_labels = scores.is_correct.sum(Kind::Double);
        let overall = Tensor::stack(&[loss, correct_labels], 0);
        let count = self.sources.len();
        if count == 0 {
            return overall;
        }
        let device = overall.device();
        let batch = scorer.micro_batch();
        let source_of = |&label: &usize| step.sources[batch.rows[batch.labelled[label]]].unwrap_or(count);
        let label_sources = upload_indices(scorer.labels().iter().map(source_of), device);
        // Unlike `index_add`, this gives the same bits every time on a GPU.
        let is_in_source = upload_indices(0..count, device).unsqueeze(1).eq_tensor(&label_sources);
        let losses = -(&is_in_source * &scores.log_probs).sum_dim_intlist(1, false, Kind::Double);
        let labels = is_in_source.sum_dim_intlist(1, false, Kind::Double);
        Tensor::cat(&[overall, Tensor::stack(&[losses, labels], 1).view([-1])], 0)
    }
}
