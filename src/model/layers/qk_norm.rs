//! The norm of attention's queries, keys or values. It works in place on their columns of the fused projection.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::norm::{Norm, NormSaved};
use crate::device::TensorExt;
use crate::model::cost::{Memory, Sizing};
use crate::model::params::{Builder, LocalId, WeightGradient, weight_name};
use crate::model::pass::PassContext;
use crate::model::spec::{NormScale, NormSpec};
use crate::ops::norm::NormKind;

pub struct QkNorm {
    columns: Range<usize>,
    method: Method,
}

enum Method {
    /// The norm covers one head, or all of them where this rank has them all.
    Local(Norm),
    Split(SplitNorm),
}

/// An RMS norm of all the heads together, of which each tensor rank has some.
struct SplitNorm {
    weight: LocalId,
    eps: f64,
    /// The width of all the heads.
    width: usize,
    /// How many ranks have each head. Each has the whole head, and a part of its gradient.
    replicas: usize,
}

impl QkNorm {
    pub fn new(builder: &mut Builder, spec: &NormSpec, head_dim: usize, columns: Range<usize>) -> Self {
        if spec.width == head_dim || builder.rank.size == 1 {
            return Self { columns, method: Method::Local(Norm::new(builder, spec)) };
        }
        assert!(spec.kind == NormKind::Rms && spec.scale == NormScale::Weight);
        let name = weight_name(&spec.module);
        let replicas = builder.table.get(&name).placement.replicas(builder.rank.size);
        let norm = SplitNorm { weight: builder.local(&name), eps: spec.eps, width: spec.width, replicas };
        Self { columns, method: Method::Split(norm) }
    }

    pub fn forward(&self, pass: &PassContext, projected: &Tensor) -> NormSaved {
        let place = projected.columns(self.columns.clone());
        match &self.method {
            Method::Local(norm) => norm.forward_in_place(pass, &place),
            Method::Split(norm) => {
                let (normed, saved) = norm.forward(pass, place.copy());
                place.assign(&normed);
                saved
            }
        }
    }

    pub fn backward(&self, pass: &PassContext, saved: &NormSaved, grad_projected: &Tensor) {
        let place = grad_projected.columns(self.columns.clone());
        match &self.method {
            Method::Local(norm) => norm.backward_in_place(pass, saved, &place),
            Method::Split(norm) => place.assign(&norm.backward(pass, saved, &place.fp32())),
        }
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let columns = self.columns.len();
        let copy = sizing.bytes(sizing.tokens, columns);
        let own = match &self.method {
            Method::Local(norm) => norm.memory(sizing, sizing.tokens * columns / norm.width),
            Method::Split(_) => {
                Memory { saved: copy, deferred: 0, transient: sizing.fp32_bytes(sizing.tokens, 5 * columns) }
            }
        };
        own.plus_transient(if sizing.on_gpu { 0 } else { copy })
    }
}

impl SplitNorm {
    /// For each token, the sum of `terms` over all the ranks, divided by the whole width and by the replicas.
    fn mean_over_ranks(&self, pass: &PassContext, terms: &Tensor) -> Tensor {
        let by_rank = pass.tensor_parallel.stack(terms.sum_dim_intlist(1, true, Kind::Float));
        by_rank.sum_dim_intlist(0, false, Kind::Float) / (self.width * self.replicas) as f64
    }

    /// It saves each token's reciprocal deviation as its only moment.
    fn forward(&self, pass: &PassContext, input: Tensor) -> (Tensor, NormSaved) {
        let x = input.fp32();
        let rstd = (self.mean_over_ranks(pass, &x.square()) + self.eps).rsqrt();
        (x * &rstd * pass.weight(self.weight), NormSaved { input, moments: rstd })
    }

    fn backward(&self, pass: &PassContext, saved: &NormSaved, grad: &Tensor) -> Tensor {
        let rstd = &saved.moments;
        let normalised = saved.input.fp32() * rstd;
        pass.add_gradient(self.weight, || {
            WeightGradient::RowSum((grad * &normalised).sum_dim_intlist(0, true, Kind::Float))
        });
        let weighted = grad * pass.weight(self.weight);
        // The replicas' gradients will be summed, so each subtracts its share of the projection.
        let projection = self.mean_over_ranks(pass, &(&weighted * &normalised));
        (weighted - normalised * projection) * rstd
    }
}
