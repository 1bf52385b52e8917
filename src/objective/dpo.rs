//! Direct preference optimisation (Rafailov et al., 2023): the mean of a step's pairs' losses, plus `sft_weight` times
//! the next-token loss of their chosen answers.
//!
//! A label's weight depends on both answers' whole log-probabilities. So the head scores all the labels, and then
//! computes their logits again for the backward pass, rather than keep them.

use tch::{Kind, Tensor};

use super::interface::{Metrics, Objective, Rewards, Totals};
use super::pair_loss::{pair_losses, sides};
use super::rows::row_of_each_label;
use crate::config;
use crate::data::PackedStep;
use crate::device::{TensorExt, upload, upload_indices, zeros};
use crate::model::LabelScorer;

/// Two gains that differ by less than this fraction of the log-probabilities are a tie. Before the first update they
/// differ only by rounding, which would make the accuracy depend on the mesh.
const TIE_FRACTION: f64 = 1e-6;

// The indices of the sums over all the pairs. The same sums over each source's pairs follow them.
const PAIRS: usize = 0;
const PAIR_LOSS: usize = 1;
const CHOSEN_GAIN: usize = 2;
const REJECTED_GAIN: usize = 3;
const WINS: usize = 4;
const CHOSEN_LOG_PROB: usize = 5;
const CHOSEN_LABELS: usize = 6;
const CORRECT_CHOSEN_LABELS: usize = 7;
const SUMS: usize = 8;

pub struct Dpo {
    pub settings: config::Dpo,
    /// The names of `data.sources`.
    pub sources: Vec<String>,
}

/// A micro-batch's pairs, once they have been scored.
struct Scored {
    sums: Tensor,
    /// `[pairs, 2]`: the gradient of each pair's loss by its answers' log-probabilities.
    gradients: Tensor,
    row_of_each_label: Tensor,
}

impl Objective for Dpo {
    fn sum_count(&self) -> usize {
        SUMS * (1 + self.sources.len())
    }

    fn denominator(&self, step: &PackedStep) -> usize {
        step.labels_by_row.len() / 2
    }

    fn evaluate(&self, scorer: &LabelScorer, step: &PackedStep) -> Tensor {
        self.score(scorer, step).sums
    }

    fn train(&self, scorer: &mut LabelScorer, step: &PackedStep, scale: f64) -> Tensor {
        let Scored { sums, gradients, row_of_each_label } = self.score(scorer, step);
        // The next-token loss is a mean over labels, and `scale` divides by the pairs.
        let chosen_labels: usize = step.labels_by_row.iter().step_by(2).sum();
        let sft_weight = self.settings.sft_weight * self.denominator(step) as f64 / chosen_labels as f64;
        let weights = (upload(&[sft_weight, 0.0], scorer.device()) - gradients) * scale;
        scorer.score_and_backward(&weights.fp32().view([-1]).index_select(0, &row_of_each_label));
        sums
    }

    fn metrics(&self, totals: &Totals) -> Metrics {
        let config::Dpo { beta, sft_weight, .. } = self.settings;
        let mean = |sums: &[f64], sum: usize, count: usize| sums[sum] / sums[count].max(1.0);
        let loss_of = |sums| mean(sums, PAIR_LOSS, PAIRS) - sft_weight * mean(sums, CHOSEN_LOG_PROB, CHOSEN_LABELS);
        let (all, by_source) = totals.sums.split_at(SUMS);
        let with_pairs = self.sources.iter().zip(by_source.chunks(SUMS)).filter(|(_, sums)| sums[PAIRS] > 0.0);
        Metrics {
            loss: loss_of(all),
            accuracy: mean(all, CORRECT_CHOSEN_LABELS, CHOSEN_LABELS),
            loss_by_source: with_pairs.map(|(name, sums)| (name.clone(), loss_of(sums))).collect(),
            rewards: Some(Rewards {
                chosen: beta * totals.mean(CHOSEN_GAIN),
                rejected: beta * totals.mean(REJECTED_GAIN),
                accuracy: totals.mean(WINS),
            }),
        }
    }
}

impl Dpo {
    fn score(&self, scorer: &LabelScorer, step: &PackedStep) -> Scored {
        let rows = &scorer.micro_batch().row_labels;
        let device = scorer.device();
        let row_of_each_label = row_of_each_label(scorer);
        let scores = scorer.score();
        let by_label = Tensor::stack(&[scores.log_probs, scores.is_correct.fp32()], 0).to_kind(Kind::Double);
        let by_row = zeros([2, rows.len()], by_label.options()).index_add_(1, &row_of_each_label, &by_label);
        scorer.context_parallel().sum(&by_row);
        let [log_probs, correct_labels] = [0, 1].map(|index| by_row.get(index).view([-1, 2]));

        let by_pair = |values: Vec<f64>| upload(&values, device).view([-1, 2]);
        let label_counts = by_pair(rows.iter().map(|row| row.labels.len() as f64).collect());
        let gains = &log_probs - by_pair(rows.iter().map(|row| step.reference_log_probs[row.row]).collect());
        let losses = pair_losses(self.settings.loss, self.settings.beta, &gains, &label_counts);

        let (chosen_gain, rejected_gain) = sides(&gains);
        let rounding = log_probs.sum_dim_intlist(1, false, Kind::Double) * -TIE_FRACTION;
        let mut terms: [_; SUMS] = std::array::from_fn(|_| Tensor::new());
        terms[PAIRS] = losses.values.ones_like();
        terms[PAIR_LOSS] = losses.values;
        terms[WINS] = (&chosen_gain - &rejected_gain).gt_tensor(&rounding).to_kind(Kind::Double);
        terms[CHOSEN_GAIN] = chosen_gain;
        terms[REJECTED_GAIN] = rejected_gain;
        terms[CHOSEN_LOG_PROB] = sides(&log_probs).0;
        terms[CHOSEN_LABELS] = sides(&label_counts).0;
        terms[CORRECT_CHOSEN_LABELS] = sides(&correct_labels).0;
        let terms = Tensor::stack(&terms, 1);

        // Pairs of no named source go to a spare last row.
        let source_count = self.sources.len();
        let sources = rows.iter().step_by(2).map(|row| step.sources[row.row].unwrap_or(source_count));
        let by_source =
            zeros([source_count + 1, SUMS], terms.options()).index_add_(0, &upload_indices(sources, device), &terms);
        let overall = terms.sum_dim_intlist(0, true, Kind::Double);
        let sums = Tensor::cat(&[overall, by_source.rows(0..source_count)], 0).view([-1]);
        // Every context rank now has the whole pairs' sums, which must count once.
        let sums = if scorer.context_parallel().index() == 0 { sums } else { sums.zeros_like() };
        Scored { sums, gradients: losses.gradients, row_of_each_label }
    }
}
