//! Where each slot lies in its flat bucket.
//!
//! All tensor ranks use the same offsets, with room for the largest rank's slot. So a piece that several of them
//! hold lies in the same shard on each, and its gradient can be summed once a step, after ZeRO's reduction.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::mesh::{Slice, overlap, relative};
use crate::model::{Block, Model, Piece, Section, Share, Slot};
use crate::parallel::Topology;

/// Slots and shards start at multiples of this many elements, which suits wide loads and tensor cores.
const ALIGNMENT: usize = 64;

/// A block's trained slots, or its frozen ones.
pub struct Layout {
    pub block: Block,
    pub trained: bool,
    /// Each with its offset.
    pub slots: Vec<(Slot, usize)>,
    /// A multiple of the shard count.
    pub len: usize,
}

/// The elements of one piece that lie in some range of a bucket.
pub struct Span<'a> {
    pub piece: &'a Piece,
    /// Counted within the piece's box.
    pub elements: Range<usize>,
    /// Counted within the bucket.
    pub place: Range<usize>,
}

/// This rank's part of the model, and its buckets. Unless it `trains`, all are frozen and need no optimizer state.
pub fn lay_out(model: &Model, topology: &Topology, trains: bool) -> (Vec<Section>, Vec<Layout>) {
    let (mesh, layers) = (topology.mesh, topology.layers_of(topology.mesh.at.pipeline, &model.architecture));
    let build = |rank| model.build(Share::new(&model.architecture, mesh.size.tensor, rank), &layers);
    // A split gives the first rank the longest run of each kind, and it alone holds the biases that are added once.
    let ((sections, slots), (_, largest)) = (build(mesh.at.tensor), build(0));
    let mut layouts = BTreeMap::new();
    for (slot, largest) in slots.into_iter().zip(largest) {
        assert!(slot.len() <= largest.len());
        let (block, trained) = (slot.block, trains && slot.id.trained);
        let layout = layouts.entry((block, trained)).or_insert(Layout { block, trained, slots: Vec::new(), len: 0 });
        layout.slots.push((slot, layout.len));
        layout.len += largest.len().next_multiple_of(ALIGNMENT);
    }
    let padded = |layout: Layout| Layout { len: layout.len.next_multiple_of(ALIGNMENT * topology.shards), ..layout };
    (sections, layouts.into_values().map(padded).collect())
}

impl Layout {
    /// The pieces in a range of the bucket, without the padding between them.
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = Span<'_>> {
        let placed = self.slots.iter().flat_map(|(slot, offset)| {
            slot.pieces
                .iter()
                .scan(*offset, |start, piece| Some((piece, std::mem::replace(start, *start + piece.slice.len()))))
        });
        placed.filter_map(move |(piece, start)| {
            let place = overlap(&(start..start + piece.slice.len()), &range);
            (!place.is_empty()).then(|| Span { piece, elements: relative(&place, start), place })
        })
    }
}

impl Span<'_> {
    /// Up to three boxes of the global tensor, each with its place in the bucket.
    pub fn boxes(&self) -> impl Iterator<Item = (Slice, Range<usize>)> {
        let start = self.place.start;
        self.piece
            .slice
            .cover(self.elements.clone())
            .into_iter()
            .map(move |(slice, run)| (slice, start + run.start..start + run.end))
    }
}
