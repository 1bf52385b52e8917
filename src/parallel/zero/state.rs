//! The state that outlasts a step, and loading it from a model or a checkpoint.

use tch::Tensor;

use super::bucket::Bucket;
use super::store::Store;
use crate::device::TensorExt;
use crate::error::Result;
use crate::hub::weights::BAND_ELEMENTS;
use crate::mesh::Slice;
use crate::model::params::{Format, Parameter};

/// What a checkpoint keeps of each trained element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Weight,
    ExpAvg,
    ExpAvgSq,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Weight, Self::ExpAvg, Self::ExpAvgSq];
}

/// Reads a slice of a parameter in its format, which for a quantised one gives packed rows.
type Read<'a> = &'a dyn Fn(&Parameter, &Slice) -> Result<Tensor>;

/// Each rank loads its own shards and does not communicate, so call [`Store::mark_weights_updated`] afterwards.
impl Store {
    pub fn load_frozen(&self, read: Read) -> Result<()> {
        let mut frozen = self.buckets.iter().filter(|bucket| !bucket.layout.key.is_trained);
        frozen.try_for_each(|bucket| bucket.fill(&bucket.weights_shard(), read))
    }

    pub fn load_trained(&self, state: State, read: Read) -> Result<()> {
        for bucket in self.trained_buckets() {
            bucket.fill(&bucket.state(state), read)?;
            if state == State::Weight {
                bucket.weights_shard().assign(&bucket.state(state));
            }
        }
        Ok(())
    }
}

impl Bucket {
    /// The shard of one state of a trained bucket.
    pub fn state(&self, state: State) -> Tensor {
        let training = self.training();
        match state {
            State::Weight => &training.master,
            State::ExpAvg => &training.exp_avg,
            State::ExpAvgSq => &training.exp_avg_sq,
        }
        .shallow_clone()
    }

    /// Reads this rank's shard of the bucket into `shard`, a band of rows at a time.
    fn fill(&self, shard: &Tensor, read: Read) -> Result<()> {
        for span in self.layout.spans(self.shard.clone()) {
            for (slice, place) in span.slices() {
                for band in slice.bands(BAND_ELEMENTS) {
                    let start = place.start + (band.rows.start - slice.rows.start) * band.columns.len();
                    let place = self.view_in_shard(shard, &(start..start + band.len()));
                    let values = if span.parameter.format == Format::Nf4 {
                        // A ZeRO shard may end inside a packed row.
                        let whole_rows = Slice { rows: band.rows, columns: span.shard.slice.columns.clone() };
                        read(span.parameter, &whole_rows)?.columns(band.columns)
                    } else {
                        read(span.parameter, &band)?
                    };
                    place.assign(&values.reshape([-1]));
                }
            }
        }
        Ok(())
    }
}
