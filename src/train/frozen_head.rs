//! A base model's chat tokens often have rows in the head that were never trained, and so are all alike. A frozen head
//! stays so. The model then learns when to write such a token, but not which one.

use std::collections::BTreeSet;

use tch::{Kind, Tensor};

use super::inputs::Inputs;
use crate::data::{Dataset, Prepared};
use crate::device::TensorExt;
use crate::error::Result;
use crate::hub::weights::BAND_ELEMENTS;
use crate::hub::{Tokenizer, TrainedTemplate};
use crate::mesh::Slice;
use crate::model::InitialWeights;
use crate::model::params::Parameter;

const SAMPLED_ROWS: usize = 1000;
const NAMED_TOKENS: usize = 5;
/// Two rows are alike if they are nearer than this fraction of the median row's norm. In SmolLM2-135M, 29 untrained
/// rows are this near to that of `<|im_end|>`, and the usual distance is over 1.
const ALIKE_DISTANCE: f64 = 0.2;

/// Warns of labels that the run cannot learn, and returns the template to export. In that, every token that a frozen
/// head cannot tell from a stop token is a stop token too.
pub fn check(inputs: &Inputs, source: &InitialWeights, data: &Prepared) -> Result<Option<TrainedTemplate>> {
    let mut template = data.summary.template.clone();
    let head = inputs.model.parameters.get(&inputs.model.spec.head_weight());
    if head.is_trained || !source.is_stored(head) {
        return Ok(template);
    }
    let RowSurvey { is_untrained, median_norm } = survey_rows(source, head)?;
    warn_of_untrained_labels(inputs, data, &is_untrained)?;
    if let Some(template) = &mut template {
        let mut alike = BTreeSet::new();
        for &stop in template.stop_tokens.iter().filter(|&&id| is_untrained.get(id as usize) == Some(&true)) {
            alike.extend(rows_near(source, head, stop as usize, ALIKE_DISTANCE * median_norm)?);
        }
        alike.retain(|id| !template.stop_tokens.contains(id));
        if !alike.is_empty() {
            log::info!(
                "the export also stops at the {} tokens that the head cannot tell from a turn's end",
                alike.len()
            );
        }
        template.stop_tokens.extend(alike);
    }
    Ok(template)
}

fn warn_of_untrained_labels(inputs: &Inputs, data: &Prepared, is_untrained: &[bool]) -> Result<()> {
    let dataset = Dataset::open(&data.path)?;
    let mut found = BTreeSet::new();
    for index in (0..dataset.len()).step_by(dataset.len().div_ceil(SAMPLED_ROWS)) {
        let row = dataset.row(index)?;
        let labels = row.tokens.into_iter().zip(row.mask).filter(|&(_, label)| label != 0);
        found.extend(labels.map(|(id, _)| id).filter(|&id| is_untrained[id as usize]));
    }
    if !found.is_empty() {
        let tokenizer = Tokenizer::load(&inputs.folder).ok();
        let name = |&id: &u32| {
            tokenizer.as_ref().map_or_else(|| id.to_string(), |tokenizer| format!("{:?}", tokenizer.decode(&[id])))
        };
        let names = Vec::from_iter(found.iter().take(NAMED_TOKENS).map(name)).join(", ");
        log::warn!(
            "{} label tokens ({names}) have untrained rows in the head, which LoRA keeps frozen: the model cannot \
             learn to tell them from other untrained tokens, and may not stop if one ends its turn. Start from an \
             instruct model, or train without [lora]",
            found.len()
        );
    }
    Ok(())
}

struct RowSurvey {
    is_untrained: Vec<bool>,
    median_norm: f64,
}

/// A row that was never a target has either stayed at zero, or been pushed the same way as the unused rows beside it.
fn survey_rows(source: &InitialWeights, head: &Parameter) -> Result<RowSurvey> {
    let mut norms = Vec::new();
    let mut like_next = Vec::new();
    for band in Slice::whole(&head.shape).bands(BAND_ELEMENTS) {
        let rows = source
            .read(head, &Slice { rows: band.rows.start..head.shape[0].min(band.rows.end + 1), ..band.clone() })?
            .fp32();
        let pairs = rows.row_count() - 1;
        norms.push(rows.rows(0..band.rows.len()).norm_scalaropt_dim(2, 1, false));
        like_next.push(Tensor::cosine_similarity(&rows.rows(0..pairs), &rows.rows(1..pairs + 1), 1, 1e-12).gt(0.995));
    }
    let norms = Tensor::cat(&norms, 0);
    let like_next = Tensor::cat(&like_next, 0).to_kind(Kind::Int64);
    let has_twin = like_next.constant_pad_nd([0, 1]) + like_next.constant_pad_nd([1, 0]);
    let median_norm = norms.median().double_value(&[]);
    let is_untrained = has_twin.gt(0).logical_or(&norms.lt(median_norm * 0.01));
    Ok(RowSurvey { is_untrained: Vec::try_from(is_untrained).expect("one flag for each row"), median_norm })
}

fn rows_near(source: &InitialWeights, head: &Parameter, row: usize, distance: f64) -> Result<Vec<u32>> {
    let whole = Slice::whole(&head.shape);
    let center = source.read(head, &Slice { rows: row..row + 1, ..whole.clone() })?.fp32();
    let mut near = Vec::new();
    for band in whole.bands(BAND_ELEMENTS) {
        let is_near = (source.read(head, &band)?.fp32() - &center).norm_scalaropt_dim(2, 1, false).lt(distance);
        let is_near = Vec::<bool>::try_from(is_near).expect("one flag for each row");
        near.extend(band.rows.zip(is_near).filter(|&(_, is_near)| is_near).map(|(id, _)| id as u32));
    }
    Ok(near)
}
