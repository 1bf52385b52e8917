//! A decoder layer: attention and an MLP, each with its norm, dropout and residual connection.

use tch::Tensor;

use super::architecture::{Architecture, Depth, NormPlace};
use super::attention::SelfAttention;
use super::mlp::Mlp;
use super::norm::NormModule;
use super::parameters::{Block, Builder, Sharing};
use super::pass::{DropoutSite, Pass, Stream, Tokens};
use crate::device::TensorExt;
use crate::ops::norm;

/// What a sublayer adds to the residual stream.
pub trait Branch {
    type Saved;

    /// Whether `backward` calls `x`.
    fn needs_input(&self) -> bool;
    fn forward(&self, pass: &Pass, x: &Tensor) -> (Tensor, Self::Saved);
    /// Returns the gradient of `x` if `needs_input_grad`.
    fn backward(
        &self,
        pass: &Pass,
        x: impl FnOnce() -> Tensor,
        saved: Self::Saved,
        grad: &Tensor,
        needs_input_grad: bool,
    ) -> Option<Tensor>;
}

struct Sublayer<B> {
    norm: NormModule,
    place: NormPlace,
    branch: B,
    dropout: Option<DropoutSite>,
    input_tokens: Tokens,
    output_tokens: Tokens,
    /// Whether anything below is trained.
    needs_input_grad: bool,
}

struct SublayerSaved<B: Branch> {
    norm: norm::Saved,
    branch_input: Option<Tensor>,
    branch: B::Saved,
}

impl<B: Branch> Sublayer<B> {
    fn new(
        builder: &mut Builder,
        norm: &str,
        depth: Depth,
        [input_tokens, output_tokens]: [Tokens; 2],
        branch: B,
    ) -> Self {
        let model = builder.architecture;
        Self {
            norm: NormModule::new(builder, norm, model.hidden, Sharing::Outside),
            place: model.norm_place,
            branch,
            dropout: DropoutSite::new(model.dropout.unwrap_or(0.0), norm),
            input_tokens,
            output_tokens,
            needs_input_grad: builder.lowest_trained < depth,
        }
    }

    fn dropped(&self, pass: &Pass, x: &Tensor) -> Tensor {
        pass.dropout(self.dropout, x, self.output_tokens, 0)
    }

    /// This rank's share of the output's tokens, from its share of the input's.
    fn selected(&self, pass: &Pass, own: &Tensor) -> Tensor {
        if self.input_tokens == self.output_tokens {
            return own.shallow_clone();
        }
        let own_labelled = pass.batch.labelled.rows(pass.batch.tokens(Tokens::Labelled).own.clone());
        pass.enter(own, Tokens::All).index_select(0, &own_labelled)
    }

    fn selected_backward(&self, pass: &Pass, grad: &Tensor) -> Tensor {
        if self.input_tokens == self.output_tokens {
            return grad.shallow_clone();
        }
        pass.spread_labelled(&pass.enter(grad, Tokens::Labelled)).rows(pass.batch.tokens(Tokens::All).own.clone())
    }

    fn forward(&self, pass: &Pass, stream: Stream) -> (Stream, SublayerSaved<B>) {
        match self.place {
            NormPlace::Before => {
                let (normed, norm) = self.norm.forward(pass, &stream.residual, stream.pending.as_ref());
                drop(stream);
                let (output, branch) = self.branch.forward(pass, &normed);
                let stream =
                    Stream { residual: self.selected(pass, &norm.input), pending: Some(self.dropped(pass, &output)) };
                let branch_input = (pass.saves_cheap_outputs && self.branch.needs_input()).then_some(normed);
                (stream, SublayerSaved { norm, branch_input, branch })
            }
            NormPlace::After => {
                let input = stream.sum();
                let (output, branch) = self.branch.forward(pass, &input);
                let (normed, norm) =
                    self.norm.forward(pass, &self.selected(pass, &input), Some(&self.dropped(pass, &output)));
                (
                    Stream::new(normed),
                    SublayerSaved { norm, branch_input: self.branch.needs_input().then_some(input), branch },
                )
            }
        }
    }

    fn backward(&self, pass: &Pass, saved: SublayerSaved<B>, grad: &Tensor) -> Option<Tensor> {
        let SublayerSaved { norm, branch_input, branch } = saved;
        let input = || branch_input.unwrap_or_else(|| self.norm.forward(pass, &norm.input, None).0);
        let through_branch =
            |grad: &Tensor| self.branch.backward(pass, input, branch, &self.dropped(pass, grad), self.needs_input_grad);
        match self.place {
            NormPlace::Before => {
                Some(self.norm.backward(pass, &norm, &through_branch(grad)?, Some(&self.selected_backward(pass, grad))))
            }
            NormPlace::After => {
                let grad = self.norm.backward(pass, &norm, grad, None);
                Some(through_branch(&grad)? + self.selected_backward(pass, &grad))
            }
        }
    }
}

pub struct Layer {
    attention: Sublayer<SelfAttention>,
    mlp: Sublayer<Mlp>,
}

pub struct Saved(SublayerSaved<SelfAttention>, SublayerSaved<Mlp>);

impl Layer {
    pub fn new(builder: &mut Builder, layer: usize) -> Self {
        builder.block = Block::Layer(layer);
        let (model, [attention_depth, mlp_depth]) = (builder.architecture, Architecture::depths(layer));
        let tokens = if layer + 1 == model.layers { Tokens::Labelled } else { Tokens::All };
        let [attention_norm, mlp_norm] =
            [model.names.attention_norm, model.names.mlp_norm].map(|name| model.layer_module(layer, name));
        let (attention, mlp) = (SelfAttention::new(builder, layer, tokens), Mlp::new(builder, layer, tokens));
        Self {
            attention: Sublayer::new(builder, &attention_norm, attention_depth, [Tokens::All, tokens], attention),
            mlp: Sublayer::new(builder, &mlp_norm, mlp_depth, [tokens, tokens], mlp),
        }
    }

    pub fn forward(&self, pass: &Pass, stream: Stream) -> (Stream, Saved) {
        let (stream, attention) = self.attention.forward(pass, stream);
        let (stream, mlp) = self.mlp.forward(pass, stream);
        (stream, Saved(attention, mlp))
    }

    /// `None` if nothing below is trained.
    pub fn backward(&self, pass: &Pass, saved: Saved, grad: &Tensor) -> Option<Tensor> {
        self.attention.backward(pass, saved.0, &self.mlp.backward(pass, saved.1, grad)?)
    }
}
