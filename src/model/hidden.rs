//! What passes from one layer to the next, and from one pipeline stage to the next.

use std::collections::BTreeMap;

use tch::Tensor;

use super::batch::Tokens;
use super::cost::Sizing;
use super::params::{Partition, TensorRank};
use super::spec::ModelSpec;
use crate::device::{TensorExt, zeros};

/// The hidden states of this rank's local tokens. Their gradient has the same form.
pub struct HiddenStates {
    /// The residual stream, `[tokens, hidden]`.
    pub residual: Tensor,
    /// The last branch's output, if it has yet to be added to `residual`. The next norm's kernel adds it for free. In a
    /// gradient, this is `None` where that output has the same gradient as `residual`.
    pub branch_output: Option<Tensor>,
    pub side: SideStates,
}

/// What goes past the residual stream, straight to a later layer. A missing gradient is zero.
pub type SideStates = BTreeMap<SideKey, Tensor>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SideKey {
    /// The embedding's input for the layer with this index: `[local tokens, width]`.
    LayerInput(usize),
    /// This rank's values and then its keys, of the layer with this index, for all of its context rank's tokens.
    KeysAndValues(usize),
}

/// The tensors that cross from one layer to the next, as a list that a pipeline stage can send.
pub struct Boundary {
    hidden: usize,
    /// The side states that come from below the boundary and are read above it, each with its width on this rank.
    side_widths: BTreeMap<SideKey, usize>,
}

impl HiddenStates {
    pub fn new(residual: Tensor) -> Self {
        Self { residual, branch_output: None, side: SideStates::new() }
    }

    /// Adds the last branch's output to the residual stream.
    pub fn summed(self) -> Self {
        match self.branch_output {
            Some(branch_output) => {
                Self { residual: self.residual + branch_output, branch_output: None, side: self.side }
            }
            None => self,
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.residual].into_iter().chain(&self.branch_output).chain(self.side.values())
    }

    /// The same states, with `change` applied to each tensor.
    pub fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        Self {
            residual: change(&self.residual),
            branch_output: self.branch_output.as_ref().map(&change),
            side: self.side.iter().map(|(side, tensor)| (*side, change(tensor))).collect(),
        }
    }

    pub fn shallow_clone(&self) -> Self {
        self.map(Tensor::shallow_clone)
    }
}

impl Boundary {
    /// The boundary just below the layer at `index`.
    pub fn below(spec: &ModelSpec, index: usize, rank: TensorRank) -> Self {
        let mut side_widths = BTreeMap::new();
        for (above, layer) in spec.layers.iter().enumerate().skip(index) {
            if let Some(layer_inputs) = &spec.embedding.layer_inputs {
                side_widths.insert(SideKey::LayerInput(above), layer_inputs.norm.width);
            }
            if let Some(attention) = layer.attention()
                && let Some(source) = attention.kv_source_layer().filter(|&source| source < index)
            {
                let key_width = Partition::KvHeads(attention.heads).range(rank).len();
                side_widths.insert(SideKey::KeysAndValues(source), 2 * key_width);
            }
        }
        Self { hidden: spec.hidden, side_widths }
    }

    /// The shapes of the tensors, for a micro-batch with this many tokens on this context rank, and local ones.
    pub fn shapes(&self, all_tokens: usize, local_tokens: usize) -> Vec<[usize; 2]> {
        let mut shapes = vec![[local_tokens, self.hidden]];
        for (side, &width) in &self.side_widths {
            shapes.push(match side {
                SideKey::LayerInput(_) => [local_tokens, width],
                SideKey::KeysAndValues(_) => [all_tokens, width],
            });
        }
        shapes
    }

    pub fn bytes(&self, sizing: &Sizing) -> usize {
        sizing.bytes(sizing.local_count(Tokens::All), self.hidden) + self.side_bytes(sizing)
    }

    /// The bytes of the side states alone.
    pub fn side_bytes(&self, sizing: &Sizing) -> usize {
        let shapes = self.shapes(sizing.tokens, sizing.local_count(Tokens::All));
        shapes[1..].iter().map(|&[rows, columns]| sizing.bytes(rows, columns)).sum()
    }

    pub fn flatten(&self, states: HiddenStates, all_tokens: usize) -> Vec<Tensor> {
        let HiddenStates { residual, mut side, .. } = states.summed();
        let shapes = self.shapes(all_tokens, residual.row_count());
        let options = residual.options();
        let mut tensors = vec![residual];
        for (key, &shape) in self.side_widths.keys().zip(&shapes[1..]) {
            tensors.push(side.remove(key).map_or_else(|| zeros(shape, options), |tensor| tensor.contiguous()));
        }
        tensors
    }

    /// The inverse of [`Self::flatten`].
    pub fn unflatten(&self, tensors: Vec<Tensor>) -> HiddenStates {
        let mut tensors = tensors.into_iter();
        let residual = tensors.next().expect("the residual stream comes first");
        HiddenStates { residual, branch_output: None, side: self.side_widths.keys().copied().zip(tensors).collect() }
    }
}
