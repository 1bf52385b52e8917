//! An MLP, gated or plain.
//!
//! ```text
//! projected = x W_in^T                 [tokens, width], or [tokens, 2 * width] with a gate
//! activated = activation(projected)    [tokens, width]
//! y         = activated W_out^T        [tokens, hidden]
//! ```

use tch::Tensor;

use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use crate::model::batch::Tokens;
use crate::model::cost::{Load, Memory, Work};
use crate::model::params::Builder;
use crate::model::pass::Pass;
use crate::model::spec::MlpSpec;
use crate::ops::activation::Activation;

pub struct Mlp {
    input: Linear,
    activation: Activation,
    output: Linear,
    tokens: Tokens,
}

pub struct MlpSaved {
    input: LinearSaved,
    projected: Tensor,
    activated: Option<Tensor>,
    output: LinearSaved,
}

impl Mlp {
    pub fn new(builder: &mut Builder, spec: &MlpSpec, tokens: Tokens) -> Self {
        Self {
            input: Linear::new(builder, &Vec::from_iter(&spec.inputs), tokens),
            activation: spec.activation,
            output: Linear::new(builder, &[&spec.output], tokens),
            tokens,
        }
    }

    fn saves_activated(&self, is_selective: bool) -> bool {
        !is_selective && self.output.backward_needs_input()
    }
}

impl Branch for Mlp {
    type Saved = MlpSaved;

    fn forward(&self, pass: &Pass, x: &Tensor) -> (Tensor, MlpSaved) {
        let (projected, input) = self.input.forward(pass, x);
        let activated = self.activation.forward(pass.kernels, &projected);
        let (y, output) = self.output.forward(pass, &activated);
        let activated = self.saves_activated(pass.is_selective).then_some(activated);
        (y, MlpSaved { input, projected, activated, output })
    }

    fn backward(&self, pass: &Pass, x: impl FnOnce() -> Tensor, saved: MlpSaved, grad: &Tensor) -> Option<Tensor> {
        let MlpSaved { input, projected, activated, output } = saved;
        let activated = || activated.unwrap_or_else(|| self.activation.forward(pass.kernels, &projected));
        let grad_activated = self.output.backward(pass, activated, output, grad)?;
        let grad_projected = self.activation.backward(pass.kernels, &projected, &grad_activated);
        self.input.backward(pass, x, input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, load: &Load) -> Memory {
        let rows = load.count(self.tokens);
        let projected = self.input.outputs();
        let activated = self.output.inputs;
        let saved_activated = if self.saves_activated(load.is_selective()) { activated } else { 0 };
        let input = self.input.memory(load);
        let output = self.output.memory(load);

        // What the backward pass holds at each of its three steps.
        let in_output = load.bytes(rows, 2 * activated) + output.transient;
        let gradients = load.bytes(rows, activated + projected);
        let in_activation = gradients + load.copy_bytes(rows, activated + 2 * projected);
        let in_input = gradients + load.bytes(rows, self.input.inputs) + input.transient;
        // The first step frees the saved activation.
        let transient = in_output.max(in_activation).max(in_input) - load.bytes(rows, saved_activated);
        Memory { transient, ..input.then(output).plus(load.bytes(rows, projected + saved_activated), 0) }
    }

    fn work(&self) -> Work {
        self.input.work() + self.output.work()
    }
}
