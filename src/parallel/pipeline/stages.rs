//! Which layers each stage gets.

use std::ops::Range;

use crate::model::Architecture;

/// Runs of layers of about equal cost, with the head counted on the last. Each has at least one layer.
pub fn stage_layers(architecture: &Architecture, stages: usize) -> Vec<Range<usize>> {
    let mut counts = vec![1; stages];
    for _ in stages..architecture.layers {
        let cost = |stage: &usize| {
            counts[*stage] * architecture.layer_size() + if stage + 1 == stages { architecture.head_size() } else { 0 }
        };
        // A tie goes to the later stage, which holds fewer micro-batches at a time.
        let cheapest = (0..stages).rev().min_by_key(cost).expect("there is a stage");
        counts[cheapest] += 1;
    }
    counts.into_iter().scan(0, |start, count| Some(std::mem::replace(start, *start + count)..*start)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::toy;

    #[test]
    fn the_head_counts_and_no_stage_is_empty() {
        let model = toy("llama");
        let with_head_of = |layers: usize| Architecture {
            vocab_size: layers * model.layer_size(),
            embedding_width: 1,
            ..model.clone()
        };
        assert_eq!(stage_layers(&with_head_of(0), 3), [0..2, 2..5, 5..8]);
        assert_eq!(stage_layers(&with_head_of(2), 2), [0..5, 5..8]);
        assert_eq!(stage_layers(&with_head_of(50), 3), [0..3, 3..7, 7..8]);
    }
}
