//! How a micro-batch's segments are cut into chunks, and which segment takes its first state from which.

use tch::{Device, Tensor};

use crate::device::upload_indices;
use crate::ops::attention::Segment;

/// The tokens in a chunk on a GPU. `kernels.cu` has the same constant.
pub const GPU_CHUNK: usize = 64;

/// A segment without a prefix is a *root*. The segments that have it as their prefix come straight after it.
///
/// On a GPU, each segment is padded to whole chunks, and the roots' chunks come before all the others.
pub struct Chunks {
    segments: Vec<Segment>,
    pub(super) count: usize,
    pub(super) roots: usize,
    /// `[tokens]`: each token's place among the padded tokens.
    pub(super) slots: Tensor,
    /// `[segments + 1]`: each segment's first chunk, with the roots first.
    pub(super) starts: Tensor,
    /// For each segment that has a prefix, the index of that prefix among the roots.
    pub(super) parents: Tensor,
}

impl Chunks {
    /// The segments cover the tokens, in order.
    pub fn new(segments: &[Segment], device: Device) -> Self {
        let mut roots = Vec::<&Segment>::new();
        let mut followers = Vec::new();
        let mut parents = Vec::new();
        for segment in segments {
            if segment.prefix.is_empty() {
                roots.push(segment);
            } else {
                assert!(roots.last().is_some_and(|root| root.tokens == segment.prefix), "a prefix is the last root");
                followers.push(segment);
                parents.push(roots.len() - 1);
            }
        }
        let mut slots = vec![0; segments.last().map_or(0, |last| last.tokens.end)];
        let mut starts = vec![0];
        let mut count = 0;
        for segment in roots.iter().chain(&followers) {
            for (slot, token) in (count * GPU_CHUNK..).zip(segment.tokens.clone()) {
                slots[token] = slot;
            }
            count += segment.tokens.len().div_ceil(GPU_CHUNK);
            starts.push(count);
        }
        Self {
            segments: segments.to_vec(),
            count,
            roots: roots.len(),
            slots: upload_indices(slots, device),
            starts: upload_indices(starts, device),
            parents: upload_indices(parents, device),
        }
    }

    /// Each root, followed by the segments that share it. No state passes from one such tree to another.
    pub(super) fn trees(&self) -> impl Iterator<Item = &[Segment]> {
        self.segments.chunk_by(|_, next| !next.prefix.is_empty())
    }

    pub(super) fn segment_count(&self) -> usize {
        self.segments.len()
    }
}
