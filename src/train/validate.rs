//! The loss and accuracy over every validation row, once each.

use super::feed::Feed;
use super::job::Job;
use super::trainer::Trainer;
use crate::data::{Order, Position, Prepared};
use crate::error::Result;
use crate::run_dir::metrics::Validation;

/// `goes_on` is asked between batches, and gives the same answer on all ranks. `None` if it said no.
pub fn validate(
    job: &Job,
    trainer: &mut Trainer,
    data: &Prepared,
    mut goes_on: impl FnMut() -> Result<bool>,
) -> Result<Option<Validation>> {
    let order = Order::as_in_file(data.rows, job.config.train.global_batch_size);
    let batches = order.steps_left(Position::default(), 1);
    let start = || Feed::start(&data.path, order, Position::default(), job.packer(), job.topology.mesh.at.data);
    let feed = job.world.together("opening the validation data", start)?;
    let (mut loss, mut right, mut labels) = (0.0, 0.0, 0.0);
    for batch in 0..batches {
        if batch > 0 && !goes_on()? {
            return Ok(None);
        }
        let (packed, _) = job.world.or_abort(feed.next())?;
        let [loss_sum, right_sum] = trainer.evaluate(&packed);
        (loss, right, labels) = (loss + loss_sum, right + right_sum, labels + packed.label_tokens as f64);
    }
    Ok(Some(Validation { val_loss: loss / labels, val_accuracy: right / labels }))
}
