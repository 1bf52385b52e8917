//! The shared expert: `y = mlp(x)`, or `sigmoid(gate(x)) * mlp(x)`. Its output and its input's gradient are one tensor
//! rank's terms, which the mixture sums.

use tch::{Kind, Tensor};

use crate::device::TensorExt;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::layers::branch::Branch;
use crate::model::layers::linear::{Linear, LinearSaved};
use crate::model::layers::mlp::{Mlp, MlpSaved};
use crate::model::params::Builder;
use crate::model::pass::{PassContext, sum_of};
use crate::model::spec::SharedExpertSpec;

pub struct SharedExpert {
    mlp: Mlp,
    gate: Option<Linear>,
    tokens: Tokens,
}

pub struct SharedSaved {
    mlp: MlpSaved,
    gate: Option<GateSaved>,
}

struct GateSaved {
    linear: LinearSaved,
    sigmoid: Tensor,
    mlp_output: Tensor,
}

impl SharedExpert {
    pub fn new(builder: &mut Builder, spec: &SharedExpertSpec, tokens: Tokens) -> Self {
        Self {
            mlp: Mlp::new(builder, &spec.mlp, tokens).inside_region(),
            gate: spec.gate.as_ref().map(|gate| Linear::new(builder, &[gate], tokens).inside_region()),
            tokens,
        }
    }

    pub fn forward(&self, pass: &PassContext, x: &Tensor) -> (Tensor, SharedSaved) {
        let (mlp_output, mlp) = self.mlp.forward(pass, x, &mut SideStates::new());
        let Some(gate) = &self.gate else { return (mlp_output, SharedSaved { mlp, gate: None }) };
        let (logit, linear) = gate.forward(pass, x);
        let sigmoid = logit.sigmoid();
        (&mlp_output * &sigmoid, SharedSaved { mlp, gate: Some(GateSaved { linear, sigmoid, mlp_output }) })
    }

    pub fn backward(
        &self,
        pass: &PassContext,
        x: impl Fn() -> Tensor,
        saved: SharedSaved,
        grad: &Tensor,
    ) -> Option<Tensor> {
        let (Some(gate), Some(GateSaved { linear, sigmoid, mlp_output })) = (&self.gate, saved.gate) else {
            return self.mlp.backward(pass, x, saved.mlp, grad, &mut SideStates::new());
        };
        let grad_sigmoid = (mlp_output * grad).sum_dim_intlist(1, true, Kind::Float);
        let grad_logit = Tensor::sigmoid_backward(&grad_sigmoid, &sigmoid.fp32()).to_kind(grad.kind());
        let through_mlp = self.mlp.backward(pass, &x, saved.mlp, &(grad * sigmoid), &mut SideStates::new());
        sum_of([through_mlp, gate.backward(pass, x, linear, &grad_logit)])
    }

    pub fn backward_needs_input(&self) -> bool {
        self.mlp.backward_needs_input() || self.gate.as_ref().is_some_and(Linear::backward_needs_input)
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let mlp = self.mlp.memory(sizing);
        let Some(gate) = &self.gate else { return mlp };
        let output = sizing.bytes(sizing.count(self.tokens), gate.inputs);
        let mut both = mlp.followed_by(gate.memory(sizing).plus_transient(output)).plus_saved(output);
        if self.mlp.backward_needs_input() && gate.backward_needs_input() {
            // Their deferred gradients keep the same input, which is as large as the output.
            both.deferred -= output;
        }
        both
    }

    pub fn work(&self) -> Work {
        self.mlp.work() + self.gate.as_ref().map_or_else(Work::default, Linear::work)
    }
}
