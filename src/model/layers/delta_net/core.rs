//! The core of a delta-rule mixer: the convolution and the rule. It is the only part that needs whole rows.

use tch::{Kind, Tensor};

use crate::data::Cost;
use crate::device::{TensorExt, empty, zeros};
use crate::mesh::offset;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::layers::head_swap::{HeadCounts, HeadRanges, HeadSwap, LargestHeads};
use crate::model::params::{Builder, LocalId, WeightGradient};
use crate::model::pass::PassContext;
use crate::model::spec::DeltaNetSpec;
use crate::ops::convolution::Convolution;
use crate::ops::delta_rule::{self, DeltaRule, Inputs, Qkv, Shape};

pub struct DeltaCore {
    /// With this tensor rank's heads.
    pub shape: Shape,
    /// The weights of the convolution. There is just one, unless some parts are frozen and others trained.
    convolutions: Vec<LocalId>,
}

/// What one call of the two ops saves.
pub struct CallSaved {
    before_convolution: Tensor,
    rule_inputs: Inputs,
}

/// One call of the two ops.
struct Call<'a> {
    pass: &'a PassContext<'a>,
    shape: Shape,
    convolution_weight: Tensor,
}

/// The gradients of the two gates, each `[tokens, value_heads]` in fp32.
pub struct GateGradients {
    pub log_decay: Tensor,
    pub beta: Tensor,
}

/// Views a `qkv` matrix as its queries, its keys and its values, each with a dimension for the heads.
fn split(shape: Shape, qkv: &Tensor) -> [Tensor; 3] {
    let Qkv { query, key, value } = shape.split(qkv);
    [query, key, value]
}

/// Views some heads of the three.
fn select([query, key, value]: [&Tensor; 3], heads: &HeadRanges) -> [Tensor; 3] {
    [query.columns(heads.kv.clone()), key.columns(heads.kv.clone()), value.columns(heads.query.clone())]
}

/// Copies the three into a `qkv` matrix.
fn join(parts: [Tensor; 3]) -> Tensor {
    Tensor::cat(&parts.map(|part| part.flatten(1, 2)), 1)
}

fn assign_each(places: [Tensor; 3], values: [Tensor; 3]) {
    for (place, values) in places.iter().zip(&values) {
        place.assign(values);
    }
}

impl Call<'_> {
    fn convolution(&self) -> Convolution<'_> {
        Convolution { windows: &self.pass.batch.recurrence().windows, weight: &self.convolution_weight }
    }

    fn rule(&self) -> DeltaRule<'_> {
        DeltaRule { chunks: &self.pass.batch.recurrence().chunks, shape: self.shape }
    }

    fn forward(&self, inputs: Inputs) -> (Tensor, CallSaved) {
        let rule_inputs = Inputs { qkv: self.convolution().forward(self.pass.kernels, &inputs.qkv), ..inputs };
        let output = self.rule().forward(self.pass.kernels, &rule_inputs);
        (output, CallSaved { before_convolution: inputs.qkv, rule_inputs })
    }

    /// Fills `grad_qkv`, and returns the gates' gradients and that of the convolution's weight.
    fn backward(&self, saved: CallSaved, grad: Tensor, grad_qkv: &Tensor) -> (GateGradients, Tensor) {
        let Inputs { qkv, log_decay, beta } = self.rule().backward(self.pass.kernels, &saved.rule_inputs, &grad);
        drop(grad);
        let grad_weight = self.convolution().backward(self.pass.kernels, &saved.before_convolution, &qkv, grad_qkv);
        (GateGradients { log_decay, beta }, grad_weight)
    }
}

impl DeltaCore {
    pub fn new(builder: &mut Builder, spec: &DeltaNetSpec, shape: Shape) -> Self {
        let table = builder.table;
        let names = spec.convolution_names();
        let alike = names.chunk_by(|a, b| table.get(a).is_trained == table.get(b).is_trained);
        Self { shape, convolutions: alike.map(|names| builder.fused(names)).collect() }
    }

    fn heads(&self) -> HeadCounts {
        HeadCounts { query: self.shape.value_heads, kv: self.shape.key_heads }
    }

    fn shape_with(&self, heads: HeadCounts) -> Shape {
        Shape { value_heads: heads.query, key_heads: heads.kv, ..self.shape }
    }

    /// Whether one call takes all the heads where they lie. Otherwise each call gets, and saves, a copy of its own.
    pub fn works_in_place(&self, pass: &PassContext) -> bool {
        pass.context_parallel.group.is_none() && HeadSwap::new(pass, self.heads()).calls.len() == 1
    }

    /// The same, for an estimate.
    pub fn would_work_in_place(&self, sizing: &Sizing) -> bool {
        sizing.context_ranks == 1 && self.heads().largest(sizing).of_call == self.heads()
    }

    fn call_on_all_heads<'a>(&self, pass: &'a PassContext) -> Call<'a> {
        let convolution_weight = match self.convolutions[..] {
            [only] => pass.weight(only).shallow_clone(),
            _ => Tensor::cat(&Vec::from_iter(self.convolutions.iter().map(|&id| pass.weight(id))), 0),
        };
        Call { pass, shape: self.shape, convolution_weight }
    }

    /// Views the part of the convolution's weight, or of its gradient, that belongs to one of the `swap`'s calls.
    fn weights_of(&self, weight: &Tensor, swap: &HeadSwap, call: &HeadRanges) -> [Tensor; 3] {
        let query = offset(&call.query, swap.own.query.start);
        let kv = offset(&call.kv, swap.own.kv.start);
        select(split(self.shape, &weight.tr()).each_ref(), &HeadRanges { query, kv })
    }

    fn call_on<'a>(&self, all: &Call<'a>, swap: &HeadSwap, heads: &HeadRanges) -> Call<'a> {
        Call {
            pass: all.pass,
            shape: self.shape_with(HeadCounts { query: heads.query.len(), kv: heads.kv.len() }),
            convolution_weight: join(self.weights_of(&all.convolution_weight, swap, heads)).tr(),
        }
    }

    /// The `qkv` of the `inputs` is from before the convolution. Returns `[tokens, value_heads * value_dim]`.
    pub fn forward(&self, pass: &PassContext, inputs: Inputs) -> (Tensor, Vec<CallSaved>) {
        let all = self.call_on_all_heads(pass);
        if self.works_in_place(pass) {
            let (output, saved) = all.forward(inputs);
            return (output, vec![saved]);
        }
        let swap = HeadSwap::new(pass, self.heads());
        let Inputs { qkv, log_decay, beta } = inputs;
        let [query, key, value] = split(self.shape, &qkv);
        drop(qkv);
        let [query, key, value, log_decay, beta] = swap.to_heads([query, key, value, log_decay, beta]);
        let output = empty([value.row_count(), value.column_count(), self.shape.value_dim], value.options());
        let mut calls = Vec::new();
        for heads in &swap.calls {
            let (result, saved) = self.call_on(&all, &swap, heads).forward(Inputs {
                qkv: join(select([&query, &key, &value], heads)),
                log_decay: log_decay.columns(heads.query.clone()).contiguous(),
                beta: beta.columns(heads.query.clone()).contiguous(),
            });
            output.columns(heads.query.clone()).flatten(1, 2).assign(&result);
            calls.push(saved);
        }
        drop((query, key, value));
        (swap.to_tokens(output), calls)
    }

    /// Fills in `grad_qkv`, and adds the convolution's gradient.
    pub fn backward(
        &self,
        pass: &PassContext,
        mut saved: Vec<CallSaved>,
        grad: Tensor,
        grad_qkv: &Tensor,
    ) -> GateGradients {
        let all = self.call_on_all_heads(pass);
        let (gates, grad_weight) = if self.works_in_place(pass) {
            all.backward(saved.remove(0), grad, grad_qkv)
        } else {
            self.backward_by_calls(&all, saved, grad, grad_qkv)
        };
        let mut first = 0;
        for &id in &self.convolutions {
            let own = first..first + pass.weight(id).row_count();
            first = own.end;
            pass.add_gradient(id, || WeightGradient::RowSum(grad_weight.rows(own).unsqueeze(0)));
        }
        gates
    }

    /// See [`Call::backward`]. The weight's gradient is zero for the other context ranks' heads.
    fn backward_by_calls(
        &self,
        all: &Call,
        saved: Vec<CallSaved>,
        grad: Tensor,
        grad_qkv: &Tensor,
    ) -> (GateGradients, Tensor) {
        let swap = HeadSwap::new(all.pass, self.heads());
        let fp32 = (Kind::Float, grad.device());
        let gate = || empty([grad_qkv.row_count(), self.shape.value_heads], fp32);
        let by_token = grad.unflatten(1, [-1, self.shape.value_dim as i64]);
        drop(grad);
        let [grad] = swap.to_heads([by_token]);
        let [query, key, value] = split(self.shape, grad_qkv);
        let by_token = [query, key, value, gate(), gate()];
        let by_head = by_token.each_ref().map(|grad| swap.buffer_for(grad));
        let [query, key, value, log_decay, beta] = &by_head;
        let grad_weight = zeros([self.shape.qkv_width(), all.convolution_weight.column_count()], fp32);
        for (heads, saved) in swap.calls.iter().zip(saved) {
            let call = self.call_on(all, &swap, heads);
            let of_call = saved.before_convolution.empty_like();
            let grad = grad.columns(heads.query.clone()).flatten(1, 2).contiguous();
            let (gates, of_weight) = call.backward(saved, grad, &of_call);
            assign_each(select([query, key, value], heads), split(call.shape, &of_call));
            assign_each(self.weights_of(&grad_weight, &swap, heads), split(call.shape, &of_weight.tr()));
            log_decay.columns(heads.query.clone()).assign(&gates.log_decay);
            beta.columns(heads.query.clone()).assign(&gates.beta);
        }
        drop(grad);
        swap.fill_by_token(&by_token, by_head);
        let [.., log_decay, beta] = by_token;
        (GateGradients { log_decay, beta }, grad_weight)
    }

    /// The inputs and their gradients are the caller's, in their form by token. The result's gradient is counted here.
    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let tokens = sizing.whole_tokens;
        let LargestHeads { of_rank, of_call } = self.heads().largest(sizing);
        let (rank, call) = (self.shape_with(of_rank), self.shape_with(of_call));
        let gates = |shape: Shape| sizing.fp32_bytes(tokens, 2 * shape.value_heads);
        let qkv = call.qkv_width();
        let values = call.value_width();

        let grad_inputs = sizing.bytes(tokens, qkv) + 2 * gates(call);
        let kernel = if sizing.on_gpu { delta_rule::gpu_scratch_floats(call, tokens, sizing.segments) } else { 0 };
        let in_rule =
            sizing.bytes(tokens, values) + sizing.fp32_bytes(1, kernel) + sizing.copy_bytes(tokens, 2 * qkv + values);
        let in_convolution = sizing.fp32_bytes(tokens + tokens / 8, qkv) + sizing.copy_bytes(tokens, 3 * qkv);
        let in_call = grad_inputs + in_rule.max(in_convolution);
        let after_convolution = sizing.bytes(tokens, rank.qkv_width());
        if self.would_work_in_place(sizing) {
            return Memory { saved: after_convolution, deferred: 0, transient: in_call };
        }
        // Context ranks hold all their gradients by head, and a call has a copy of its part.
        let by_head = after_convolution + sizing.bytes(tokens, rank.value_width()) + gates(rank);
        let swapped = if sizing.context_ranks > 1 { by_head } else { sizing.bytes(tokens, rank.value_width()) };
        let transient = swapped + sizing.bytes(tokens, qkv) + in_call;
        Memory { saved: 2 * after_convolution + gates(rank), deferred: 0, transient }
    }

    pub fn work(&self) -> Work {
        // A token reads the state twice and writes it once. Each of the three products has two gradients.
        let per_token = 3 * self.shape.key_dim * self.shape.value_width();
        Work {
            forward: Cost::each_token(per_token),
            backward: Cost::each_token(2 * per_token),
            head_swap: Cost::each_token(self.shape.qkv_width() + self.shape.value_width()),
            ..Work::default()
        }
    }
}
