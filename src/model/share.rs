//! The heads, MLP columns and vocabulary that one tensor rank holds.

use std::ops::Range;

use super::architecture::Architecture;
use crate::mesh::split;

/// Tensor cores want matrix sizes in multiples of this.
const GRAIN: usize = 8;

#[derive(Clone, Debug)]
pub struct Share {
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub mlp: Range<usize>,
    pub vocabulary: Range<usize>,
    /// The first rank also holds what must be added only once: the bias of a product that is summed over ranks.
    pub is_first: bool,
}

impl Share {
    /// Up to the KV-head count, whole groups are dealt out. Above it, each KV head is replicated and its query
    /// heads are dealt out.
    pub fn is_possible(architecture: &Architecture, ranks: usize) -> bool {
        let heads_split = ranks <= architecture.kv_heads
            || (ranks.is_multiple_of(architecture.kv_heads) && ranks <= architecture.heads);
        heads_split && ranks <= architecture.mlp_width.min(architecture.vocab_size)
    }

    /// How many consecutive ranks hold each KV head.
    pub fn kv_replicas(architecture: &Architecture, ranks: usize) -> usize {
        (ranks / architecture.kv_heads).max(1)
    }

    pub fn new(architecture: &Architecture, ranks: usize, rank: usize) -> Self {
        let (replicas, group) = (Self::kv_replicas(architecture, ranks), architecture.heads / architecture.kv_heads);
        let kv_heads = split(architecture.kv_heads, ranks / replicas, rank / replicas);
        let (first, within) = (kv_heads.start * group, split(kv_heads.len() * group, replicas, rank % replicas));
        Self {
            heads: first + within.start..first + within.end,
            kv_heads,
            mlp: split_by_grain(architecture.mlp_width, ranks, rank),
            vocabulary: split_by_grain(architecture.vocab_size, ranks, rank),
            is_first: rank == 0,
        }
    }
}

fn split_by_grain(total: usize, parts: usize, index: usize) -> Range<usize> {
    let grain = if total >= GRAIN * parts { GRAIN } else { 1 };
    let grains = split(total.div_ceil(grain), parts, index);
    grains.start * grain..total.min(grains.end * grain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::toy;

    #[test]
    fn shares_cover_the_model_and_keep_queries_with_their_keys() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let (kv_heads, group) = (random.usize(1..6), random.usize(1..8));
            let architecture = Architecture {
                kv_heads,
                heads: kv_heads * group,
                mlp_width: random.usize(1..200),
                vocab_size: random.usize(1..999),
                ..toy("llama")
            };
            for ranks in (1..40).filter(|&ranks| Share::is_possible(&architecture, ranks)) {
                let shares: Vec<_> = (0..ranks).map(|rank| Share::new(&architecture, ranks, rank)).collect();
                let covers = |part: fn(&Share) -> &Range<usize>, total| {
                    shares.iter().all(|share| !part(share).is_empty())
                        && shares.iter().flat_map(|share| part(share).clone()).eq(0..total)
                };
                assert!(
                    covers(|share| &share.heads, architecture.heads)
                        && covers(|share| &share.mlp, architecture.mlp_width)
                );
                assert!(covers(|share| &share.vocabulary, architecture.vocab_size));
                for Share { heads, kv_heads, .. } in shares {
                    let local_group = heads.len() / kv_heads.len();
                    assert!(
                        heads.enumerate().all(|(local, head)| head / group == kv_heads.start + local / local_group)
                    );
                }
            }
        }
    }
}
