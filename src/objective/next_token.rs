//! Supervised training: the mean cross-entropy of a step's labels.

use tch::{Kind, Tensor};

use super::interface::{Metrics, Objective, Totals};
use crate::data::PackedStep;
use crate::model::{LabelScorer, LabelScores};

// The indices of the sums.
const LOSS: usize = 0;
const CORRECT_LABELS: usize = 1;
const SUM_COUNT: usize = 2;

pub struct NextToken;

impl Objective for NextToken {
    fn sum_count(&self) -> usize {
        SUM_COUNT
    }

    fn denominator(&self, step: &PackedStep) -> usize {
        step.label_tokens
    }

    fn evaluate(&self, scorer: &LabelScorer) -> Tensor {
        sums(&scorer.score())
    }

    /// Every label has the same weight, which is known beforehand. So the logits are computed only once.
    fn train(&self, scorer: &mut LabelScorer, scale: f64) -> Tensor {
        let labels = scorer.micro_batch().targets.len() as i64;
        let weights = Tensor::full([labels], scale, (Kind::Float, scorer.device()));
        sums(&scorer.score_and_backward(&weights))
    }

    fn metrics(&self, totals: &Totals) -> Metrics {
        Metrics { loss: totals.mean(LOSS), accuracy: totals.mean(CORRECT_LABELS) }
    }
}

fn sums(scores: &LabelScores) -> Tensor {
    let loss = -scores.log_probs.sum(Kind::Double);
    let correct_labels = scores.is_correct.sum(Kind::Double);
    Tensor::stack(&[loss, correct_labels], 0)
}
