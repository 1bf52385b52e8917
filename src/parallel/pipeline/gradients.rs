//! The two ways in which a stage's weight gradients reach ZeRO's store: at once, or in a later task.

use std::cell::RefCell;

use crate::model::ParameterStore;
use crate::model::params::{LocalId, Unit, WeightGradient, Weights};
use crate::parallel::zero::Store;

/// Computes each weight gradient as soon as a module gives it.
pub struct ImmediateStore<'a> {
    pub store: RefCell<&'a mut Store>,
}

/// Keeps a backward pass's weight gradients uncomputed, for a zero-bubble schedule.
pub struct DeferringStore<'a> {
    store: &'a dyn ParameterStore,
    calls: RefCell<Vec<DeferredCall>>,
}

/// The weight gradients of one micro-batch on one stage.
pub struct DeferredGradients {
    calls: Vec<DeferredCall>,
}

enum DeferredCall {
    AddGradient(LocalId, WeightGradient),
    EndBackward(Vec<Unit>),
}

impl ParameterStore for ImmediateStore<'_> {
    fn weights(&self, units: &[Unit], next: &[Unit]) -> Weights {
        let mut store = self.store.borrow_mut();
        let weights = store.weights(units);
        store.prefetch(next);
        weights
    }

    fn add_gradient(&self, id: LocalId, gradient: WeightGradient) {
        self.store.borrow_mut().add_gradient(id, gradient);
    }

    fn end_backward(&self, units: &[Unit]) {
        self.store.borrow_mut().end_backward(units);
    }
}

impl<'a> DeferringStore<'a> {
    pub fn new(store: &'a dyn ParameterStore) -> Self {
        Self { store, calls: RefCell::default() }
    }

    pub fn finish(self) -> DeferredGradients {
        DeferredGradients { calls: self.calls.into_inner() }
    }
}

impl ParameterStore for DeferringStore<'_> {
    fn weights(&self, units: &[Unit], next: &[Unit]) -> Weights {
        self.store.weights(units, next)
    }

    fn add_gradient(&self, id: LocalId, gradient: WeightGradient) {
        match gradient {
            WeightGradient::NonDeferrable(_) => self.store.add_gradient(id, gradient),
            _ => self.calls.borrow_mut().push(DeferredCall::AddGradient(id, gradient)),
        }
    }

    fn end_backward(&self, units: &[Unit]) {
        self.calls.borrow_mut().push(DeferredCall::EndBackward(units.to_vec()));
    }
}

impl DeferredGradients {
    pub fn compute_into(self, store: &dyn ParameterStore) {
        for call in self.calls {
            match call {
                DeferredCall::AddGradient(id, gradient) => store.add_gradient(id, gradient),
                DeferredCall::EndBackward(units) => store.end_backward(&units),
            }
        }
    }
}
