//! What the model asks for: local tensors, each made of boxes of Hugging Face's global ones.
//!
//! The model owns no weights. It declares slots, is lent their tensors for each pass, and hands back contributions
//! to their gradients. Where the values live, and when they move, is ZeRO's business.

use std::collections::HashMap;

use tch::{Kind, Tensor};

use super::architecture::{Architecture, Depth};
use super::lora::Lora;
use super::share::Share;
use crate::device::TensorExt;
use crate::mesh::Slice;
use crate::ops::{Kernels, matmul};

/// Slots that are needed at the same moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Block {
    /// On its own, since a tied head uses it too, perhaps on another stage.
    TokenTable,
    Input,
    Layer(usize),
    Output,
}

/// Who else, among the tensor ranks, holds a piece.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Nobody,
    /// All of them, and each uses it on the tokens that it has outside the tensor-parallel regions.
    Outside,
    /// All of them, and each uses it on its own heads or columns, so each has part of its gradient.
    Inside,
    /// Those with the same KV head, and each has part of its gradient.
    KvReplicas,
}

/// The value of a tensor that no file supplies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Constant(f32),
    Normal { std: f32 },
    Uniform { bound: f32 },
}

/// A box of one global tensor.
#[derive(Clone, Debug)]
pub struct Piece {
    pub name: String,
    pub shape: Vec<usize>,
    pub slice: Slice,
    pub sharing: Sharing,
    pub fill: Fill,
}

/// A local tensor: its pieces, one after the other along the first dimension.
#[derive(Clone, Debug)]
pub struct Slot {
    pub id: SlotId,
    pub block: Block,
    pub pieces: Vec<Piece>,
}

/// The same on every tensor rank of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlotId {
    pub index: usize,
    pub trained: bool,
}

pub type Weights = HashMap<SlotId, Tensor>;

impl Piece {
    pub fn whole(name: String, shape: Vec<usize>, sharing: Sharing, fill: Fill) -> Self {
        Self { name, slice: Slice::whole(&shape), shape, sharing, fill }
    }

    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }
}

impl Slot {
    pub fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.slice.len()).sum()
    }

    pub fn shape(&self) -> Vec<i64> {
        let (first, length) = (&self.pieces[0], self.len() as i64);
        let columns = first.slice.columns.len() as i64;
        if first.is_matrix() { vec![length / columns, columns] } else { vec![length] }
    }
}

/// What a rank's modules are built from, and the slots that they have declared so far.
pub struct Builder<'a> {
    pub architecture: &'a Architecture,
    pub lora: Option<&'a Lora>,
    pub share: Share,
    /// Where new slots go.
    pub block: Block,
    pub slots: Vec<Slot>,
    /// No gradient is needed below this.
    pub lowest_trained: Depth,
}

impl Builder<'_> {
    /// A slot of the base model, which LoRA freezes. Declaring one again gives the same slot.
    pub fn base(&mut self, pieces: Vec<Piece>) -> SlotId {
        let known = self.slots.iter().find(|slot| slot.pieces[0].name == pieces[0].name).map(|slot| slot.id);
        known.unwrap_or_else(|| self.declare(pieces, self.lora.is_none()))
    }

    pub fn adapter(&mut self, pieces: Vec<Piece>) -> SlotId {
        self.declare(pieces, true)
    }

    fn declare(&mut self, pieces: Vec<Piece>, trained: bool) -> SlotId {
        let id = SlotId { index: self.slots.len(), trained };
        self.slots.push(Slot { id, block: self.block, pieces });
        id
    }

    pub fn matrix_fill(&self) -> Fill {
        Fill::Normal { std: self.architecture.init_std as f32 }
    }
}

/// A term of a slot's gradient, not yet computed. A schedule may put that off until the rank would be idle.
pub enum Contribution {
    /// `grad_output^T input`.
    Product { kernels: Kernels, grad_output: Tensor, input: Tensor },
    /// The sum of a matrix's rows.
    RowSum(Tensor),
    /// Each row of `values`, added to the row that `rows` names.
    Scatter { rows: Tensor, values: Tensor },
}

impl Contribution {
    /// Adds to an fp32 gradient. One that is `blank` holds rubbish and is overwritten, which saves zeroing it.
    pub fn add_to(self, mut gradient: Tensor, blank: bool) {
        if blank && !matches!(self, Self::Product { .. }) {
            drop(gradient.zero_());
        }
        match self {
            Self::Product { kernels, grad_output, input } => {
                let multiply = if blank { matmul::set_product } else { matmul::add_product };
                multiply(&kernels, &gradient, &grad_output.tr(), &input);
            }
            Self::RowSum(rows) => gradient.accumulate(&rows.sum_dim_intlist(0, false, Kind::Float)),
            Self::Scatter { rows, values } => drop(gradient.index_add_(0, &rows, &values.fp32())),
        }
    }
}
