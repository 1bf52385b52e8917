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

use std::ops::Range;

use tch::Tensor;

use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use super::norm::{Norm, NormSaved};
use crate::data::Cost;
use crate::device::TensorExt;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::params::{Builder, LocalId, WeightGradient};
use crate::model::pass::PassContext;
use crate::model::spec::DeltaNetSpec;
use crate::ops::activation::{Activation, Operands};
use crate::ops::convolution::Convolution;
use crate::ops::delta_rule::{self, DeltaRule, Shape};

pub struct DeltaNet {
    input: Linear,
    /// These four are columns of the input projection's output.
    qkv: Range<usize>,
    gate: Range<usize>,
    beta: Range<usize>,
    time_step: Range<usize>,
    /// The weights of the convolution. There is just one, unless some parts are frozen and others trained.
    convolutions: Vec<LocalId>,
    log_rate: LocalId,
    time_step_bias: LocalId,
    /// With this rank's heads.
    shape: Shape,
    norm: Norm,
    output: Linear,
    output_tokens: Tokens,
}

pub struct DeltaNetSaved {
    input: LinearSaved,
    projected: Tensor,
    rule_inputs: delta_rule::Inputs,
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
        let table = builder.table;
        let names = spec.convolution_names();
        let alike = names.chunk_by(|a, b| table.get(a).is_trained == table.get(b).is_trained);
        Self {
            shape: Shape { key_heads: query.len() / spec.shape.key_dim, value_heads: beta.len(), ..spec.shape },
            qkv: query.start..value.end,
            gate: gate.clone(),
            beta: beta.clone(),
            time_step: time_step.clone(),
            input,
            convolutions: alike.map(|names| builder.fused(names)).collect(),
            log_rate: builder.local(&spec.log_rate_name()),
            time_step_bias: builder.local(&spec.time_step_bias_name()),
            norm: Norm::new(builder, &spec.norm),
            output: Linear::new(builder, &[&spec.output], output_tokens),
            output_tokens,
        }
    }

    fn convolution_weight(&self, pass: &PassContext) -> Tensor {
        match self.convolutions[..] {
            [only] => pass.weight(only).shallow_clone(),
            _ => Tensor::cat(&Vec::from_iter(self.convolutions.iter().map(|&id| pass.weight(id))), 0),
        }
    }

    fn rule<'a>(&self, pass: &'a PassContext) -> DeltaRule<'a> {
        DeltaRule { chunks: &pass.batch.recurrence().chunks, shape: self.shape }
    }

    /// `-exp(log_rate)`, for each head.
    fn decay_factors(&self, pass: &PassContext) -> Tensor {
        -pass.weight(self.log_rate).fp32().exp()
    }

    /// What goes into the softplus.
    fn time_steps(&self, pass: &PassContext, projected: &Tensor) -> Tensor {
        projected.columns(self.time_step.clone()).fp32() + pass.weight(self.time_step_bias)
    }

    /// Views `[tokens, heads * value_dim]` with a row for each head.
    fn by_head(&self, matrix: &Tensor) -> Tensor {
        matrix.view([-1, self.shape.value_dim as i64])
    }

    /// The gate and the normalised heads that it multiplies, or where their gradients go.
    fn gate_operands(&self, projected: &Tensor, heads: &Tensor) -> Operands {
        Operands::gated(&projected.columns(self.gate.clone()), &heads.view([-1, self.gate.len() as i64]))
    }

    /// The output projection's input.
    fn gated(&self, pass: &PassContext, projected: &Tensor, normed: &Tensor) -> Tensor {
        pass.select(&Activation::Silu.forward(pass.kernels, &self.gate_operands(projected, normed)), self.output_tokens)
    }

    /// Goes back from the gradients of the delta rule's inputs, to the parameters' and to their part of `grad_projected`.
    fn inputs_backward(
        &self,
        pass: &PassContext,
        projected: &Tensor,
        inputs: &delta_rule::Inputs,
        grads: delta_rule::Inputs,
        grad_projected: &Tensor,
    ) {
        grad_projected.columns(self.beta.clone()).assign(&Tensor::sigmoid_backward(&grads.beta, &inputs.beta));
        let grad_time_steps = &grads.log_decay * self.decay_factors(pass) * self.time_steps(pass, projected).sigmoid();
        grad_projected.columns(self.time_step.clone()).assign(&grad_time_steps);
        pass.add_gradient(self.time_step_bias, || WeightGradient::RowSum(grad_time_steps));
        pass.add_gradient(self.log_rate, || WeightGradient::RowSum(&grads.log_decay * &inputs.log_decay));

        let convolution =
            Convolution { windows: &pass.batch.recurrence().windows, weight: &self.convolution_weight(pass) };
        let grad_qkv = grad_projected.columns(self.qkv.clone());
        let grad_weight =
            convolution.backward(pass.kernels, &projected.columns(self.qkv.clone()), &grads.qkv, &grad_qkv);
        let mut first = 0;
        for &id in &self.convolutions {
            let own = first..first + pass.weight(id).row_count();
            first = own.end;
            pass.add_gradient(id, || WeightGradient::RowSum(grad_weight.rows(own).unsqueeze(0)));
        }
    }
}

impl Branch for DeltaNet {
    type Saved = DeltaNetSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, _side: &mut SideStates) -> (Tensor, DeltaNetSaved) {
        let (projected, input) = self.input.forward(pass, x);
        let convolution =
            Convolution { windows: &pass.batch.recurrence().windows, weight: &self.convolution_weight(pass) };
        let rule_inputs = delta_rule::Inputs {
            qkv: convolution.forward(pass.kernels, &projected.columns(self.qkv.clone())),
            log_decay: self.time_steps(pass, &projected).softplus() * self.decay_factors(pass),
            beta: projected.columns(self.beta.clone()).fp32().sigmoid(),
        };
        let context = self.rule(pass).forward(pass.kernels, &rule_inputs);
        let (normed, norm) = self.norm.forward(pass, &self.by_head(&context), None);
        let (y, output) = self.output.forward(pass, &self.gated(pass, &projected, &normed));
        (y, DeltaNetSaved { input, projected, rule_inputs, norm, output })
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: DeltaNetSaved,
        grad: &Tensor,
        _side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        let DeltaNetSaved { input, projected, rule_inputs, norm, output } = saved;
        let normed = self.norm.recompute(pass, &norm);
        let grad_gated = self.output.backward(pass, || self.gated(pass, &projected, &normed), output, grad)?;
        let grad_gated = pass.scatter(grad_gated, self.output_tokens);
        let grad_projected = projected.empty_like();
        let grad_normed = normed.empty_like();
        let grads = self.gate_operands(&grad_projected, &grad_normed);
        Activation::Silu.backward(pass.kernels, &self.gate_operands(&projected, &normed), &grad_gated, &grads);
        drop((normed, grad_gated, grads));
        let grad_context = self.norm.backward(pass, &norm, &grad_normed, None).view([-1, self.gate.len() as i64]);
        drop((norm, grad_normed));
        let grads = self.rule(pass).backward(pass.kernels, &rule_inputs, &grad_context);
        drop(grad_context);
        self.inputs_backward(pass, &projected, &rule_inputs, grads, &grad_projected);
        drop((projected, rule_inputs));
        self.input.backward(pass, x, input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let tokens = sizing.tokens;
        let projected = sizing.bytes(tokens, self.input.outputs());
        let qkv = self.qkv.len();
        let values = self.gate.len();
        let gates = sizing.fp32_bytes(tokens, 2 * self.shape.value_heads);
        let input = self.input.memory(sizing);
        let norm = self.norm.memory(sizing, tokens * self.shape.value_heads);
        let output = self.output.memory(sizing);

        // What the backward pass holds at each step, less what it has freed by then.
        let in_output = sizing.bytes(tokens, 3 * values) + output.transient;
        let in_gate = projected + sizing.bytes(tokens, 3 * values) + sizing.copy_bytes(tokens, 5 * values);
        let in_norm = projected + sizing.bytes(tokens, values) + norm.transient;
        let kernel =
            if sizing.on_gpu { delta_rule::gpu_scratch_floats(self.shape, tokens, sizing.segments) } else { 0 };
        let grad_inputs = projected + sizing.bytes(tokens, qkv) + 2 * gates;
        let in_rule = grad_inputs + sizing.fp32_bytes(1, kernel) + sizing.copy_bytes(tokens, 2 * qkv + values);
        let in_convolution =
            (grad_inputs + sizing.fp32_bytes(tokens + tokens / 8, qkv) + sizing.copy_bytes(tokens, 3 * qkv))
                .saturating_sub(norm.saved);
        let in_input = (sizing.bytes(tokens, self.input.inputs) + input.transient).saturating_sub(norm.saved);
        let transient =
            [in_output, in_gate, in_norm, in_rule, in_convolution, in_input].into_iter().fold(0, usize::max);
        let all = input.followed_by(norm).followed_by(output);
        Memory { transient, deferred: all.deferred + gates, ..all }
            .plus_saved(projected + sizing.bytes(tokens, qkv) + gates)
    }

    fn work(&self) -> Work {
        // A token reads the state twice and writes it once. Each of the three products has two gradients.
        let per_token = 3 * self.shape.key_dim * self.shape.value_width();
        let rule =
            Work { forward: Cost::each_token(per_token), backward: Cost::each_token(2 * per_token), ..Work::default() };
        self.input.work() + rule + self.output.work()
    }
}
