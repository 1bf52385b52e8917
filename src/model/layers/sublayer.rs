//! A branch with its norm, its dropout and its residual connection.
//!
//! ```text
//! pre-norm:   y = x + dropout(branch(norm(x)))
//! post-norm:  y = norm(x + dropout(branch(x)))
//! ```

use std::any::Any;

use tch::Tensor;

use super::branch::Branch;
use super::norm::{Norm, NormSaved};
use crate::device::TensorExt;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::HiddenStates;
use crate::model::params::Builder;
use crate::model::pass::{DropoutSite, PassContext};
use crate::model::spec::{NormPlace, SublayerSpec};

/// A [`Sublayer`] with any kind of branch, so that layers of different kinds have one type.
pub trait AnySublayer {
    fn forward(&self, pass: &PassContext, input: HiddenStates) -> (HiddenStates, Box<dyn Any>);
    /// `saved` is what `forward` returned. Returns the input's gradient, if anything below is trained.
    fn backward(&self, pass: &PassContext, saved: Box<dyn Any>, grad: HiddenStates) -> Option<HiddenStates>;
    fn memory(&self, sizing: &Sizing) -> Memory;
    fn work(&self) -> Work;
}

pub struct Sublayer<B> {
    norm: Norm,
    norm_place: NormPlace,
    branch: B,
    dropout: Option<DropoutSite>,
    input_tokens: Tokens,
    /// This differs from `input_tokens` only in the last layer's mixer, which drops the tokens without a label.
    output_tokens: Tokens,
    needs_input_grad: bool,
}

struct SublayerSaved<B: Branch> {
    norm: NormSaved,
    branch_input: Option<Tensor>,
    branch: B::Saved,
}

impl<B: Branch> Sublayer<B> {
    pub fn new(
        builder: &mut Builder,
        spec: &SublayerSpec,
        input_tokens: Tokens,
        output_tokens: Tokens,
        build_branch: impl FnOnce(&mut Builder) -> B,
    ) -> Self {
        let needs_input_grad = builder.has_trained_below();
        let norm;
        let branch;
        if spec.norm_place == NormPlace::Pre {
            norm = Norm::new(builder, &spec.norm);
            branch = build_branch(builder);
        } else {
            branch = build_branch(builder);
            norm = Norm::new(builder, &spec.norm);
        }
        let dropout = DropoutSite::new(spec.dropout.unwrap_or(0.0), &spec.norm.module);
        Self { norm, norm_place: spec.norm_place, branch, dropout, input_tokens, output_tokens, needs_input_grad }
    }

    /// Only a pre-norm branch's input can be computed again, from what the norm saves.
    fn saves_branch_input(&self, is_selective: bool) -> bool {
        self.branch.backward_needs_input() && !(is_selective && self.norm_place == NormPlace::Pre)
    }

    fn apply_dropout(&self, pass: &PassContext, x: &Tensor) -> Tensor {
        pass.dropout(self.dropout, x, self.output_tokens, 0)
    }

    /// The residual connection: from this rank's local input tokens to its local output tokens.
    fn residual_forward(&self, pass: &PassContext, x: &Tensor) -> Tensor {
        if self.input_tokens == self.output_tokens {
            return x.shallow_clone();
        }
        let local_labelled = pass.batch.labelled.rows(pass.batch.tokens(Tokens::Labelled).local.clone());
        pass.gather(x, Tokens::All).index_select(0, &local_labelled)
    }

    fn residual_backward(&self, pass: &PassContext, grad: &Tensor) -> Tensor {
        if self.input_tokens == self.output_tokens {
            return grad.shallow_clone();
        }
        pass.scatter_labelled(&pass.gather(grad, Tokens::Labelled)).rows(pass.batch.tokens(Tokens::All).local.clone())
    }
}

impl<B: Branch + 'static> AnySublayer for Sublayer<B> {
    fn forward(&self, pass: &PassContext, input: HiddenStates) -> (HiddenStates, Box<dyn Any>) {
        let save = |norm, branch_input, branch| {
            let branch_input = self.saves_branch_input(pass.is_selective).then_some(branch_input);
            Box::new(SublayerSaved::<B> { norm, branch_input, branch })
        };
        match self.norm_place {
            NormPlace::Pre => {
                let (normed, norm_saved) = self.norm.forward(pass, &input.residual, input.branch_output.as_ref());
                // The norm saved their sum, so the two terms can go before the branch allocates.
                drop(input);
                let (branch_output, branch_saved) = self.branch.forward(pass, &normed);
                let output = HiddenStates {
                    residual: self.residual_forward(pass, &norm_saved.input),
                    branch_output: Some(self.apply_dropout(pass, &branch_output)),
                };
                (output, save(norm_saved, normed, branch_saved))
            }
            NormPlace::Post => {
                let x = input.summed();
                let (branch_output, branch_saved) = self.branch.forward(pass, &x);
                let (normed, norm_saved) = self.norm.forward(
                    pass,
                    &self.residual_forward(pass, &x),
                    Some(&self.apply_dropout(pass, &branch_output)),
                );
                (HiddenStates::new(normed), save(norm_saved, x, branch_saved))
            }
        }
    }

    fn backward(&self, pass: &PassContext, saved: Box<dyn Any>, grad: HiddenStates) -> Option<HiddenStates> {
        let SublayerSaved::<B> { norm, branch_input, branch } = *saved.downcast().expect("this sublayer saved it");
        let branch_input = || {
            branch_input.unwrap_or_else(|| {
                let (normed, _) = self.norm.forward(pass, &norm.input, None);
                normed
            })
        };
        let grad = grad.residual;
        let grad_input = match self.norm_place {
            NormPlace::Pre => {
                let grad_normed = self.branch.backward(pass, branch_input, branch, &self.apply_dropout(pass, &grad))?;
                self.norm.backward(pass, &norm, &grad_normed, Some(&self.residual_backward(pass, &grad)))
            }
            NormPlace::Post => {
                let grad_sum = self.norm.backward(pass, &norm, &grad, None);
                let grad_x = self.branch.backward(pass, branch_input, branch, &self.apply_dropout(pass, &grad_sum))?;
                grad_x + self.residual_backward(pass, &grad_sum)
            }
        };
        self.needs_input_grad.then(|| HiddenStates::new(grad_input))
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let input = sizing.bytes(sizing.local_count(self.input_tokens), self.norm.width);
        let output = sizing.bytes(sizing.local_count(self.output_tokens), self.norm.width);
        let norm_tokens = if self.norm_place == NormPlace::Pre { self.input_tokens } else { self.output_tokens };
        let parts = self.norm.memory(sizing, sizing.local_count(norm_tokens)).followed_by(self.branch.memory(sizing));
        // The output's gradient is alive throughout, and so are its copies after a post-norm and after dropout.
        let output_grads = 1 + usize::from(self.norm_place == NormPlace::Post) + usize::from(self.dropout.is_some());
        if self.saves_branch_input(sizing.is_selective()) {
            parts.plus_saved(input).plus_transient(output_grads * output)
        } else {
            parts.plus_transient(input + output_grads * output)
        }
    }

    fn work(&self) -> Work {
        self.branch.work()
    }
}
