//! A norm module: the op with its slots.

use tch::Tensor;

use super::parameters::{Builder, Contribution, Fill, Piece, Sharing, SlotId};
use super::pass::Pass;
use crate::device::TensorExt;
use crate::ops::norm::{Norm, NormKind, Saved};

pub struct NormModule {
    kind: NormKind,
    eps: f64,
    weight: SlotId,
    bias: Option<SlotId>,
}

impl NormModule {
    pub fn new(builder: &mut Builder, name: &str, width: usize, sharing: Sharing) -> Self {
        let (kind, eps) = (builder.architecture.norm, builder.architecture.norm_eps);
        let mut declare = |part, value| {
            builder.base(vec![Piece::whole(format!("{name}.{part}"), vec![width], sharing, Fill::Constant(value))])
        };
        Self {
            kind,
            eps,
            weight: declare("weight", 1.0),
            bias: (kind == NormKind::Layer).then(|| declare("bias", 0.0)),
        }
    }

    fn op<'a>(&self, pass: &'a Pass) -> Norm<'a> {
        Norm {
            kind: self.kind,
            eps: self.eps,
            weight: pass.weight(self.weight),
            bias: self.bias.map(|bias| pass.weight(bias)),
        }
    }

    pub fn forward(&self, pass: &Pass, x: &Tensor, added: Option<&Tensor>) -> (Tensor, Saved) {
        self.op(pass).forward(pass.kernels, x, added)
    }

    pub fn backward(&self, pass: &Pass, saved: &Saved, grad: &Tensor, bypass: Option<&Tensor>) -> Tensor {
        let grads = self.op(pass).backward(pass.kernels, saved, grad, bypass, self.weight.trained);
        if let Some(parameters) = grads.parameters {
            for (row, slot) in [self.weight].into_iter().chain(self.bias).enumerate() {
                pass.contribute(slot, || Contribution::RowSum(parameters.rows(row..row + 1)));
            }
        }
        grads.input
    }
}
