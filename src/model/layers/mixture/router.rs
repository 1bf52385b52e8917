//! The router: which experts each token goes to, and with what weights. [`Routing`] has the formulas.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::device::TensorExt;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::layers::linear::{Linear, LinearSaved};
use crate::model::layers::norm::{Norm, NormSaved};
use crate::model::params::{Builder, LocalId, WeightGradient};
use crate::model::pass::{PassContext, scaled};
use crate::model::route::Route;
use crate::model::spec::RouterSpec;
use crate::ops::routing::{Routing, spread};

pub struct Router {
    norm: Option<Norm>,
    projection: Linear,
    logit_scale: f64,
    routing: Routing,
    choice_bias: Option<LocalId>,
    expert_scales: Option<LocalId>,
    /// Which of the model's mixtures this is.
    mixture: usize,
    tensor_ranks: usize,
    tokens: Tokens,
}

pub struct RouterSaved {
    norm: Option<NormSaved>,
    projection: LinearSaved,
    scores: Tensor,
    pub route: Rc<Route>,
}

impl Router {
    pub fn new(builder: &mut Builder, spec: &RouterSpec, mixture: usize, tokens: Tokens) -> Self {
        Self {
            norm: spec.norm.as_ref().map(|spec| Norm::new(builder, &spec.norm)),
            projection: Linear::new(builder, &[&spec.projection], tokens).inside_region().with_fp32_output(),
            logit_scale: spec.logit_scale,
            routing: spec.routing,
            choice_bias: spec.choice_bias.as_ref().map(|name| builder.local(name)),
            expert_scales: spec.expert_scales.as_ref().map(|name| builder.local(name)),
            mixture,
            tensor_ranks: builder.rank.size,
            tokens,
        }
    }

    pub fn forward(&self, pass: &PassContext, x: &Tensor) -> RouterSaved {
        let (normed, norm) = self.norm.as_ref().map(|norm| norm.forward(pass, x, None)).unzip();
        let (logits, projection) = self.projection.forward(pass, normed.as_ref().unwrap_or(x));
        let scores = self.routing.scores(&scaled(logits, self.logit_scale));
        let route = pass.experts.earlier_route.cloned().unwrap_or_else(|| Rc::new(self.route(pass, &scores)));
        RouterSaved { norm, projection, scores, route }
    }

    /// Chooses the experts, and adds to the step's statistics.
    fn route(&self, pass: &PassContext, scores: &Tensor) -> Route {
        let chosen = self.routing.choose(scores, self.choice_bias.map(|bias| pass.weight(bias)));
        let route = Route::new(chosen, scores.column_count(), pass.experts.group);
        if let Some(stats) = pass.experts.stats {
            stats.add_counts(self.mixture, &route.counts);
        }
        if let Some(balance) = pass.experts.balance {
            balance.add(pass.tokens(self.tokens), scores, &route.chosen);
        }
        route
    }

    /// `[tokens, top_k]` in fp32.
    pub fn weights(&self, pass: &PassContext, saved: &RouterSaved) -> Tensor {
        self.with_expert_scales(pass, saved, self.routing.weights(&saved.scores, &saved.route.chosen))
    }

    /// This is its own backward pass.
    fn with_expert_scales(&self, pass: &PassContext, saved: &RouterSaved, weights: Tensor) -> Tensor {
        let Some(scales) = self.expert_scales else { return weights };
        let chosen = &saved.route.chosen;
        weights * pass.weight(scales).index_select(0, &chosen.view([-1])).view_as(chosen)
    }

    /// Returns this tensor rank's term of the gradient of `x`, if anything below is trained.
    pub fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: RouterSaved,
        grad_weights: Tensor,
        kind: Kind,
    ) -> Option<Tensor> {
        let RouterSaved { scores, route, .. } = &saved;
        if let Some(scales) = self.expert_scales {
            pass.add_gradient(scales, || {
                let terms = &grad_weights * self.routing.weights(scores, &route.chosen);
                WeightGradient::RowSum(spread(&terms, &route.chosen, scores))
            });
        }
        let grad_weights = self.with_expert_scales(pass, &saved, grad_weights);
        let mut grad_logits = self.routing.backward(scores, &route.chosen, &grad_weights);
        if let Some(scale) = pass.experts.stats.and_then(|stats| stats.gradient_scale) {
            let balance = pass.experts.balance.expect("the layer has kept its sums");
            let grad_scores = balance.gradient(pass.batch.row_membership(), pass.tokens(self.tokens));
            // Every tensor rank has this whole loss, and their gradients will be summed.
            let grad_scores = grad_scores * (scale / self.tensor_ranks as f64);
            grad_logits += Tensor::internal_softmax_backward_data(&grad_scores, scores, 1, Kind::Float);
        }
        let grad_logits = scaled(grad_logits, self.logit_scale).to_kind(kind);
        let (Some(norm), Some(norm_saved)) = (&self.norm, &saved.norm) else {
            return self.projection.backward(pass, x, saved.projection, &grad_logits);
        };
        let grad =
            self.projection.backward(pass, || norm.recompute(pass, norm_saved), saved.projection, &grad_logits)?;
        Some(norm.backward(pass, norm_saved, &grad, None))
    }

    pub fn backward_needs_input(&self) -> bool {
        self.norm.is_none() && self.projection.backward_needs_input()
    }

    /// The route is counted with the experts.
    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let tokens = sizing.count(self.tokens);
        let scores = sizing.fp32_bytes(tokens, self.projection.outputs());
        let mut memory = self.projection.memory(sizing).plus_saved(scores).plus_transient(3 * scores);
        if let Some(norm) = &self.norm {
            let normed = sizing.bytes(tokens, norm.width);
            memory = memory.followed_by(norm.memory(sizing, tokens)).plus_transient(normed);
        }
        if self.expert_scales.is_some_and(|scales| scales.is_trained) {
            memory = memory.plus_deferred(scores);
        }
        memory
    }

    pub fn work(&self) -> Work {
        self.projection.work()
    }
}
