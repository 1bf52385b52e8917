//! The recurrence as it is defined, a token at a time.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::{DeltaRule, Inputs, Qkv, Shape, UnitVectors, dot};
use crate::device::{TensorExt, zeros};
use crate::mesh::{offset, runs};
use crate::ops::segment::{Segment, trees};

/// The backward pass keeps the state before each run of this many tokens, and the states within one run at a time.
const RUN_TOKENS: usize = 64;

/// All the tokens in fp32, or their gradients. Each is `[tokens, value_heads, 1, dim]`, with a `dim` of 1 for a gate.
struct Tokens {
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
}

/// What one token computes. The states are `[value_heads, key_dim, value_dim]`.
struct Step {
    decayed: Tensor,
    /// The value, less what the decayed state holds for the key.
    error: Tensor,
    state: Tensor,
}

impl Tokens {
    fn new(shape: Shape, inputs: &Inputs) -> Self {
        let Qkv { query, key, value } = shape.split(&inputs.qkv.fp32());
        let unit = |heads: &Tensor| shape.for_each_value_head(&UnitVectors::new(heads).values, 1).unsqueeze(2);
        Self {
            query: unit(&query) * shape.query_scale(),
            key: unit(&key),
            value: value.unsqueeze(2),
            log_decay: inputs.log_decay.unsqueeze(2).unsqueeze(3),
            beta: inputs.beta.unsqueeze(2).unsqueeze(3),
        }
    }

    fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        Self {
            query: change(&self.query),
            key: change(&self.key),
            value: change(&self.value),
            log_decay: change(&self.log_decay),
            beta: change(&self.beta),
        }
    }

    fn at(&self, token: usize) -> Self {
        self.map(|all| all.get(token as i64))
    }

    fn zero_state(&self, shape: Shape) -> Tensor {
        zeros([shape.value_heads, shape.key_dim, shape.value_dim], self.value.options())
    }

    fn steps(&self, tokens: Range<usize>, state: &Tensor) -> impl Iterator<Item = Step> {
        let mut state = state.shallow_clone();
        tokens.map(move |token| {
            let Self { key, value, log_decay, beta, .. } = self.at(token);
            let decayed = &state * log_decay.exp();
            let error = value - key.bmm(&decayed);
            state = &decayed + key.mt() * (beta * &error);
            Step { decayed, error, state: state.shallow_clone() }
        })
    }

    fn state_after(&self, tokens: Range<usize>, state: &Tensor) -> Tensor {
        self.steps(tokens, state).last().expect("a segment has tokens").state
    }

    /// As [`Self::backward`], for a whole tree of segments.
    fn backward_through(&self, tree: &[Segment], state: &Tensor, grad: &Tensor, grads: &Self) -> Tensor {
        let after_root = self.state_after(tree[0].tokens.clone(), state);
        let mut grad_after_root = state.zeros_like();
        for child in trees(&tree[1..]) {
            grad_after_root += self.backward_through(child, &after_root, grad, grads);
        }
        self.backward(tree[0].tokens.clone(), state, grad, grad_after_root, grads)
    }

    /// Fills in the `tokens`' part of `grads`. Takes the gradient of the state after them, and returns that of `state`.
    fn backward(&self, tokens: Range<usize>, state: &Tensor, grad: &Tensor, grad_last: Tensor, grads: &Self) -> Tensor {
        let mut starts = Vec::new();
        let mut state = state.shallow_clone();
        for run in runs(tokens.len(), RUN_TOKENS).map(|run| offset(&run, tokens.start)) {
            let next = self.state_after(run.clone(), &state);
            starts.push((run, std::mem::replace(&mut state, next)));
        }
        let mut grad_state = grad_last;
        for (run, start) in starts.into_iter().rev() {
            let steps = Vec::from_iter(self.steps(run.clone(), &start));
            for (token, Step { decayed, error, state }) in run.zip(steps).rev() {
                let Self { query, key, log_decay, beta, .. } = self.at(token);
                let grads = grads.at(token);
                let grad_output = grad.get(token as i64);
                grads.query.assign(&grad_output.bmm(&state.mt()));
                grad_state += query.mt() * grad_output;
                let grad_written = key.bmm(&grad_state);
                grads.beta.assign(&dot(&grad_written, &error));
                grads.value.assign(&(&beta * grad_written));
                grads.key.assign(&((beta * error).bmm(&grad_state.mt()) - grads.value.bmm(&decayed.mt())));
                grad_state -= key.mt() * &grads.value;
                grads.log_decay.assign(&dot(&grad_state, &decayed).sum_dim_intlist(1, true, Kind::Float));
                grad_state *= log_decay.exp();
            }
        }
        grad_state
    }
}

pub fn forward(rule: &DeltaRule, inputs: &Inputs) -> Tensor {
    let tokens = Tokens::new(rule.shape, inputs);
    let mut outputs = Vec::new();
    // The state after each segment above the next one.
    let mut states = vec![tokens.zero_state(rule.shape)];
    for segment in rule.chunks.trees().flatten() {
        states.truncate(segment.depth() + 1);
        let mut state = states[segment.depth()].shallow_clone();
        for (token, step) in segment.tokens.clone().zip(tokens.steps(segment.tokens.clone(), &state.shallow_clone())) {
            state = step.state;
            outputs.push(tokens.query.get(token as i64).bmm(&state).view([-1]));
        }
        states.push(state);
    }
    Tensor::stack(&outputs, 0)
}

pub fn backward(rule: &DeltaRule, inputs: &Inputs, grad: &Tensor) -> Inputs {
    let shape = rule.shape;
    let tokens = Tokens::new(shape, inputs);
    let grad = grad.fp32().reshape_as(&tokens.value);
    let grads = tokens.map(|part| Tensor::zeros(part.size(), part.options()));
    for tree in rule.chunks.trees() {
        drop(tokens.backward_through(tree, &tokens.zero_state(shape), &grad, &grads));
    }

    let Qkv { query, key, .. } = shape.split(&inputs.qkv.fp32());
    let before_scaling = |heads: &Tensor, grad: &Tensor| {
        UnitVectors::new(heads).backward(&shape.sum_over_groups(&grad.squeeze_dim(2), 1))
    };
    let parts =
        [before_scaling(&query, &grads.query) * shape.query_scale(), before_scaling(&key, &grads.key), grads.value];
    Inputs {
        qkv: Tensor::cat(&parts.map(|part| part.flatten(1, -1)), 1),
        log_decay: grads.log_decay.flatten(1, -1),
        beta: grads.beta.flatten(1, -1),
    }
}
