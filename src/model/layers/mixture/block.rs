//! The branch that joins the router, the routed experts and the shared one.

use std::rc::Rc;

use tch::Tensor;

use super::router::{Router, RouterSaved};
use super::shared::{SharedExpert, SharedSaved};
use crate::data::Cost;
use crate::device::{TensorExt, empty};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::SideStates;
use crate::model::layers::branch::Branch;
use crate::model::layers::experts::{OverlappedWork, RoutedExperts, RoutedGradients, RoutedSaved};
use crate::model::layers::norm::{Norm, NormSaved};
use crate::model::params::{Builder, LocalId};
use crate::model::pass::{PassContext, sum_of};
use crate::model::route::Route;
use crate::model::spec::MixtureSpec;
use crate::ops::routing::spread;

pub struct Mixture {
    needs_input_grad: bool,
    router: Router,
    expert_norm: Option<Norm>,
    routed: RoutedExperts,
    /// `[experts, hidden]`. Only the first tensor rank adds them, and it is `None` on the others.
    down_biases: Option<LocalId>,
    shared: Option<SharedExpert>,
    hidden: usize,
    tokens: Tokens,
}

pub struct MixtureSaved {
    router: RouterSaved,
    expert_norm: Option<NormSaved>,
    routed: RoutedSaved,
    shared: Option<SharedSaved>,
}

impl Mixture {
    /// `index` counts the model's mixtures.
    pub fn new(builder: &mut Builder, spec: &MixtureSpec, index: usize, tokens: Tokens) -> Self {
        // The fields that use the builder are in the order of the forward pass.
        Self {
            needs_input_grad: builder.has_trained_below(),
            router: Router::new(builder, &spec.router, index, tokens),
            expert_norm: spec.expert_norm.as_ref().map(|norm| Norm::new(builder, norm)),
            routed: RoutedExperts::new(builder, &spec.experts, spec.router.routing.top_k, tokens),
            down_biases: spec
                .experts
                .down_biases()
                .map(|name| builder.local(&name))
                .filter(|_| builder.rank.index == 0),
            shared: spec.shared.as_ref().map(|shared| SharedExpert::new(builder, shared, tokens)),
            hidden: spec.experts.hidden,
            tokens,
        }
    }

    /// The forward pass, which does `overlapped_work` while the tokens travel to their experts.
    pub(super) fn forward_with(
        &self,
        pass: &PassContext,
        x: &Tensor,
        overlapped_work: OverlappedWork,
    ) -> (Tensor, MixtureSaved) {
        let x = pass.gather(x, self.tokens);
        let router = self.router.forward(pass, &x);
        let weights = self.router.weights(pass, &router);
        let (normed, expert_norm) = self.expert_norm.as_ref().map(|norm| norm.forward(pass, &x, None)).unzip();
        let mut shared = None;
        let (y, routed) =
            self.routed.forward(pass, router.route.clone(), normed.as_ref().unwrap_or(&x), weights, &mut || {
                shared = self.shared.as_ref().map(|expert| expert.forward(pass, &x));
                overlapped_work();
            });
        let (shared_output, shared) = shared.unzip();
        if let Some(shared_output) = shared_output {
            y.accumulate(&shared_output);
        }
        if let Some(biases) = self.down_biases {
            y.accumulate(&pass.matmul(&weights_by_expert(&routed, pass.weight(biases)), pass.weight(biases)));
        }
        let sum = pass.tensor_parallel.reduce(y);
        (sum.wait(), MixtureSaved { router, expert_norm, routed, shared })
    }

    /// The backward pass, which does `overlapped_work` while the output's gradient travels to the experts.
    pub(super) fn backward_with(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: MixtureSaved,
        grad: &Tensor,
        overlapped_work: OverlappedWork,
    ) -> Option<Tensor> {
        let MixtureSaved { router, expert_norm, routed, mut shared } = saved;
        let grad = pass.gather(grad, self.tokens);
        let x = self.backward_needs_input().then(|| pass.gather(&x(), self.tokens));
        let saved_x = || x.as_ref().expect("the backward pass has the input that it needs").shallow_clone();
        let expert_norm = self.expert_norm.as_ref().zip(expert_norm.as_ref());
        let expert_input = self.routed.backward_needs_input().then(|| match expert_norm {
            Some((norm, norm_saved)) => norm.recompute(pass, norm_saved),
            None => saved_x(),
        });
        let grad_weights_from_biases = self.down_biases.map(|biases| {
            pass.add_matrix_gradient(biases, &weights_by_expert(&routed, pass.weight(biases)), &grad);
            pass.matmul(&grad, &pass.weight(biases).tr()).gather(1, &routed.route.chosen, false)
        });

        let mut through_shared = None;
        let through_experts = self.routed.backward(pass, expert_input.as_ref(), routed, &grad, &mut || {
            if let (Some(expert), Some(saved)) = (&self.shared, shared.take()) {
                through_shared = expert.backward(pass, saved_x, saved, &grad);
            }
            overlapped_work();
        });
        let RoutedGradients { input: mut through_experts, weights: mut grad_weights } = through_experts?;
        if let Some((norm, norm_saved)) = expert_norm {
            through_experts = norm.backward(pass, norm_saved, &through_experts, None);
        }
        if let Some(from_biases) = grad_weights_from_biases {
            grad_weights += from_biases;
        }
        let through_router = self.router.backward(pass, saved_x, router, grad_weights, grad.kind());
        let total =
            sum_of([Some(through_experts), through_router, through_shared]).filter(|_| self.needs_input_grad)?;
        Some(pass.tensor_parallel.reduce(total).wait())
    }
}

/// `[tokens, experts]` in the type of the `biases`: each token's weight for each expert, which mostly is zero.
fn weights_by_expert(saved: &RoutedSaved, biases: &Tensor) -> Tensor {
    let like = empty([saved.weights.row_count(), biases.row_count()], biases.options());
    spread(&saved.weights.to_kind(biases.kind()), &saved.route.chosen, &like)
}

impl Branch for Mixture {
    type Saved = MixtureSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, _side: &mut SideStates) -> (Tensor, MixtureSaved) {
        self.forward_with(pass, x, &mut || ())
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: MixtureSaved,
        grad: &Tensor,
        _side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        self.backward_with(pass, x, saved, grad, &mut || ())
    }

    fn backward_needs_input(&self) -> bool {
        self.router.backward_needs_input()
            || (self.routed.backward_needs_input() && self.expert_norm.is_none())
            || self.shared.as_ref().is_some_and(SharedExpert::backward_needs_input)
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let tokens = sizing.count(self.tokens);
        let of_tokens = sizing.bytes(tokens, self.hidden);
        let mut routed = self.routed.memory(sizing);
        if let Some(norm) = &self.expert_norm {
            // It saves the same input as the router's norm.
            let own = norm.memory(sizing, tokens);
            routed = routed.followed_by(Memory { saved: own.saved - of_tokens, ..own }).plus_transient(of_tokens);
        }
        if let Some(shared) = &self.shared {
            // It runs while the rows travel, and its result waits for theirs.
            let travelling = self.routed.travelling_bytes(sizing);
            routed = routed.followed_by(shared.memory(sizing).plus_transient(travelling)).plus_transient(of_tokens);
        }
        let mut all = routed.followed_by(self.router.memory(sizing).plus_transient(2 * of_tokens));
        if self.router.backward_needs_input() && self.shared.as_ref().is_some_and(SharedExpert::backward_needs_input) {
            // Their deferred gradients keep the same input.
            all.deferred -= of_tokens;
        }
        if self.down_biases.is_some_and(|biases| biases.is_trained) {
            all = all.plus_deferred(of_tokens + sizing.bytes(tokens, self.routed.count));
        }
        all.plus_transient(2 * sizing.collective_bytes(self.tokens, self.hidden))
    }

    fn work(&self) -> Work {
        let all_reduce = Cost::each_token(self.hidden);
        let parts = self.router.work()
            + self.routed.work()
            + self.shared.as_ref().map_or_else(Work::default, SharedExpert::work);
        Work { forward_all_reduce: all_reduce, backward_all_reduce: all_reduce, ..parts }
    }

    fn routed_experts(&self) -> Option<&RoutedExperts> {
        Some(&self.routed)
    }

    fn route(saved: &MixtureSaved) -> Option<Rc<Route>> {
        Some(saved.router.route.clone())
    }
}
