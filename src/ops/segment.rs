//! How a micro-batch's tokens make up rows that may share their starts.

use std::ops::Range;

/// A range of a micro-batch's tokens that continues the earlier segments which are its prefixes.
///
/// Segments form trees. Each is followed at once by all those that have it as a prefix, and a leaf ends a row. For
/// example, a system prompt may be the root of several pairs' prompts, each of which has two answers.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub tokens: Range<usize>,
    /// The tokens of each segment above this one, from the root down.
    pub prefixes: Vec<Range<usize>>,
}

impl Segment {
    pub fn root(tokens: Range<usize>) -> Self {
        Self { tokens, prefixes: Vec::new() }
    }

    pub fn child(&self, tokens: Range<usize>) -> Self {
        Self { tokens, prefixes: self.path().collect() }
    }

    pub fn depth(&self) -> usize {
        self.prefixes.len()
    }

    /// The prefixes, and then this segment's own tokens.
    pub fn path(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.prefixes.iter().chain([&self.tokens]).cloned()
    }

    /// The position in its row of this segment's first token.
    pub fn first_position(&self) -> usize {
        self.prefixes.iter().map(Range::len).sum()
    }
}

/// Cuts consecutive trees apart. All but the first segment of a tree are its root's children's trees.
pub fn trees(segments: &[Segment]) -> impl Iterator<Item = &[Segment]> {
    segments.chunk_by(|_, next| next.depth() > segments[0].depth())
}

/// Trees of any depth, with `count` segments in all.
#[cfg(test)]
pub fn random_segments(random: &mut fastrand::Rng, count: usize, max_tokens: usize) -> Vec<Segment> {
    let mut segments = Vec::<Segment>::new();
    for _ in 0..count {
        let mut prefixes = Vec::from_iter(segments.last().into_iter().flat_map(Segment::path));
        let start = prefixes.last().map_or(0, |last| last.end);
        prefixes.truncate(random.usize(..=prefixes.len()));
        segments.push(Segment { tokens: start..start + random.usize(1..max_tokens), prefixes });
    }
    segments
}
