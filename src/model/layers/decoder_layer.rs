//! A decoder layer: a mixer and a feed-forward sublayer, with or without recomputation.

use std::any::Any;

use tch::Tensor;

use super::attention::Attention;
use super::mlp::Mlp;
use super::sublayer::{AnySublayer, Sublayer};
use crate::config::Recompute;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::HiddenStates;
use crate::model::params::{Builder, Unit};
use crate::model::pass::PassContext;
use crate::model::spec::{BranchSpec, ModelSpec, SublayerSpec};

pub struct DecoderLayer {
    pub units: Vec<Unit>,
    /// False where neither this layer nor anything below it is trained.
    pub has_backward: bool,
    hidden: usize,
    mixer: Box<dyn AnySublayer>,
    feed_forward: Box<dyn AnySublayer>,
}

pub enum LayerSaved {
    Activations {
        mixer: Box<dyn Any>,
        feed_forward: Box<dyn Any>,
    },
    /// Under full recomputation, only the layer's input.
    Input(Vec<Tensor>),
}

/// This is where each kind of branch meets its module.
fn build_sublayer(builder: &mut Builder, spec: &SublayerSpec, input: Tokens, output: Tokens) -> Box<dyn AnySublayer> {
    match &spec.branch {
        BranchSpec::Attention(attention) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| Attention::new(builder, attention, output)))
        }
        BranchSpec::Mlp(mlp) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| Mlp::new(builder, mlp, output)))
        }
    }
}

impl DecoderLayer {
    pub fn new(builder: &mut Builder, model: &ModelSpec, index: usize) -> Self {
        let spec = &model.layers[index];
        let is_last = index + 1 == model.layers.len();
        let output_tokens = if is_last { Tokens::Labelled } else { Tokens::All };
        let mixer = build_sublayer(builder, &spec.mixer, Tokens::All, output_tokens);
        let feed_forward = build_sublayer(builder, &spec.feed_forward, output_tokens, output_tokens);
        let has_backward = builder.has_trained_below();
        Self { units: vec![Unit::Layer(index)], has_backward, hidden: model.hidden, mixer, feed_forward }
    }

    pub fn forward(&self, pass: &PassContext, input: HiddenStates) -> (HiddenStates, LayerSaved) {
        let (mixed, mixer) = self.mixer.forward(pass, input);
        let (output, feed_forward) = self.feed_forward.forward(pass, mixed);
        (output, LayerSaved::Activations { mixer, feed_forward })
    }

    /// A forward pass that saves only its input, so that the backward pass must run it again.
    pub fn forward_checkpointed(&self, pass: &PassContext, input: HiddenStates) -> (HiddenStates, LayerSaved) {
        let input = input.into_tensors();
        let (output, _) = self.forward(pass, HiddenStates::from_tensors(&input));
        (output, LayerSaved::Input(input))
    }

    /// Returns the input's gradient, if anything below is trained.
    pub fn backward(&self, pass: &PassContext, saved: LayerSaved, grad: HiddenStates) -> Option<HiddenStates> {
        match saved {
            LayerSaved::Activations { mixer, feed_forward } => {
                let grad_mixed = self.feed_forward.backward(pass, feed_forward, grad)?;
                self.mixer.backward(pass, mixer, grad_mixed)
            }
            LayerSaved::Input(input) => {
                let (_, saved) = self.forward(pass, HiddenStates::from_tensors(&input));
                drop(input);
                self.backward(pass, saved, grad)
            }
        }
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let mixer = self.mixer.memory(sizing);
        let feed_forward = self.feed_forward.memory(sizing);
        // By the time of the mixer's backward pass, what the feed-forward sublayer saved has been freed.
        let mixer = Memory { transient: mixer.transient.saturating_sub(feed_forward.saved), ..mixer };
        let both = mixer.followed_by(feed_forward);
        if !(self.has_backward && sizing.has_backward) {
            // The forward pass frees what it saved on its way out. It needs no more than both passes would.
            return Memory { saved: 0, deferred: 0, transient: both.saved + both.transient };
        }
        if sizing.recompute == Recompute::Full {
            let input = sizing.bytes(sizing.local_count(Tokens::All), HiddenStates::widths(self.hidden).iter().sum());
            return Memory { saved: input, transient: both.saved + both.transient, ..both };
        }
        both
    }

    pub fn work(&self) -> Work {
        self.mixer.work() + self.feed_forward.work()
    }
}
