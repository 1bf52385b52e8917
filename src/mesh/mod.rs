//! Where a rank stands in the mesh, and which ranks it works with. No I/O.

mod slice;

use serde::{Deserialize, Serialize};

pub use slice::{Slice, offset, overlap, relative, runs, split};

/// A size or a position along each axis.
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
    pub at: Axes,
}

impl Mesh {
    pub fn new(size: Axes, rank: usize) -> Self {
        let tensor = rank % size.tensor;
        let data = rank / size.tensor % size.data;
        let pipeline = rank / size.tensor / size.data;
        Self { size, at: Axes { pipeline, data, tensor } }
    }

    pub fn rank(&self) -> usize {
        (self.at.pipeline * self.size.data + self.at.data) * self.size.tensor + self.at.tensor
    }

    /// The ranks, in order, whose position gives the same `key` as this rank's.
    pub fn ranks_with_same<K: PartialEq>(&self, key: impl Fn(Axes) -> K) -> Vec<usize> {
        let ranks = self.size.pipeline * self.size.data * self.size.tensor;
        (0..ranks).filter(|&rank| key(Self::new(self.size, rank).at) == key(self.at)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensor_ranks_are_neighbours_and_stages_are_far_apart() {
        let mesh = Mesh::new(Axes { pipeline: 2, data: 3, tensor: 2 }, 9);
        assert_eq!((mesh.at, mesh.rank()), (Axes { pipeline: 1, data: 1, tensor: 1 }, 9));
        assert_eq!(mesh.ranks_with_same(|at| (at.pipeline, at.data)), [8, 9]);
        assert_eq!(mesh.ranks_with_same(|at| (at.pipeline, at.tensor)), [7, 9, 11]);
        assert_eq!(mesh.ranks_with_same(|at| (at.data, at.tensor)), [3, 9]);
    }
}
