//! A dense MLP and a mixture of experts side by side. [`MlpAndMixtureSpec`] has the formula.

use std::rc::Rc;

use tch::Tensor;

use super::block::{Mixture, MixtureSaved};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::layers::branch::Branch;
use crate::model::layers::experts::RoutedExperts;
use crate::model::layers::mlp::{Mlp, MlpSaved};
use crate::model::layers::norm::{Norm, NormSaved};
use crate::model::params::Builder;
use crate::model::pass::{PassContext, sum_of};
use crate::model::route::Route;
use crate::model::spec::MlpAndMixtureSpec;

pub struct MlpAndMixture {
    needs_input_grad: bool,
    mixture: Mixture,
    mixture_output_norm: Norm,
    dense_norm: Norm,
    mlp: Mlp,
    dense_output_norm: Norm,
    tokens: Tokens,
}

pub struct MlpAndMixtureSaved {
    mixture: MixtureSaved,
    mixture_output_norm: NormSaved,
    dense: DenseSaved,
}

struct DenseSaved {
    norm: NormSaved,
    mlp: MlpSaved,
    output_norm: NormSaved,
}

impl MlpAndMixture {
    /// `index` counts the model's mixtures.
    pub fn new(builder: &mut Builder, spec: &MlpAndMixtureSpec, index: usize, tokens: Tokens) -> Self {
        Self {
            needs_input_grad: builder.has_trained_below(),
            mixture: Mixture::new(builder, &spec.mixture, index, tokens),
            mixture_output_norm: Norm::new(builder, &spec.mixture_output_norm),
            dense_norm: Norm::new(builder, &spec.dense_norm),
            mlp: Mlp::new(builder, &spec.mlp, tokens),
            dense_output_norm: Norm::new(builder, &spec.dense_output_norm),
            tokens,
        }
    }

    fn dense_forward(&self, pass: &PassContext, x: &Tensor) -> (Tensor, DenseSaved) {
        let (normed, norm) = self.dense_norm.forward(pass, x, None);
        let (mlp_output, mlp) = self.mlp.forward(pass, &normed, &mut SideStates::new());
        let (y, output_norm) = self.dense_output_norm.forward(pass, &mlp_output, None);
        (y, DenseSaved { norm, mlp, output_norm })
    }

    fn dense_backward(&self, pass: &PassContext, saved: DenseSaved, grad: &Tensor) -> Option<Tensor> {
        let DenseSaved { norm, mlp, output_norm } = saved;
        let grad = self.dense_output_norm.backward(pass, &output_norm, grad, None);
        let normed = || self.dense_norm.recompute(pass, &norm);
        let grad = self.mlp.backward(pass, normed, mlp, &grad, &mut SideStates::new())?;
        Some(self.dense_norm.backward(pass, &norm, &grad, None))
    }
}

/// The dense part runs while the mixture's tokens travel.
impl Branch for MlpAndMixture {
    type Saved = MlpAndMixtureSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, _side: &mut SideStates) -> (Tensor, MlpAndMixtureSaved) {
        let mut dense = None;
        let (mixed, mixture) = self.mixture.forward_with(pass, x, &mut || dense = Some(self.dense_forward(pass, x)));
        let (dense_output, dense) = dense.expect("the mixture has run it");
        let (y, mixture_output_norm) = self.mixture_output_norm.forward(pass, &mixed, None);
        (y + dense_output, MlpAndMixtureSaved { mixture, mixture_output_norm, dense })
    }

    fn backward(
        &self,
        pass: &PassContext,
        _x: impl FnOnce() -> Tensor,
        saved: MlpAndMixtureSaved,
        grad: &Tensor,
        _side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        let x = saved.dense.norm.input.shallow_clone();
        let grad_mixed = self.mixture_output_norm.backward(pass, &saved.mixture_output_norm, grad, None);
        let mut dense = Some(saved.dense);
        let mut through_dense = None;
        let through_mixture = self.mixture.backward_with(pass, || x, saved.mixture, &grad_mixed, &mut || {
            through_dense = self.dense_backward(pass, dense.take().expect("the mixture runs it once"), grad);
        });
        sum_of([through_mixture, through_dense]).filter(|_| self.needs_input_grad)
    }

    /// Its norms save the input.
    fn backward_needs_input(&self) -> bool {
        false
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let rows = sizing.local_count(self.tokens);
        let of_rows = sizing.bytes(rows, self.dense_norm.width);
        let travelling = self.mixture.routed_experts().map_or(0, |routed| routed.travelling_bytes(sizing));
        let mut dense = self.mlp.memory(sizing).plus_transient(2 * of_rows);
        for norm in [&self.dense_norm, &self.dense_output_norm, &self.mixture_output_norm] {
            dense = dense.followed_by(norm.memory(sizing, rows));
        }
        let mut all = self.mixture.memory(sizing).followed_by(dense.plus_transient(travelling));
        if rows == sizing.count(self.tokens) {
            // The mixture's norms have saved the same input as the dense part's, and not a gathered copy.
            all.saved -= of_rows;
        }
        all.plus_transient(2 * of_rows)
    }

    fn work(&self) -> Work {
        self.mixture.work() + self.mlp.work()
    }

    fn routed_experts(&self) -> Option<&RoutedExperts> {
        self.mixture.routed_experts()
    }

    fn route(saved: &MlpAndMixtureSaved) -> Option<Rc<Route>> {
        Mixture::route(&saved.mixture)
    }
}
