//! A norm: the op, with its parameters.

use tch::Tensor;

use crate::device::TensorExt;
use crate::model::cost::{Memory, Sizing};
use crate::model::params::{Builder, LocalId, WeightGradient, bias_name, weight_name};
use crate::model::pass::PassContext;
use crate::model::spec::{NormScale, NormSpec};
use crate::ops::norm::{self, NormKind};

pub type NormSaved = norm::Saved;

pub struct Norm {
    kind: NormKind,
    eps: f64,
    pub width: usize,
    weight: Option<LocalId>,
    weight_offset: f64,
    bias: Option<LocalId>,
}

impl Norm {
    pub fn new(builder: &mut Builder, spec: &NormSpec) -> Self {
        Self {
            kind: spec.kind,
            eps: spec.eps,
            width: spec.width,
            weight: (spec.scale != NormScale::One).then(|| builder.local(&weight_name(&spec.module))),
            weight_offset: if spec.scale == NormScale::OnePlusWeight { 1.0 } else { 0.0 },
            bias: spec.has_bias().then(|| builder.local(&bias_name(&spec.module))),
        }
    }

    fn is_trained(&self) -> bool {
        self.weight.is_some_and(|weight| weight.is_trained) || self.bias.is_some_and(|bias| bias.is_trained)
    }

    /// Ones, of the type of `like`, in a norm that has no weight.
    fn weight(&self, pass: &PassContext, like: &Tensor) -> Tensor {
        match self.weight {
            Some(weight) => pass.weight(weight).shallow_clone(),
            None => Tensor::ones([self.width as i64], like.options()),
        }
    }

    fn op<'a>(&self, pass: &'a PassContext, weight: &'a Tensor) -> norm::Norm<'a> {
        let bias = self.bias.map(|bias| pass.weight(bias));
        norm::Norm { kind: self.kind, eps: self.eps, weight, weight_offset: self.weight_offset, bias }
    }

    /// Normalises `x + added`, and saves that sum.
    pub fn forward(&self, pass: &PassContext, x: &Tensor, added: Option<&Tensor>) -> (Tensor, NormSaved) {
        self.op(pass, &self.weight(pass, x)).forward(pass.kernels, x, added)
    }

    /// The forward pass's output again.
    pub fn recompute(&self, pass: &PassContext, saved: &NormSaved) -> Tensor {
        let (output, _) = self.forward(pass, &saved.input, None);
        output
    }

    /// Returns the gradient of the sum, with `grad_residual` added: what reaches that sum by the residual connection.
    pub fn backward(
        &self,
        pass: &PassContext,
        saved: &NormSaved,
        grad: &Tensor,
        grad_residual: Option<&Tensor>,
    ) -> Tensor {
        let grads = self.op(pass, &self.weight(pass, grad)).backward(
            pass.kernels,
            saved,
            grad,
            grad_residual,
            self.is_trained(),
        );
        self.add_gradients(pass, grads.parameters);
        grads.input
    }

    /// See [`norm::Norm::forward_in_place`].
    pub fn forward_in_place(&self, pass: &PassContext, heads: &Tensor) -> NormSaved {
        self.op(pass, &self.weight(pass, heads)).forward_in_place(pass.kernels, heads)
    }

    pub fn backward_in_place(&self, pass: &PassContext, saved: &NormSaved, grad: &Tensor) {
        let weight = self.weight(pass, grad);
        self.add_gradients(
            pass,
            self.op(pass, &weight).backward_in_place(pass.kernels, saved, grad, self.is_trained()),
        );
    }

    fn add_gradients(&self, pass: &PassContext, parameters: Option<Tensor>) {
        if let Some(parameters) = parameters {
            if let Some(weight) = self.weight {
                pass.add_gradient(weight, || WeightGradient::RowSum(parameters.rows(0..1)));
            }
            if let Some(bias) = self.bias {
                pass.add_gradient(bias, || WeightGradient::RowSum(parameters.rows(1..2)));
            }
        }
    }

    /// It saves its input, and the mean and reciprocal deviation of each of the `rows`.
    pub fn memory(&self, sizing: &Sizing, rows: usize) -> Memory {
        let partial_sums =
            if self.is_trained() { sizing.fp32_bytes(norm::max_partial_sums(rows), 2 * self.width) } else { 0 };
        // The backward pass reads the input and two gradients, and writes a third.
        let copies = sizing.copy_bytes(rows, 4 * self.width);
        Memory {
            saved: sizing.bytes(rows, self.width) + sizing.fp32_bytes(rows, 2),
            deferred: 0,
            transient: sizing.bytes(rows, self.width) + partial_sums + copies,
        }
    }
}
