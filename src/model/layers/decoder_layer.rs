//! A decoder layer: a mixer and the sublayers after it, with or without recomputation.

use std::any::Any;

use super::attention::Attention;
use super::delta_net::DeltaNet;
use super::layer_inputs::LayerInputGate;
use super::mlp::Mlp;
use super::sublayer::{AnySublayer, Sublayer};
use crate::config::Recompute;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::{HiddenStates, Side};
use crate::model::params::{Builder, LocalId, Unit};
use crate::model::pass::PassContext;
use crate::model::spec::{BranchSpec, ModelSpec, SublayerSpec};

pub struct DecoderLayer {
    pub units: Vec<Unit>,
    /// False where neither this layer nor anything below it is trained.
    pub has_backward: bool,
    hidden: usize,
    sublayers: Vec<Box<dyn AnySublayer>>,
    output_scale: Option<LocalId>,
}

pub enum LayerSaved {
    /// What each sublayer saved.
    Activations(Vec<Box<dyn Any>>),
    /// Under full recomputation, only the layer's input.
    Input(HiddenStates),
}

/// Where a sublayer lies in the model, and the tokens that it gets and returns.
#[derive(Clone, Copy)]
struct Position<'a> {
    model: &'a ModelSpec,
    layer: usize,
    input: Tokens,
    output: Tokens,
}

/// This is where each kind of branch meets its module.
fn build_sublayer(builder: &mut Builder, spec: &SublayerSpec, position: Position) -> Box<dyn AnySublayer> {
    let Position { model, layer, input, output } = position;
    match &spec.branch {
        BranchSpec::Attention(attention) => {
            let lent_as = model.last_borrower_of(layer).map(|_| Side::KeysAndValues(layer));
            let build = |builder: &mut Builder| Attention::new(builder, attention, lent_as, output);
            Box::new(Sublayer::new(builder, spec, input, output, build))
        }
        BranchSpec::DeltaNet(delta_net) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| DeltaNet::new(builder, delta_net, output)))
        }
        BranchSpec::Mlp(mlp) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| Mlp::new(builder, mlp, output)))
        }
        BranchSpec::LayerInputGate(gate) => {
            let build = |builder: &mut Builder| LayerInputGate::new(builder, gate, layer, output);
            Box::new(Sublayer::new(builder, spec, input, output, build))
        }
    }
}

impl DecoderLayer {
    pub fn new(builder: &mut Builder, model: &ModelSpec, index: usize) -> Self {
        let spec = &model.layers[index];
        let output = if index + 1 == model.layers.len() { Tokens::Labelled } else { Tokens::All };
        let mut position = Position { model, layer: index, input: Tokens::All, output };
        let mut sublayers = Vec::new();
        for sublayer in &spec.sublayers {
            sublayers.push(build_sublayer(builder, sublayer, position));
            position.input = output;
        }
        Self {
            units: vec![Unit::Layer(index)],
            output_scale: spec.output_scale.as_ref().map(|name| builder.local(name)),
            has_backward: builder.has_trained_below(),
            hidden: model.hidden,
            sublayers,
        }
    }

    /// This is its own backward pass.
    fn scale(&self, pass: &PassContext, states: HiddenStates) -> HiddenStates {
        let Some(scale) = self.output_scale else { return states };
        let states = states.summed();
        HiddenStates { residual: states.residual * pass.weight(scale), ..states }
    }

    pub fn forward(&self, pass: &PassContext, mut states: HiddenStates) -> (HiddenStates, LayerSaved) {
        let mut all_saved = Vec::new();
        for sublayer in &self.sublayers {
            let (output, saved) = sublayer.forward(pass, states);
            states = output;
            all_saved.push(saved);
        }
        (self.scale(pass, states), LayerSaved::Activations(all_saved))
    }

    /// A forward pass that saves only its input, so that the backward pass must run it again.
    pub fn forward_checkpointed(&self, pass: &PassContext, input: HiddenStates) -> (HiddenStates, LayerSaved) {
        let input = input.summed();
        let (output, _) = self.forward(pass, input.shallow_clone());
        (output, LayerSaved::Input(input))
    }

    /// Returns the input's gradient, if anything below is trained.
    pub fn backward(&self, pass: &PassContext, saved: LayerSaved, grad: HiddenStates) -> Option<HiddenStates> {
        match saved {
            LayerSaved::Activations(all_saved) => {
                let mut sublayers = self.sublayers.iter().zip(all_saved).rev();
                sublayers
                    .try_fold(self.scale(pass, grad), |grad, (sublayer, saved)| sublayer.backward(pass, saved, grad))
            }
            LayerSaved::Input(input) => {
                let (_, saved) = self.forward(pass, input);
                self.backward(pass, saved, grad)
            }
        }
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let sizing = &Sizing { has_backward: self.has_backward && sizing.has_backward, ..*sizing };
        let mut all = Memory::default();
        for sublayer in self.sublayers.iter().rev() {
            let own = sublayer.memory(sizing);
            // While a sublayer runs, those after it hold nothing.
            all = all.followed_by(Memory { transient: own.transient.saturating_sub(all.saved), ..own });
        }
        if !sizing.has_backward {
            // The forward pass frees what it saved on its way out.
            return Memory { saved: 0, deferred: 0, transient: all.saved + all.transient };
        }
        if sizing.recompute == Recompute::Full {
            let input = sizing.bytes(sizing.local_count(Tokens::All), self.hidden);
            return Memory { saved: input, transient: all.saved + all.transient, ..all };
        }
        all
    }

    pub fn work(&self) -> Work {
        self.sublayers.iter().map(|sublayer| sublayer.work()).sum()
    }
}
