//! Where a rank stands in the mesh, and which ranks it works with. No I/O.

mod slice;

use serde::{Deserialize, Serialize};

pub use slice::{Slice, offset, overlap, relative, runs, split};

/// A size or a position along each axis. Checkpoints store it, so a new axis needs a serde default of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axes {
    pub pipeline: usize,
    pub data: usize,
    #[serde(default = "one_rank")]
    pub context: usize,
    pub tensor: usize,
}

fn one_rank() -> usize {
    1
}

/// The mesh as one rank sees it.
///
/// Tensor-parallel ranks communicate most, so they are neighbours and share a node. Context ranks come next. Pipeline
/// ranks communicate least, and lie furthest apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    pub size: Axes,
    /// This rank's coordinates.
    pub coords: Axes,
}

impl Mesh {
    pub fn new(size: Axes, rank: usize) -> Self {
        let tensor = rank % size.tensor;
        let context = rank / size.tensor % size.context;
        let data = rank / size.tensor / size.context % size.data;
        let pipeline = rank / size.tensor / size.context / size.data;
        Self { size, coords: Axes { pipeline, data, context, tensor } }
    }

    pub fn rank(&self) -> usize {
        (self.coords.pipeline * self.replicas() + self.replica_at(self.coords)) * self.size.tensor + self.coords.tensor
    }

    /// How many ranks compute with the same weights, each on tokens of its own: the data and the context axis together.
    /// ZeRO and expert parallelism divide these ranks, and make no difference between the two axes.
    pub fn replicas(&self) -> usize {
        self.size.data * self.size.context
    }

    /// Which of those ranks lies at `coords`.
    pub fn replica_at(&self, coords: Axes) -> usize {
        coords.data * self.size.context + coords.context
    }

    /// Whether this rank's term counts in the step's loss. The other tensor ranks have copies of it.
    pub fn counts_loss(&self) -> bool {
        // Every axis is named, so that a new one has to be decided here.
        let Axes { tensor, pipeline: _, data: _, context: _ } = self.coords;
        tensor == 0
    }

    /// Whether this rank's micro-batches count in the step's tokens. Only data-parallel ranks differ in them.
    pub fn counts_tokens(&self) -> bool {
        self.counts_loss() && self.coords.pipeline == 0 && self.coords.context == 0
    }

    /// The ranks, in order, whose position gives the same `key` as this rank's.
    pub fn ranks_with_same<K: PartialEq>(&self, key: impl Fn(Axes) -> K) -> Vec<usize> {
        let ranks = self.size.pipeline * self.replicas() * self.size.tensor;
        (0..ranks).filter(|&rank| key(Self::new(self.size, rank).coords) == key(self.coords)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensor_ranks_are_neighbours_and_stages_are_far_apart() {
        let mesh = Mesh::new(Axes { pipeline: 2, data: 3, context: 2, tensor: 2 }, 19);
        assert_eq!((mesh.coords, mesh.rank()), (Axes { pipeline: 1, data: 1, context: 1, tensor: 1 }, 19));
        assert_eq!(mesh.ranks_with_same(|coords| Axes { tensor: 0, ..coords }), [18, 19]);
        assert_eq!(mesh.ranks_with_same(|coords| Axes { context: 0, ..coords }), [17, 19]);
        assert_eq!(mesh.ranks_with_same(|coords| Axes { data: 0, ..coords }), [15, 19, 23]);
        assert_eq!(mesh.ranks_with_same(|coords| Axes { pipeline: 0, ..coords }), [7, 19]);
    }
}
