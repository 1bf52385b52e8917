//! Signs that a run will work, and still not give what the user wants.

use std::collections::BTreeSet;

use tch::{Kind, Tensor};

use super::inputs::Inputs;
use crate::config::{Config, Init};
use crate::data::{Dataset, Prepared};
use crate::device::TensorExt;
use crate::error::Result;
use crate::hub::Tokenizer;
use crate::hub::weights::{BAND_ELEMENTS, StoredTensor};
use crate::mesh::Region;
use crate::model::{Architecture, Source};

const SAMPLED_ROWS: usize = 1000;
const NAMED_TOKENS: usize = 5;

pub fn loss_of_random_weights(config: &Config, architecture: &Architecture, first_loss: f64) {
    let guessing = (architecture.vocab_size as f64).ln();
    if config.model.init == Init::Pretrained && first_loss > 0.95 * guessing {
        log::warn!(
            "the first loss, {first_loss:.2}, is that of random weights ({guessing:.2} or more); \
             check that the tokens are from this model's tokenizer and that its weights are trained"
        );
    }
}

/// A base model's chat tokens often have rows in the head that were never trained. LoRA leaves them so, and the
/// model then cannot learn to end its turn.
pub fn untrained_head_rows(inputs: &Inputs, source: &Source, data: &Prepared) -> Result<()> {
    let head = source.stored(&format!("{}.weight", inputs.model.architecture.head_table()));
    let Some(head) = head.filter(|_| inputs.model.lora.is_some()) else { return Ok(()) };
    let (dataset, untrained, mut found) = (Dataset::open(&data.path)?, untrained_rows(head)?, BTreeSet::new());
    for index in (0..dataset.len()).step_by(dataset.len().div_ceil(SAMPLED_ROWS)) {
        let row = dataset.row(index)?;
        found.extend(
            row.tokens
                .into_iter()
                .zip(row.mask)
                .filter(|&(id, label)| label != 0 && untrained[id as usize])
                .map(|(id, _)| id),
        );
    }
    if !found.is_empty() {
        let tokenizer = Tokenizer::load(&inputs.folder).ok();
        let name = |&id: &u32| {
            tokenizer.as_ref().map_or_else(|| id.to_string(), |tokenizer| format!("{:?}", tokenizer.decode(&[id])))
        };
        let names = Vec::from_iter(found.iter().take(NAMED_TOKENS).map(name)).join(", ");
        log::warn!(
            "{} label tokens ({names}) have untrained rows in the head, which LoRA keeps frozen: the model cannot \
             learn to predict them, and never stops if one ends its turn. Start from an instruct model, or train \
             without [lora]",
            found.len()
        );
    }
    Ok(())
}

/// A row that was never a target has either stayed at zero, or been pushed the same way as the unused rows beside it.
fn untrained_rows(head: &StoredTensor) -> Result<Vec<bool>> {
    let (mut norms, mut like_next) = (Vec::new(), Vec::new());
    for band in Region::whole(&head.shape).bands(BAND_ELEMENTS) {
        let rows =
            head.read(&Region { rows: band.rows.start..head.shape[0].min(band.rows.end + 1), ..band.clone() })?.fp32();
        let pairs = rows.row_count() - 1;
        norms.push(rows.rows(0..band.rows.len()).norm_scalaropt_dim(2, 1, false));
        like_next.push(Tensor::cosine_similarity(&rows.rows(0..pairs), &rows.rows(1..pairs + 1), 1, 1e-12).gt(0.995));
    }
    let (norms, like_next) = (Tensor::cat(&norms, 0), Tensor::cat(&like_next, 0).to_kind(Kind::Int64));
    let has_twin = like_next.constant_pad_nd([0, 1]) + like_next.constant_pad_nd([1, 0]);
    Ok(Vec::try_from(has_twin.gt(0).logical_or(&norms.lt_tensor(&(norms.median() * 0.01))))
        .expect("one flag for each row"))
}
