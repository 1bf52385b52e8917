//! Which layers each stage gets.

use std::ops::Range;

use crate::model::{ModelWork, Work};

/// Ranges of layers of about equal cost, counting the embedding and the head. Each has at least one layer.
pub fn stage_layers(work: &ModelWork, stages: usize) -> Vec<Range<usize>> {
    let mut ranges = split_as_if_alike(work, stages);
    while move_a_boundary(work, &mut ranges) {}
    ranges
}

/// The forward multiply-adds for a token that has a label. Attention's scores depend on the rows, and are left out.
fn cost(work: Work) -> u64 {
    work.forward.per_token + work.forward.per_label
}

/// Gives each layer in turn to the cheapest stage, as though every layer had the mean cost.
fn split_as_if_alike(work: &ModelWork, stages: usize) -> Vec<Range<usize>> {
    let layer_cost = cost(work.layers.iter().copied().sum()) / work.layers.len() as u64;
    let mut counts = vec![1; stages];
    let mut costs = vec![layer_cost; stages];
    costs[0] += cost(work.embedding);
    costs[stages - 1] += cost(work.head);
    for _ in stages..work.layers.len() {
        // A tie goes to the later stage, which holds fewer micro-batches at a time.
        let cheapest = (0..stages).rev().min_by_key(|&stage| costs[stage]).expect("there is a stage");
        counts[cheapest] += 1;
        costs[cheapest] += layer_cost;
    }
    let mut ranges = Vec::new();
    let mut start = 0;
    for count in counts {
        ranges.push(start..start + count);
        start += count;
    }
    ranges
}

/// Moves one layer between two neighbouring stages, if that makes the costlier of them cheaper. This helps only where
/// layers differ. Returns whether there was such a move.
fn move_a_boundary(work: &ModelWork, ranges: &mut [Range<usize>]) -> bool {
    for stage in 1..ranges.len() {
        let start = ranges[stage - 1].start;
        let boundary = ranges[stage].start;
        let end = ranges[stage].end;
        let max_cost = |boundary| cost(work.of_stage(start..boundary)).max(cost(work.of_stage(boundary..end)));
        for moved in [boundary - 1, boundary + 1] {
            if start < moved && moved < end && max_cost(moved) < max_cost(boundary) {
                ranges[stage - 1].end = moved;
                ranges[stage].start = moved;
                return true;
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Cost;

    fn model(layers: &[usize], head: usize) -> ModelWork {
        let work = |forward| Work { forward, ..Work::default() };
        ModelWork {
            embedding: Work::default(),
            layers: layers.iter().map(|&layer| work(Cost::each_token(layer))).collect(),
            head: work(Cost::each_label(head)),
        }
    }

    #[test]
    fn the_head_counts_and_no_stage_is_empty() {
        assert_eq!(stage_layers(&model(&[1; 8], 0), 3), [0..2, 2..5, 5..8]);
        assert_eq!(stage_layers(&model(&[1; 8], 2), 2), [0..5, 5..8]);
        assert_eq!(stage_layers(&model(&[1; 8], 50), 3), [0..3, 3..7, 7..8]);
    }

    #[test]
    fn two_stages_split_unlike_layers_as_well_as_is_possible() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let layers = Vec::from_iter((0..random.usize(2..20)).map(|_| random.usize(1..100)));
            let work = model(&layers, random.usize(..200));
            let max_cost = |at| cost(work.of_stage(0..at)).max(cost(work.of_stage(at..layers.len())));
            assert_eq!(Some(max_cost(stage_layers(&work, 2)[0].end)), (1..layers.len()).map(max_cost).min());

            let ranges = stage_layers(&work, random.usize(1..=layers.len()));
            assert!(ranges.iter().all(|range| !range.is_empty()));
            assert!(ranges.into_iter().flatten().eq(0..layers.len()));
        }
    }
}
