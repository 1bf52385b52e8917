//! Takes each token to its experts, on whichever ranks those are, and adds up what comes back.
//!
//! Only the first round's activations are saved. The backward pass sends a later round's rows again, computes what it
//! needs of them, and defers none of their gradients. So a busy rank takes longer, and needs no more memory.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::local::{ExpertsSaved, LocalExperts};
use crate::data::Cost;
use crate::device::empty;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::params::{Builder, WeightGradient};
use crate::model::pass::PassContext;
use crate::model::route::{self, Round, Route};
use crate::model::spec::ExpertsSpec;
use crate::ops::combine::combine;

pub struct RoutedExperts {
    local: LocalExperts,
    pub count: usize,
    top_k: usize,
    hidden: usize,
    expert_ranks: usize,
    tokens: Tokens,
    /// Whether the router or anything below is trained.
    needs_input_grad: bool,
    /// Whether the experts are trained, or gradients pass through them.
    has_backward: bool,
}

pub struct RoutedSaved {
    pub route: Rc<Route>,
    /// `[tokens, top_k]` in fp32.
    pub weights: Tensor,
    first_round: ExpertsSaved,
    /// The rows that came in the first round, if they came from other ranks too and a gradient needs them.
    first_rows: Option<Tensor>,
}

/// This tensor rank's terms of two gradients.
pub struct RoutedGradients {
    pub input: Tensor,
    pub weights: Tensor,
}

/// Work that does not depend on the experts, to be done once while the first rows travel.
pub type OverlappedWork<'a> = &'a mut dyn FnMut();

impl RoutedExperts {
    pub fn new(builder: &mut Builder, spec: &ExpertsSpec, top_k: usize, tokens: Tokens) -> Self {
        Self {
            needs_input_grad: builder.has_trained_below(),
            local: LocalExperts::new(builder, spec),
            has_backward: builder.has_trained_below(),
            count: spec.count,
            top_k,
            hidden: spec.hidden,
            expert_ranks: builder.expert_rank.size,
            tokens,
        }
    }

    pub fn spans_ranks(&self) -> bool {
        self.expert_ranks > 1
    }

    /// Returns the inputs and the routing weights of a round's rows.
    fn fetch(
        pass: &PassContext,
        round: &Round,
        x: &Tensor,
        weights: &Tensor,
        overlapped_work: OverlappedWork,
    ) -> (Tensor, Tensor) {
        let wait_for_weights = round.dispatch(pass.experts.group, weights.view([-1]).index_select(0, &round.choices));
        let wait_for_rows = round.dispatch(pass.experts.group, x.index_select(0, &round.tokens));
        overlapped_work();
        (wait_for_rows(), wait_for_weights())
    }

    /// Returns this tensor rank's term of the output.
    pub fn forward(
        &self,
        pass: &PassContext,
        route: Rc<Route>,
        x: &Tensor,
        weights: Tensor,
        overlapped_work: OverlappedWork,
    ) -> (Tensor, RoutedSaved) {
        let first = &route.rounds[0];
        let (rows, row_weights) = Self::fetch(pass, first, x, &weights, overlapped_work);
        let first_rows = self.saves_rows().then(|| rows.shallow_clone());
        let (outputs, first_round) = self.local.forward(pass, &first.groups, rows, row_weights);
        let mut returned = vec![first.combine(pass.experts.group, outputs)()];
        for round in &route.rounds[1..] {
            let (rows, row_weights) = Self::fetch(pass, round, x, &weights, &mut || ());
            let (outputs, _) = self.local.forward(pass, &round.groups, rows, row_weights);
            returned.push(round.combine(pass.experts.group, outputs)());
        }
        let y = combine(pass.kernels, &joined(returned), &route.positions);
        (y, RoutedSaved { route, weights, first_round, first_rows })
    }

    /// Returns the gradients, if the router or anything below is trained. `x` is needed if `backward_needs_input`.
    pub fn backward(
        &self,
        pass: &PassContext,
        x: Option<&Tensor>,
        saved: RoutedSaved,
        grad: &Tensor,
        overlapped_work: OverlappedWork,
    ) -> Option<RoutedGradients> {
        if !self.has_backward {
            overlapped_work();
            return None;
        }
        let RoutedSaved { route, weights, first_round, first_rows } = saved;
        let x = || x.expect("the backward pass has the input that it needs");
        let first = &route.rounds[0];
        let rows = || first_rows.unwrap_or_else(|| x().index_select(0, &first.tokens));
        let mut by_round = vec![self.round_backward(pass, first, rows, first_round, grad, overlapped_work)];

        let add_at_once = |id, gradient| (pass.gradient_sink)(id, WeightGradient::NonDeferrable(Box::new(gradient)));
        let pass = &PassContext { gradient_sink: &add_at_once, ..*pass };
        for round in &route.rounds[1..] {
            let (rows, row_weights) = Self::fetch(pass, round, x(), &weights, &mut || ());
            let (_, saved) = self.local.activate(pass, &round.groups, rows.shallow_clone(), row_weights);
            by_round.push(self.round_backward(pass, round, || rows, saved, grad, &mut || ()));
        }

        let by_round: Vec<RoutedGradients> = by_round.into_iter().collect::<Option<_>>()?;
        let (inputs, weights) = by_round.into_iter().map(|grads| (grads.input, grads.weights)).unzip();
        Some(RoutedGradients {
            input: combine(pass.kernels, &joined(inputs), &route.positions),
            weights: joined(weights).index_select(0, &route.positions.view([-1])).view_as(&route.positions),
        })
    }

    /// Returns the gradients of the rows that this rank sent in the round, if they are needed.
    fn round_backward(
        &self,
        pass: &PassContext,
        round: &Round,
        rows: impl FnOnce() -> Tensor,
        saved: ExpertsSaved,
        grad: &Tensor,
        overlapped_work: OverlappedWork,
    ) -> Option<RoutedGradients> {
        let group = pass.experts.group;
        let wait_for_grad = round.dispatch(group, grad.index_select(0, &round.tokens));
        overlapped_work();
        let grads = self.local.begin_backward(pass, &round.groups, saved, wait_for_grad());
        let returning = self.needs_input_grad.then(|| {
            let wait_for_weights = round.combine(group, grads.weights.shallow_clone());
            (wait_for_weights, round.combine(group, self.local.grad_input(pass, &round.groups, &grads)))
        });
        // The first matrices' gradient is computed while the rows' gradients travel.
        self.local.end_backward(pass, &round.groups, rows, grads);
        let (wait_for_weights, wait_for_inputs) = returning?;
        Some(RoutedGradients { weights: wait_for_weights(), input: wait_for_inputs() })
    }

    fn no_tokens(&self, pass: &PassContext, columns: usize, kind: Kind) -> Tensor {
        empty([0, columns], (kind, pass.batch.device))
    }

    /// The forward pass of a rank whose micro-batch is empty. It has nothing to send, but the others need its experts.
    pub fn forward_empty_batch(&self, pass: &PassContext) -> RoutedSaved {
        let route = pass.experts.earlier_route.cloned().unwrap_or_else(|| {
            Rc::new(Route::new(self.no_tokens(pass, self.top_k, Kind::Int64), self.count, pass.experts.group))
        });
        let x = self.no_tokens(pass, self.hidden, pass.kind);
        let (_, saved) = self.forward(pass, route, &x, self.no_tokens(pass, self.top_k, Kind::Float), &mut || ());
        saved
    }

    pub fn backward_empty_batch(&self, pass: &PassContext, saved: RoutedSaved) {
        let none = self.no_tokens(pass, self.hidden, pass.kind);
        self.backward(pass, Some(&none), saved, &none, &mut || ());
    }

    fn saves_rows(&self) -> bool {
        self.spans_ranks() && self.local.backward_needs_input()
    }

    pub fn backward_needs_input(&self) -> bool {
        if self.spans_ranks() { self.has_backward } else { self.local.backward_needs_input() }
    }

    /// The rows that this rank sends, and the most that it computes in a round.
    fn row_counts(&self, sizing: &Sizing) -> (usize, usize) {
        let tokens = sizing.count(self.tokens);
        (tokens * self.top_k, route::capacity(tokens, self.top_k, self.count, self.expert_ranks))
    }

    /// The indices of a [`Route`]. They outlive the forward pass even under full recomputation.
    pub fn route_bytes(&self, sizing: &Sizing) -> usize {
        let (sent, computed) = self.row_counts(sizing);
        (4 * sent + if self.spans_ranks() { 2 * computed } else { 0 }) * size_of::<i64>()
    }

    /// The rows that are on their way while [`OverlappedWork`] runs.
    pub fn travelling_bytes(&self, sizing: &Sizing) -> usize {
        let (sent, computed) = self.row_counts(sizing);
        sizing.bytes(sent + if self.spans_ranks() { computed } else { 0 }, self.hidden)
    }

    /// The output and the input's gradient are the caller's.
    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let (sent, computed) = self.row_counts(sizing);
        let of_rows = |rows: usize| sizing.bytes(rows, self.hidden);
        let local = self.local.memory(sizing, computed);
        let saved_rows = if self.saves_rows() { of_rows(computed) } else { 0 };
        let in_combine = of_rows(sent) + sizing.copy_bytes(sent + sizing.count(self.tokens), self.hidden);
        let mut transient = local.transient.max(in_combine);
        if self.spans_ranks() {
            // A later round holds what the first saved, its own copy of that, and the rows on both sides of a transfer.
            transient = transient.max(of_rows(2 * computed)) + of_rows(sent) + local.saved + saved_rows;
        }
        let saved = local.saved + saved_rows + self.route_bytes(sizing) + sizing.fp32_bytes(sent, 1);
        Memory { saved, transient, ..local }
    }

    pub fn work(&self) -> Work {
        Work { all_to_all: Cost::each_token(2 * self.top_k * self.hidden), ..self.local.work(self.top_k) }
    }
}

/// The rows of all the rounds, with no copy where there is only one.
fn joined(mut by_round: Vec<Tensor>) -> Tensor {
    if by_round.len() == 1 { by_round.remove(0) } else { Tensor::cat(&by_round, 0) }
}
