//! Context parallelism: the ranks that divide each micro-batch's tokens.
//!
//! Tokens go to the ranks in turn. So no rank has more than one token more than another, and the labels, which sit at
//! the ends of rows, are spread as evenly. A rank may have no labels, or even no tokens. Only a mixer needs the other
//! ranks' tokens, and `layers/head_swap.rs` brings it those.

use std::iter::StepBy;
use std::ops::Range;

use tch::Tensor;

use crate::comm::Group;

/// The default is a rank that has all the tokens.
#[derive(Clone, Copy, Default)]
pub struct ContextParallel<'a> {
    /// `None` unless there are several ranks.
    pub group: Option<&'a Group>,
}

impl ContextParallel<'_> {
    pub fn size(self) -> usize {
        self.group.map_or(1, |group| group.size)
    }

    pub fn index(self) -> usize {
        self.group.map_or(0, |group| group.index)
    }

    /// The ones that this rank has, of a micro-batch's `count` tokens.
    pub fn own_tokens(self, count: usize) -> StepBy<Range<usize>> {
        (self.index()..count).step_by(self.size())
    }

    /// A token's index among this rank's, if this rank has it.
    pub fn own_index_of(self, token: usize) -> Option<usize> {
        (token % self.size() == self.index()).then(|| token / self.size())
    }

    /// Views the rows of the tokens that `rank` has, in a tensor with a row for each of a micro-batch's tokens.
    pub fn rows_of(self, rank: usize, all: &Tensor) -> Tensor {
        all.slice(0, rank as i64, None, self.size() as i64)
    }

    /// Sums `terms` over the ranks, in place.
    pub fn sum(self, terms: &Tensor) {
        if let Some(group) = self.group {
            group.all_reduce(terms).wait();
        }
    }
}
