//! The cases of the ops that only mixtures of experts use.

use tch::Tensor;

use super::{Case, Inputs};
use crate::device::upload_indices;
use crate::ops::Kernels;
use crate::ops::activation::Activation;
use crate::ops::combine::combine;
use crate::ops::expert_activation::{Clamp, ExpertActivation, ExpertBias, Gating};
use crate::ops::matmul::grouped::{self, GroupedAddend, RowGroups};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (rows, width) in [(9, 6), (36, 128), (3, 1536)] {
        let name = |op: &str| format!("{op} {rows}x{width}");
        for (op, clamp) in [("expert swiglu", None), ("clamped expert swiglu", Some(Clamp { alpha: 1.7, limit: 3.0 }))]
        {
            cases.push(Case::new(name(op), move |kernels, inputs| activation(kernels, inputs, clamp, rows, width)));
        }
        cases.push(Case::new(name("combine"), move |kernels, inputs| combined(kernels, inputs, rows, width)));
    }
    for (depth, columns, rank) in [(13, 5, 3), (64, 48, 8)] {
        let name = format!("grouped products {depth}x{columns}");
        cases.push(Case::new(name, move |kernels, inputs| products(kernels, inputs, depth, columns, rank)));
    }
    cases
}

/// The clamped form has biases too, as it does in gpt-oss.
fn activation(kernels: &Kernels, inputs: Inputs, clamp: Option<Clamp>, rows: i64, width: i64) -> Vec<Tensor> {
    let op = ExpertActivation {
        gating: Gating { function: Activation::Silu, clamp },
        projected: &(inputs.normal("projected", &[rows, 2 * width]) * 3),
        weights: &inputs.fp32("weights", &[rows]),
        bias: clamp
            .map(|_| ExpertBias { values: inputs.normal("bias", &[4, 2 * width]), experts: inputs.indices(rows, 4) }),
    };
    let grads = op.backward(kernels, &inputs.normal("grad", &[rows, width]));
    vec![op.forward(kernels), grads.projected, grads.weights]
}

fn combined(kernels: &Kernels, inputs: Inputs, rows: i64, width: i64) -> Vec<Tensor> {
    let positions = upload_indices((0..rows as usize).map(|row| 5 * row % rows as usize), inputs.device);
    vec![combine(kernels, &inputs.normal("rows", &[rows, width]), &positions.view([-1, 3]))]
}

/// The groups have odd sizes, and some are empty.
fn products(kernels: &Kernels, inputs: Inputs, depth: i64, columns: i64, rank: i64) -> Vec<Tensor> {
    let groups = RowGroups::of_sizes(vec![0, 3, 131, 0, 1, 15, 0], inputs.device);
    let x = inputs.normal("x", &[150, depth]);
    let grad = inputs.normal("grad", &[150, columns]);
    let matrices = inputs.normal("matrices", &[7, columns, depth]);
    let addend = GroupedAddend { a: inputs.normal("a", &[150, rank]), b: inputs.normal("b", &[7, columns, rank]).mt() };
    let mut results = vec![
        grouped::product(kernels, &groups, &x, &matrices.mt(), Some(addend)),
        grouped::product(kernels, &groups, &grad, &matrices, None),
        grouped::product(kernels, &groups, &x, &inputs.normal("narrow", &[7, rank, depth]).mt(), None),
    ];
    for accumulate in [false, true] {
        let gradient = inputs.fp32("earlier", &[7 * columns, depth]);
        grouped::matrix_gradient(kernels, &groups, &gradient, &grad, &x, accumulate);
        // The fused kernel rounds its result to the operands' type.
        results.push(gradient.to_kind(inputs.kind));
    }
    results
}
