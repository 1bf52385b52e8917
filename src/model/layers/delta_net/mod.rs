//! A gated delta-rule mixer, as in Qwen3.5.
//!
//! ```text
//! qkv, gate, b, a = x W_in^T
//! qkv             = silu(convolution(qkv))
//! beta            = sigmoid(b)                              [tokens, value_heads]
//! log_decay       = -exp(log_rate) * softplus(a + bias)     [tokens, value_heads]
//! context         = delta_rule(qkv, log_decay, beta)        [tokens, value_heads * value_dim]
//! y               = (norm(context) * silu(gate)) W_o^T      the norm is of each head
//! ```

mod core;

use std::ops::Range;

use tch::Tensor;

use self::core::{CallSaved, DeltaCore, GateGradients};
use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use super::norm::{Norm, NormSaved};
use crate::device::{TensorExt, empty};
use crate::mesh::relative;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::params::{Builder, LocalId, WeightGradient};
use crate::model::pass::PassContext;
use crate::model::spec::DeltaNetSpec;
use crate::ops::activation::{Activation, Operands};
use crate::ops::delta_rule::{Inputs, Shape};

pub struct DeltaNet {
    input: Linear,
    /// The input projection's output has these two kinds of columns.
    qkv: Range<usize>,
    controls: Range<usize>,
    /// These three are columns of the `controls`.
    gate: Range<usize>,
    beta: Range<usize>,
    time_step: Range<usize>,
    core: DeltaCore,
    log_rate: LocalId,
    time_step_bias: LocalId,
    norm: Norm,
    output: Linear,
    output_tokens: Tokens,
}

pub struct DeltaNetSaved {
    input: LinearSaved,
    controls: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    core: Vec<CallSaved>,
    /// It has the delta rule's result. The norm's output and the gated one are computed again.
    norm: NormSaved,
    output: LinearSaved,
}

impl DeltaNet {
    pub fn new(builder: &mut Builder, spec: &DeltaNetSpec, output_tokens: Tokens) -> Self {
        // Queries and keys come first, so that ranks which share a key head keep it at one offset of their buckets.
        let projections = [&spec.query, &spec.key, &spec.value, &spec.gate, &spec.beta, &spec.time_step];
        let input = Linear::new(builder, &projections, Tokens::All);
        let [query, _, value, gate, beta, time_step] = &input.columns[..] else { unreachable!("there are six") };
        let shape = Shape { key_heads: query.len() / spec.shape.key_dim, value_heads: beta.len(), ..spec.shape };
        Self {
            qkv: query.start..value.end,
            controls: gate.start..time_step.end,
            gate: relative(gate, gate.start),
            beta: relative(beta, gate.start),
            time_step: relative(time_step, gate.start),
            input,
            core: DeltaCore::new(builder, spec, shape),
            log_rate: builder.local(&spec.log_rate_name()),
            time_step_bias: builder.local(&spec.time_step_bias_name()),
            norm: Norm::new(builder, &spec.norm),
            output: Linear::new(builder, &[&spec.output], output_tokens),
            output_tokens,
        }
    }

    /// `-exp(log_rate)`, for each head.
    fn decay_factors(&self, pass: &PassContext) -> Tensor {
        -pass.weight(self.log_rate).fp32().exp()
    }

    /// What goes into the softplus.
    fn time_steps(&self, pass: &PassContext, controls: &Tensor) -> Tensor {
        controls.columns(self.time_step.clone()).fp32() + pass.weight(self.time_step_bias)
    }

    /// Views `[tokens, heads * value_dim]` with a row for each head.
    fn by_head(&self, matrix: &Tensor) -> Tensor {
        matrix.view([-1, self.core.shape.value_dim as i64])
    }

    /// The gate and the normalised heads that it multiplies, or where their gradients go.
    fn gate_operands(&self, controls: &Tensor, heads: &Tensor) -> Operands {
        Operands::gated(&controls.columns(self.gate.clone()), &heads.view([-1, self.gate.len() as i64]))
    }

    /// The output projection's input.
    fn gated(&self, pass: &PassContext, controls: &Tensor, normed: &Tensor) -> Tensor {
        pass.select(&Activation::Silu.forward(pass.kernels, &self.gate_operands(controls, normed)), self.output_tokens)
    }
}

impl Branch for DeltaNet {
    type Saved = DeltaNetSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, _side: &mut SideStates) -> (Tensor, DeltaNetSaved) {
        let (projected, input) = self.input.forward(pass, x);
        let qkv = projected.columns(self.qkv.clone());
        let mut controls = projected.columns(self.controls.clone());
        drop(projected);
        if !self.core.works_in_place(pass) {
            // The core saves copies of its inputs, so the rest of the projection's output can be freed.
            controls = controls.copy();
        }
        let log_decay = self.time_steps(pass, &controls).softplus() * self.decay_factors(pass);
        let beta = controls.columns(self.beta.clone()).fp32().sigmoid();
        let inputs = Inputs { qkv, log_decay: log_decay.shallow_clone(), beta: beta.shallow_clone() };
        let (context, core) = self.core.forward(pass, inputs);
        let (normed, norm) = self.norm.forward(pass, &self.by_head(&context), None);
        let (y, output) = self.output.forward(pass, &self.gated(pass, &controls, &normed));
        (y, DeltaNetSaved { input, controls, log_decay, beta, core, norm, output })
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: DeltaNetSaved,
        grad: &Tensor,
        _side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        let DeltaNetSaved { input, controls, log_decay, beta, core, norm, output } = saved;
        let normed = self.norm.recompute(pass, &norm);
        let grad_gated = self.output.backward(pass, || self.gated(pass, &controls, &normed), output, grad)?;
        let grad_gated = pass.scatter(grad_gated, self.output_tokens);
        let grad_projected = empty([controls.row_count(), self.controls.end], controls.options());
        let grad_controls = grad_projected.columns(self.controls.clone());
        let grad_normed = normed.empty_like();
        let grads = self.gate_operands(&grad_controls, &grad_normed);
        Activation::Silu.backward(pass.kernels, &self.gate_operands(&controls, &normed), &grad_gated, &grads);
        drop((normed, grad_gated, grads));
        let grad_context = self.norm.backward(pass, &norm, &grad_normed, None).view([-1, self.gate.len() as i64]);
        drop((norm, grad_normed));

        let GateGradients { log_decay: grad_log_decay, beta: grad_beta } =
            self.core.backward(pass, core, grad_context, &grad_projected.columns(self.qkv.clone()));
        grad_controls.columns(self.beta.clone()).assign(&Tensor::sigmoid_backward(&grad_beta, &beta));
        let grad_time_steps = &grad_log_decay * self.decay_factors(pass) * self.time_steps(pass, &controls).sigmoid();
        grad_controls.columns(self.time_step.clone()).assign(&grad_time_steps);
        pass.add_gradient(self.time_step_bias, || WeightGradient::RowSum(grad_time_steps));
        pass.add_gradient(self.log_rate, || WeightGradient::RowSum(grad_log_decay * log_decay));
        drop((controls, beta, grad_beta));
        self.input.backward(pass, x, input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let tokens = sizing.tokens;
        let value_heads = self.core.shape.value_heads;
        let projected = sizing.bytes(tokens, self.input.outputs());
        let values = self.gate.len();
        let gates = sizing.fp32_bytes(tokens, 2 * value_heads);
        let input = self.input.memory(sizing);
        let core = self.core.memory(sizing);
        let norm = self.norm.memory(sizing, tokens * value_heads);
        let output = self.output.memory(sizing);

        // What the backward pass holds at each step, less what it has freed by then.
        let in_output = sizing.bytes(tokens, 3 * values) + output.transient;
        let in_gate = projected + sizing.bytes(tokens, 3 * values) + sizing.copy_bytes(tokens, 5 * values);
        let in_norm = projected + sizing.bytes(tokens, values) + norm.transient;
        let in_core = (projected + core.transient).saturating_sub(norm.saved);
        let in_input = (sizing.bytes(tokens, self.input.inputs) + input.transient).saturating_sub(norm.saved);
        let transient = [in_output, in_gate, in_norm, in_core, in_input].into_iter().fold(0, usize::max);
        let kept = if self.core.would_work_in_place(sizing) { self.controls.end } else { self.controls.len() };
        let all = input.followed_by(core).followed_by(norm).followed_by(output);
        Memory { transient, deferred: all.deferred + gates, ..all }.plus_saved(sizing.bytes(tokens, kept) + gates)
    }

    fn work(&self) -> Work {
        self.input.work() + self.core.work() + self.output.work()
    }
}
