//! One rank's experts, on rows that lie sorted by expert. Every product is grouped, and reads the bucket in place.
//!
//! ```text
//! projected = x W_gate_up^T                       [rows, 2 * width]
//! activated = weight * function(gate) * up        [rows, width]
//! y         = activated W_down^T                  [rows, hidden]
//! ```

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::data::Cost;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::params::{Builder, LocalId, WeightGradient, bias_name, weight_name};
use crate::model::pass::PassContext;
use crate::model::spec::ExpertsSpec;
use crate::ops::expert_activation::{ExpertActivation, ExpertBias, Gating};
use crate::ops::matmul::Matrices;
use crate::ops::matmul::grouped::{self, GroupedAddend, RowGroups};

pub struct LocalExperts {
    gate_and_up: GroupedLinear,
    bias: Option<LocalId>,
    gating: Gating,
    down: GroupedLinear,
}

pub struct ExpertsSaved {
    weights: Tensor,
    projected: Tensor,
    gate_and_up_low_rank: Option<Tensor>,
    down_low_rank: Option<Tensor>,
}

/// A backward pass that has got as far as the first product's output.
pub struct HalfwayGradients {
    pub weights: Tensor,
    projected: Tensor,
    low_rank: Option<Tensor>,
    saved_low_rank: Option<Tensor>,
}

/// A matrix for each expert, one after another in one local parameter, and perhaps an adapter for each.
struct GroupedLinear {
    weight: LocalId,
    adapter: Option<GroupedAdapter>,
    experts: usize,
    /// The local sizes of one matrix.
    inputs: usize,
    outputs: usize,
}

struct GroupedAdapter {
    a: LocalId,
    b: LocalId,
    rank: usize,
    scale: f64,
}

impl LocalExperts {
    pub fn new(builder: &mut Builder, spec: &ExpertsSpec) -> Self {
        let experts = builder.expert_rank.experts(spec.count);
        let names = |projections: &[&str], name: fn(&str) -> String| {
            let modules = |expert| projections.iter().map(move |projection| spec.module_of(expert, projection));
            Vec::from_iter(experts.clone().flat_map(modules).map(|module| name(&module)))
        };
        Self {
            gate_and_up: GroupedLinear::new(builder, &names(&ExpertsSpec::GATE_AND_UP, weight_name), experts.len()),
            bias: spec.is_gpt_oss.then(|| builder.fused(&names(&ExpertsSpec::GATE_AND_UP, bias_name))),
            gating: spec.gating,
            down: GroupedLinear::new(builder, &names(&[ExpertsSpec::DOWN], weight_name), experts.len()),
        }
    }

    fn activation<'a>(&self, pass: &PassContext, groups: &RowGroups, saved: &'a ExpertsSaved) -> ExpertActivation<'a> {
        let bias = self.bias.map(|bias| ExpertBias {
            values: pass.weight(bias).view([-1, self.gate_and_up.outputs as i64]),
            experts: groups.of_each_row(),
        });
        ExpertActivation { gating: self.gating, projected: &saved.projected, weights: &saved.weights, bias }
    }

    /// The forward pass up to the activation's result, which is all that a backward pass must compute again.
    pub fn activate(
        &self,
        pass: &PassContext,
        groups: &RowGroups,
        x: Tensor,
        weights: Tensor,
    ) -> (Tensor, ExpertsSaved) {
        let gate_and_up_low_rank = self.gate_and_up.low_rank(pass, groups, &x);
        let projected = self.gate_and_up.forward(pass, groups, &x, gate_and_up_low_rank.as_ref());
        drop(x);
        let saved = ExpertsSaved { weights, projected, gate_and_up_low_rank, down_low_rank: None };
        let activated = self.activation(pass, groups, &saved).forward(pass.kernels);
        let down_low_rank = self.down.low_rank(pass, groups, &activated);
        (activated, ExpertsSaved { down_low_rank, ..saved })
    }

    pub fn forward(
        &self,
        pass: &PassContext,
        groups: &RowGroups,
        x: Tensor,
        weights: Tensor,
    ) -> (Tensor, ExpertsSaved) {
        let (activated, saved) = self.activate(pass, groups, x, weights);
        (self.down.forward(pass, groups, &activated, saved.down_low_rank.as_ref()), saved)
    }

    /// The backward pass through the second product and the activation.
    pub fn begin_backward(
        &self,
        pass: &PassContext,
        groups: &Rc<RowGroups>,
        saved: ExpertsSaved,
        grad: Tensor,
    ) -> HalfwayGradients {
        let activation = self.activation(pass, groups, &saved);
        let grad_low_rank = self.down.grad_low_rank(pass, groups, &grad);
        if self.down.backward_needs_input() {
            let low_ranks = saved.down_low_rank.as_ref().zip(grad_low_rank.as_ref());
            self.down.add_gradients(pass, groups, &activation.forward(pass.kernels), &grad, low_ranks);
        }
        let grad_activated = self.down.grad_input(pass, groups, &grad, grad_low_rank.as_ref());
        drop(grad);
        let grads = activation.backward(pass.kernels, &grad_activated);
        if let (Some(id), Some(bias)) = (self.bias, activation.bias) {
            pass.add_gradient(id, || WeightGradient::Scatter {
                rows: bias.experts,
                values: grads.projected.shallow_clone(),
            });
        }
        HalfwayGradients {
            weights: grads.weights,
            low_rank: self.gate_and_up.grad_low_rank(pass, groups, &grads.projected),
            projected: grads.projected,
            saved_low_rank: saved.gate_and_up_low_rank,
        }
    }

    pub fn grad_input(&self, pass: &PassContext, groups: &RowGroups, grads: &HalfwayGradients) -> Tensor {
        self.gate_and_up.grad_input(pass, groups, &grads.projected, grads.low_rank.as_ref())
    }

    /// Adds the first product's gradients. `x` is called only if it is needed.
    pub fn end_backward(
        &self,
        pass: &PassContext,
        groups: &Rc<RowGroups>,
        x: impl FnOnce() -> Tensor,
        grads: HalfwayGradients,
    ) {
        if self.backward_needs_input() {
            let low_ranks = grads.saved_low_rank.as_ref().zip(grads.low_rank.as_ref());
            self.gate_and_up.add_gradients(pass, groups, &x(), &grads.projected, low_ranks);
        }
    }

    pub fn backward_needs_input(&self) -> bool {
        self.gate_and_up.backward_needs_input()
    }

    /// For this many `rows`. Their inputs, outputs and the gradients of both count while they are alive in here.
    pub fn memory(&self, sizing: &Sizing, rows: usize) -> Memory {
        let of_rows = |columns: usize| sizing.bytes(rows, columns);
        let hidden = self.down.outputs;
        let width = self.down.inputs;
        let low_ranks = of_rows(self.gate_and_up.rank() + self.down.rank());
        let projected = of_rows(2 * width);
        let scratch = self.gate_and_up.scratch_bytes(sizing, rows).max(self.down.scratch_bytes(sizing, rows));
        let in_forward = (of_rows(hidden + width) + scratch).max(of_rows(width) + sizing.copy_bytes(rows, 3 * width));

        // The backward pass frees `projected` once it has that tensor's gradient.
        let has_trained_bias = self.bias.is_some_and(|bias| bias.is_trained);
        let converts_for_bias = has_trained_bias && sizing.kind != Kind::Float;
        let for_bias = if converts_for_bias { sizing.fp32_bytes(rows, 2 * width) } else { 0 };
        let in_activation = of_rows(3 * width) + sizing.copy_bytes(rows, 5 * width).max(for_bias);
        let at_the_end = of_rows(hidden * (1 + usize::from(self.backward_needs_input()))) + scratch;
        let expert_of_each_row = if has_trained_bias { rows * size_of::<i64>() } else { 0 };
        let in_backward = in_forward.max(in_activation).max(at_the_end) + 2 * low_ranks + expert_of_each_row;

        let kept_by = |linear: &GroupedLinear| {
            if linear.backward_needs_input() { of_rows(linear.inputs + linear.outputs + 2 * linear.rank()) } else { 0 }
        };
        let only_for_bias = if has_trained_bias && !self.backward_needs_input() { projected } else { 0 };
        Memory {
            saved: projected + low_ranks + sizing.fp32_bytes(rows, 1),
            deferred: kept_by(&self.gate_and_up) + kept_by(&self.down) + only_for_bias + expert_of_each_row,
            transient: if sizing.has_backward { in_backward } else { in_forward },
        }
    }

    /// For tokens that each go to `top_k` experts.
    pub fn work(&self, top_k: usize) -> Work {
        let work = self.gate_and_up.work(top_k) + self.down.work(top_k);
        Work { in_experts: work.forward + work.backward, ..work }
    }
}

impl GroupedLinear {
    /// `weights` names the first expert's projections, then the second's, and so on.
    fn new(builder: &mut Builder, weights: &[String], experts: usize) -> Self {
        let table = builder.table;
        let weight = builder.fused(weights);
        let adapters = Vec::from_iter(weights.iter().filter_map(|name| table.adapter_of(name)));
        let adapter = adapters.first().map(|first| {
            // The projections of one expert share their A.
            let mut a_names = Vec::from_iter(adapters.iter().map(|adapter| &adapter.a.name));
            a_names.dedup();
            GroupedAdapter {
                a: builder.fused(&a_names),
                b: builder.fused(&Vec::from_iter(adapters.iter().map(|adapter| &adapter.b.name))),
                rank: first.rank(),
                scale: first.scale,
            }
        });
        let slice = builder.shard(&weights[0]).slice;
        Self {
            weight,
            adapter,
            experts,
            inputs: slice.columns.len(),
            outputs: slice.rows.len() * weights.len() / experts,
        }
    }

    /// Views a local parameter as `[experts, outputs, inputs]`.
    fn by_expert(&self, pass: &PassContext, id: LocalId) -> Tensor {
        pass.weight(id).unflatten(0, [self.experts as i64, -1])
    }

    fn matrices(&self, pass: &PassContext) -> Matrices {
        let held = self.by_expert(pass, self.weight);
        if !self.weight.is_quantized {
            return Matrices::Plain(held);
        }
        Matrices::Nf4 { packed: held, columns: self.inputs, is_transposed: false }
    }

    fn rank(&self) -> usize {
        self.adapter.as_ref().map_or(0, |adapter| adapter.rank)
    }

    fn backward_needs_input(&self) -> bool {
        self.weight.is_trained || self.adapter.is_some()
    }

    /// `scale * x A^T`, if there is an adapter.
    fn low_rank(&self, pass: &PassContext, groups: &RowGroups, x: &Tensor) -> Option<Tensor> {
        let adapter = self.adapter.as_ref()?;
        Some(grouped::product(pass.kernels, groups, x, &self.by_expert(pass, adapter.a).mt(), None) * adapter.scale)
    }

    fn forward(&self, pass: &PassContext, groups: &RowGroups, x: &Tensor, low_rank: Option<&Tensor>) -> Tensor {
        let addend = self.adapter.as_ref().zip(low_rank).map(|(adapter, low_rank)| GroupedAddend {
            a: low_rank.shallow_clone(),
            b: self.by_expert(pass, adapter.b).mt(),
        });
        grouped::product(pass.kernels, groups, x, self.matrices(pass).transposed(), addend)
    }

    /// The gradient of `x A^T`, if there is an adapter.
    fn grad_low_rank(&self, pass: &PassContext, groups: &RowGroups, grad: &Tensor) -> Option<Tensor> {
        let adapter = self.adapter.as_ref()?;
        Some(grouped::product(pass.kernels, groups, grad, &self.by_expert(pass, adapter.b), None) * adapter.scale)
    }

    fn grad_input(
        &self,
        pass: &PassContext,
        groups: &RowGroups,
        grad: &Tensor,
        grad_low_rank: Option<&Tensor>,
    ) -> Tensor {
        let addend = self.adapter.as_ref().zip(grad_low_rank).map(|(adapter, grad_low_rank)| GroupedAddend {
            a: grad_low_rank.shallow_clone(),
            b: self.by_expert(pass, adapter.a),
        });
        grouped::product(pass.kernels, groups, grad, self.matrices(pass), addend)
    }

    /// `low_ranks` has the results of [`Self::low_rank`] and [`Self::grad_low_rank`].
    fn add_gradients(
        &self,
        pass: &PassContext,
        groups: &Rc<RowGroups>,
        x: &Tensor,
        grad: &Tensor,
        low_ranks: Option<(&Tensor, &Tensor)>,
    ) {
        let add_product = |id: LocalId, grad_output: &Tensor, input: &Tensor| {
            pass.add_gradient(id, || WeightGradient::GroupedProduct {
                kernels: pass.kernels.clone(),
                groups: groups.clone(),
                grad_output: grad_output.shallow_clone(),
                input: input.shallow_clone(),
            });
        };
        add_product(self.weight, grad, x);
        if let (Some(adapter), Some((low_rank, grad_low_rank))) = (&self.adapter, low_ranks) {
            add_product(adapter.a, grad_low_rank, x);
            add_product(adapter.b, grad, low_rank);
        }
    }

    fn scratch_bytes(&self, sizing: &Sizing, rows: usize) -> usize {
        let unpacked = if self.weight.is_quantized { sizing.unpacked_bytes(self.outputs, self.inputs) } else { 0 };
        if !sizing.on_gpu {
            // A few experts are computed at a time, and one of them may be a busy one.
            const EXPERTS_AT_ONCE: usize = 2;
            let rows = rows.min(EXPERTS_AT_ONCE * rows.div_ceil(self.experts));
            let scratch = sizing.matmul_scratch_bytes(rows, self.inputs, self.outputs, self.backward_needs_input());
            return scratch + EXPERTS_AT_ONCE * unpacked;
        }
        // The fused kernel cannot add, so an adapter's term and the matrices' gradient are tensors of their own.
        let for_adapter = if self.adapter.is_some() { sizing.bytes(rows, self.inputs.max(self.outputs)) } else { 0 };
        let for_gradient =
            if self.weight.is_trained { sizing.bytes(self.experts * self.outputs, self.inputs) } else { 0 };
        // It reads all the experts in one launch, so all are unpacked for it.
        for_adapter + for_gradient + self.experts * unpacked
    }

    fn work(&self, top_k: usize) -> Work {
        let of_matrix = |elements: usize, is_trained| Work::of_matrix(top_k * elements, is_trained, Cost::each_token);
        of_matrix(self.inputs * self.outputs, self.weight.is_trained)
            + of_matrix(self.rank() * (self.inputs + self.outputs), true)
    }
}
