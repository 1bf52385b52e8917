//! An MLP, gated or plain.
//!
//! ```text
//! projected = x W_in^T                 [tokens, width], or [tokens, 2 * width] with a gate
//! activated = activation(projected)    [tokens, width]; with a gate, activation(gate) * up
//! y         = activated W_out^T        [tokens, hidden]
//! ```

use tch::Tensor;

use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::params::Builder;
use crate::model::pass::PassContext;
use crate::model::spec::MlpSpec;
use crate::ops::activation::{Activation, Operands};

pub struct Mlp {
    input: Linear,
    activation: Activation,
    is_gated: bool,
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
            input: Linear::new(builder, &spec.inputs(), tokens),
            activation: spec.activation,
            is_gated: spec.up.is_some(),
            output: Linear::new(builder, &[&spec.output], tokens),
            tokens,
        }
    }

    /// See [`Linear::inside_region`].
    pub fn inside_region(self) -> Self {
        Self { input: self.input.inside_region(), output: self.output.inside_region(), ..self }
    }

    fn operands(&self, projected: &Tensor) -> Operands {
        Operands::side_by_side(projected, self.is_gated)
    }

    fn saves_activated(&self, is_selective: bool) -> bool {
        !is_selective && self.output.backward_needs_input()
    }
}

impl Branch for Mlp {
    type Saved = MlpSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, _side: &mut SideStates) -> (Tensor, MlpSaved) {
        let (projected, input) = self.input.forward(pass, x);
        let activated = self.activation.forward(pass.kernels, &self.operands(&projected));
        let (y, output) = self.output.forward(pass, &activated);
        let activated = self.saves_activated(pass.is_selective).then_some(activated);
        (y, MlpSaved { input, projected, activated, output })
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: MlpSaved,
        grad: &Tensor,
        _side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        let MlpSaved { input, projected, activated, output } = saved;
        let activated =
            || activated.unwrap_or_else(|| self.activation.forward(pass.kernels, &self.operands(&projected)));
        let grad_activated = self.output.backward(pass, activated, output, grad)?;
        let grad_projected = projected.empty_like();
        self.activation.backward(
            pass.kernels,
            &self.operands(&projected),
            &grad_activated,
            &self.operands(&grad_projected),
        );
        self.input.backward(pass, x, input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let rows = sizing.count(self.tokens);
        let projected = self.input.outputs();
        let activated = self.output.inputs;
        let saved_activated = if self.saves_activated(sizing.is_selective()) { activated } else { 0 };
        let input = self.input.memory(sizing);
        let output = self.output.memory(sizing);

        let saved = sizing.bytes(rows, projected + saved_activated);
        let held = if sizing.has_backward {
            // What the backward pass holds at each of its three steps. The first frees the saved activation.
            let in_output = sizing.bytes(rows, 2 * activated) + output.transient;
            let gradients = sizing.bytes(rows, activated + projected);
            let in_activation = gradients + sizing.copy_bytes(rows, activated + 2 * projected);
            let in_input = gradients + sizing.bytes(rows, self.input.inputs) + input.transient;
            in_output.max(in_activation).max(in_input)
        } else {
            let scratch = input.transient.max(sizing.copy_bytes(rows, activated + projected)).max(output.transient);
            sizing.bytes(rows, activated) + scratch
        };
        Memory { transient: held - sizing.bytes(rows, saved_activated), ..input.followed_by(output).plus_saved(saved) }
    }

    fn work(&self) -> Work {
        self.input.work() + self.output.work()
    }
}
