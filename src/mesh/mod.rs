//! Where a rank stands in the mesh, and which ranks it works with. No I/O.

mod slice;

use serde::{Deserialize, Serialize};

pub use slice::{Slice, offset, overlap, relative, runs, split};

/// A size or a position along each axis. Checkpoints store it, so a new axis needs a serde default of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axes {
    pub pipeline: usize,
    pub data: usize,
    pub tensor: usize,
}

/// The mesh as one rank sees it.
///
/// Tensor-parallel ranks communicate most, so they are neighbours and share a node. Pipeline ranks communicate least,
/// and lie furthest apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    pub size: Axes,
    /// This rank's coordinates.
    pub coords: Axes,
}

impl Mesh {
    pub fn new(size: Axes, rank: usize) -> Self {
        let tensor = rank % size.tensor;
        let data = rank / size.tensor % size.data;
        let pipeline = rank / size.tensor / size.data;
        Self { size, coords: Axes { pipeline, data, tensor } }
    }

    pub fn rank(&self) -> usize {
        (self.coords.pipeline * self.size.data + self.coords.data) * self.size.tensor + self.coords.tensor
    }

    /// Whether this rank's term counts in the step's loss. The other tensor ranks have copies of it.
    pub fn counts_loss(&self) -> bool {
        // Every axis is named, so that a new one has to be decided here.
        let Axes { tensor, pipeline: _, data: _ } = self.coords;
        tensor == 0
    }

    /// Whether this rank's tokens count in the step's total. The other tensor ranks and stages have the same ones.
    pub fn counts_tokens(&self) -> bool {
        self.counts_loss() && self.coords.pipeline == 0
    }

    /// The ranks, in order, whose position gives the same `key` as this rank's.
    pub fn ranks_with_same<K: PartialEq>(&self, key: impl Fn(Axes) -> K) -> Vec<usize> {
        let ranks = self.size.pipeline * self.size.data * self.size.tensor;
        (0..ranks).filter(|&rank| key(Self::new(self.size, rank).coords) == key(self.coords)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensor_ranks_are_neighbours_and_stages_are_far_apart() {
        let mesh = Mesh::new(Axes { pipeline: 2, data: 3, tensor: 2 }, 9);
        assert_eq!((mesh.coords, mesh.rank()), (Axes { pipeline: 1, data: 1, tensor: 1 }, 9));
        assert_eq!(mesh.ranks_with_same(|coords| (coords.pipeline, coords.data)), [8, 9]);
        assert_eq!(mesh.ranks_with_same(|coords| (coords.pipeline, coords.tensor)), [7, 9, 11]);
        assert_eq!(mesh.ranks_with_same(|coords| (coords.data, coords.tensor)), [3, 9]);
    }
}
