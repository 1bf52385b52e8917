//! What passes from one layer to the next.

use tch::Tensor;

/// The hidden states of this rank's local tokens. Their gradient has the same form.
///
/// A family that passes more between its layers adds a field here and to the three functions that flatten it, and has
/// `Sublayer` carry it through. Pipeline stages exchange whatever those functions give.
pub struct HiddenStates {
    /// The residual stream, `[tokens, hidden]`.
    pub residual: Tensor,
    /// The last branch's output, if it has yet to be added to `residual`. The next norm's kernel adds it for free.
    pub branch_output: Option<Tensor>,
}

impl HiddenStates {
    pub fn new(residual: Tensor) -> Self {
        Self { residual, branch_output: None }
    }

    /// The residual stream with the last branch's output added.
    pub fn summed(self) -> Tensor {
        match self.branch_output {
            Some(branch_output) => self.residual + branch_output,
            None => self.residual,
        }
    }

    /// The widths of the tensors that [`Self::into_tensors`] gives.
    pub fn widths(hidden: usize) -> Vec<usize> {
        vec![hidden]
    }

    /// Flattens the states, to send them to another stage or to keep them for recomputation.
    pub fn into_tensors(self) -> Vec<Tensor> {
        vec![self.summed()]
    }

    /// The inverse of [`Self::into_tensors`].
    pub fn from_tensors(tensors: &[Tensor]) -> Self {
        Self::new(tensors[0].shallow_clone())
    }
}
