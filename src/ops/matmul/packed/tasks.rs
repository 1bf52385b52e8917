//! How a product is cut into tasks. No other sizes measured faster on Zen 3 or Zen 5.

use std::ops::Range;

use crate::device::threads;
use crate::mesh::{runs, split};

/// The bounds on the lines in a block.
const MIN_BLOCK_LINES: usize = 32;
const MAX_BLOCK_LINES: usize = 64;
/// A block of this depth and [`MAX_BLOCK_LINES`] fits a second-level cache of 256 KiB.
const BLOCK_DEPTH: usize = 768;
/// This many tasks let threads of uneven speed finish together.
const TASKS_PER_THREAD: usize = 4;

/// Cuts a dot product's terms into even ranges. These set the order of the sum, so they depend only on its length.
pub fn depth_runs(depth: usize) -> impl Iterator<Item = Range<usize>> {
    runs(depth, depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(16))
}

/// An operand's size. It may be cut only between panels.
#[derive(Clone, Copy)]
pub struct Extent {
    pub lines: usize,
    pub panel_lines: usize,
}

pub struct Task {
    /// The lines of one operand that the task packs.
    pub block: Range<usize>,
    /// The lines of the other operand that it multiplies them by.
    pub other: Range<usize>,
}

pub fn tasks(blocked: Extent, other: Extent) -> impl Iterator<Item = Task> {
    for_threads(threads::count(), blocked, other)
}

fn for_threads(threads: usize, blocked: Extent, other: Extent) -> impl Iterator<Item = Task> {
    let mut blocks = Vec::new();
    let mut start = 0;
    while start < blocked.lines {
        // Where panels allow, blocks shrink towards the end, which shortens the wait for the last.
        let remaining = blocked.lines - start;
        let size = if threads == 1 {
            MAX_BLOCK_LINES
        } else {
            (remaining / (2 * threads)).clamp(MIN_BLOCK_LINES, MAX_BLOCK_LINES)
        };
        let end = start + size.next_multiple_of(blocked.panel_lines);
        blocks.push(start..end.min(blocked.lines));
        start = end;
    }
    // A block that is split among tasks is packed by each, so that is done only to keep all threads busy.
    let panels = other.lines.div_ceil(other.panel_lines);
    let parts = (1 + TASKS_PER_THREAD * (threads - 1)).div_ceil(blocks.len().max(1)).min(panels);
    blocks.into_iter().flat_map(move |block| {
        (0..parts).map(move |part| {
            let own_panels = split(panels, parts, part);
            let lines = own_panels.start * other.panel_lines..other.lines.min(own_panels.end * other.panel_lines);
            Task { block: block.clone(), other: lines }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_the_result_once_and_start_at_panels() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let threads = random.usize(1..70);
            let lines = random.usize(0..400);
            let others = random.usize(0..100);
            let mut counts = vec![0; lines * others];
            let blocked = Extent { lines, panel_lines: 16 };
            let other = Extent { lines: others, panel_lines: 6 };
            for Task { block, other: run } in for_threads(threads, blocked, other) {
                assert!(block.start % 16 == 0 && run.start % 6 == 0 && !block.is_empty() && !run.is_empty());
                for line in block {
                    for other in run.clone() {
                        counts[line * others + other] += 1;
                    }
                }
            }
            assert!(counts.iter().all(|&count| count == 1), "{threads} threads, {lines} x {others}");
        }
    }
}
