//! How a product is cut into tasks. No other sizes measured faster on Zen 3 or Zen 5.

use std::ops::Range;

use crate::device::threads;
use crate::mesh::{runs, split};

/// The least and the most lines in a block.
const BLOCK_LINES: [usize; 2] = [32, 64];
/// With the lines, this keeps a block within a second-level cache of 256 KiB.
const BLOCK_DEPTH: usize = 768;
/// Enough for threads of uneven speed to finish together.
const TASKS_PER_THREAD: usize = 4;

/// Even runs of the sum's indices. They set the order of the sum, so they depend on nothing but its length.
pub fn depth_runs(depth: usize) -> impl Iterator<Item = Range<usize>> {
    runs(depth, depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(16))
}

/// Each task's block of one operand's lines, and its run of the other's. An operand is given as its count of lines
/// and the lines in a panel, and is cut between panels.
pub fn tasks(blocked: [usize; 2], other: [usize; 2]) -> impl Iterator<Item = [Range<usize>; 2]> {
    for_threads(threads::count(), blocked, other)
}

fn for_threads(
    threads: usize,
    [lines, panel]: [usize; 2],
    [other_lines, other_panel]: [usize; 2],
) -> impl Iterator<Item = [Range<usize>; 2]> {
    let ([least, most], mut blocks, mut next) = (BLOCK_LINES, Vec::new(), 0);
    while next < lines {
        // Where panels allow, blocks shrink towards the end, which shortens the wait for the last.
        let size = if threads == 1 { most } else { ((lines - next) / (2 * threads)).clamp(least, most) };
        blocks.push(next..lines.min(next + size.next_multiple_of(panel)));
        next += size.next_multiple_of(panel);
    }
    // A block that is split among tasks is packed by each, so that is done only to keep all threads busy.
    let panels = other_lines.div_ceil(other_panel);
    let parts = (1 + TASKS_PER_THREAD * (threads - 1)).div_ceil(blocks.len().max(1)).min(panels);
    blocks.into_iter().flat_map(move |block| {
        let part = move |part| split(panels, parts, part);
        (0..parts)
            .map(part)
            .map(move |run| [block.clone(), run.start * other_panel..other_lines.min(run.end * other_panel)])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_the_result_once_and_start_at_panels() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let (threads, lines, others) = (random.usize(1..70), random.usize(0..400), random.usize(0..100));
            let mut counts = vec![0; lines * others];
            for [block, run] in for_threads(threads, [lines, 16], [others, 6]) {
                assert!(block.start % 16 == 0 && run.start % 6 == 0 && !block.is_empty() && !run.is_empty());
                block.for_each(|line| run.clone().for_each(|other| counts[line * others + other] += 1));
            }
            assert!(counts.iter().all(|&count| count == 1), "{threads} threads, {lines} x {others}");
        }
    }
}
