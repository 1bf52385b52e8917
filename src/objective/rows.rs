//! From labels to the rows that they belong to.

use tch::{Kind, Tensor};

use crate::data::PackedStep;
use crate::device::{TensorExt, upload_indices, zeros};
use crate::model::LabelScorer;

/// For each label that this rank scores, the index of its row among the micro-batch's.
pub fn row_of_each_label(scorer: &LabelScorer) -> Tensor {
    let rows = &scorer.micro_batch().row_labels;
    let row_of = |&label: &usize| rows.partition_point(|row| row.labels.end <= label);
    upload_indices(scorer.labels().iter().map(row_of), scorer.device())
}

/// `[rows of the step]` in fp64: the summed log-probabilities of those of a row's labels that this rank scores.
pub fn log_probs_by_row(scorer: &LabelScorer, step: &PackedStep) -> Tensor {
    let batch = scorer.micro_batch();
    let rows = upload_indices(scorer.labels().iter().map(|&label| batch.rows[batch.labelled[label]]), scorer.device());
    let log_probs = scorer.score().log_probs.to_kind(Kind::Double);
    zeros([step.labels_by_row.len()], log_probs.options()).index_add_(0, &rows, &log_probs)
}
