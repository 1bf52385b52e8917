//! A decoder layer: a mixer and the sublayers after it, with or without recomputation.

use std::any::Any;
use std::rc::Rc;

use super::attention::Attention;
use super::delta_net::DeltaNet;
use super::experts::{RoutedExperts, RoutedSaved};
use super::layer_inputs::LayerInputGate;
use super::mixture::{Mixture, MlpAndMixture};
use super::mlp::Mlp;
use super::sublayer::{AnySublayer, Sublayer};
use crate::config::Recompute;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::{HiddenStates, SideKey};
use crate::model::params::{Builder, LocalId, Unit};
use crate::model::pass::{ExpertContext, PassContext};
use crate::model::route::Route;
use crate::model::spec::{BranchSpec, LayerSpec, ModelSpec, SublayerSpec};

pub struct DecoderLayer {
    pub units: Vec<Unit>,
    /// False where neither this layer nor anything below it is trained.
    pub has_backward: bool,
    hidden: usize,
    sublayers: Vec<Box<dyn AnySublayer>>,
    output_scale: Option<LocalId>,
    /// The tokens that are kept of the last sublayer's. It is `Labelled` only in a last layer that must compute all.
    kept_at_the_end: Tokens,
}

pub enum LayerSaved {
    /// What each sublayer saved.
    Activations(Vec<Box<dyn Any>>),
    /// Under full recomputation, only the layer's input, and where any router sent the tokens. The input is `None` for
    /// an empty micro-batch.
    Input(Option<HiddenStates>, Option<Rc<Route>>),
    /// For an empty micro-batch, what the experts saved of other ranks' tokens.
    EmptyBatch(Option<RoutedSaved>),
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
    let mixture_index = || model.layers[..layer].iter().filter_map(LayerSpec::mixture).count();
    match &spec.branch {
        BranchSpec::Attention(attention) => {
            let kv_shared_as = model.last_kv_reader_of(layer).map(|_| SideKey::KeysAndValues(layer));
            let build = |builder: &mut Builder| Attention::new(builder, attention, kv_shared_as, output);
            Box::new(Sublayer::new(builder, spec, input, output, build))
        }
        BranchSpec::DeltaNet(delta_net) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| DeltaNet::new(builder, delta_net, output)))
        }
        BranchSpec::Mlp(mlp) => {
            Box::new(Sublayer::new(builder, spec, input, output, |builder| Mlp::new(builder, mlp, output)))
        }
        BranchSpec::Mixture(mixture) => {
            let build = |builder: &mut Builder| Mixture::new(builder, mixture, mixture_index(), output);
            Box::new(Sublayer::new(builder, spec, input, output, build))
        }
        BranchSpec::MlpAndMixture(both) => {
            let build = |builder: &mut Builder| MlpAndMixture::new(builder, both, mixture_index(), output);
            Box::new(Sublayer::new(builder, spec, input, output, build))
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
        let kept = if index + 1 == model.layers.len() { Tokens::Labelled } else { Tokens::All };
        // The balance loss needs every token's route, even where nothing needs that token's output.
        let routes_all = model.has_balance_loss() && spec.mixture().is_some();
        let output = if routes_all { Tokens::All } else { kept };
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
            kept_at_the_end: if routes_all { kept } else { Tokens::All },
        }
    }

    /// This is its own backward pass.
    fn scale(&self, pass: &PassContext, states: HiddenStates) -> HiddenStates {
        let Some(scale) = self.output_scale else { return states };
        let states = states.summed();
        HiddenStates { residual: states.residual * pass.weight(scale), ..states }
    }

    fn routed_experts(&self) -> Option<&RoutedExperts> {
        self.sublayers.iter().find_map(|sublayer| sublayer.routed_experts())
    }

    /// An empty micro-batch has no input and no output. It only lends this rank's experts to the other ranks.
    pub fn forward(&self, pass: &PassContext, input: Option<HiddenStates>) -> (Option<HiddenStates>, LayerSaved) {
        let Some(mut states) = input else {
            let lent = self.routed_experts().filter(|experts| experts.spans_ranks());
            return (None, LayerSaved::EmptyBatch(lent.map(|experts| experts.forward_empty_batch(pass))));
        };
        let mut all_saved = Vec::new();
        for sublayer in &self.sublayers {
            let (output, saved) = sublayer.forward(pass, states);
            states = output;
            all_saved.push(saved);
        }
        if self.kept_at_the_end != Tokens::All {
            states = states.summed();
            states.residual = pass.select_local(&states.residual, self.kept_at_the_end);
        }
        (Some(self.scale(pass, states)), LayerSaved::Activations(all_saved))
    }

    /// A forward pass that saves only its input and its route, so that the backward pass must run it again.
    pub fn forward_checkpointed(
        &self,
        pass: &PassContext,
        input: Option<HiddenStates>,
    ) -> (Option<HiddenStates>, LayerSaved) {
        let input = input.map(HiddenStates::summed);
        let (output, saved) = self.forward(pass, input.as_ref().map(HiddenStates::shallow_clone));
        let route = match saved {
            LayerSaved::Activations(all_saved) => {
                self.sublayers.iter().zip(all_saved).find_map(|(sublayer, saved)| sublayer.route(&*saved))
            }
            LayerSaved::EmptyBatch(saved) => saved.map(|saved| saved.route),
            LayerSaved::Input(_, route) => route,
        };
        (output, LayerSaved::Input(input, route))
    }

    /// Returns the input's gradient, if anything below is trained. An empty micro-batch has no gradients.
    pub fn backward(&self, pass: &PassContext, saved: LayerSaved, grad: Option<HiddenStates>) -> Option<HiddenStates> {
        match saved {
            LayerSaved::Activations(all_saved) => {
                let mut grad = self.scale(pass, grad.expect("a layer with a backward pass gets a gradient"));
                grad.residual = pass.scatter_local(&grad.residual, self.kept_at_the_end);
                let mut sublayers = self.sublayers.iter().zip(all_saved).rev();
                sublayers.try_fold(grad, |grad, (sublayer, saved)| sublayer.backward(pass, saved, grad))
            }
            LayerSaved::Input(input, route) => {
                let experts = ExpertContext { earlier_route: route.as_ref(), ..pass.experts };
                let (_, saved) = self.forward(&PassContext { experts, ..*pass }, input);
                self.backward(pass, saved, grad)
            }
            LayerSaved::EmptyBatch(saved) => {
                self.routed_experts()?.backward_empty_batch(pass, saved?);
                None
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
            let route = self.routed_experts().map_or(0, |experts| experts.route_bytes(sizing));
            return Memory { saved: input + route, transient: all.saved - route + all.transient, ..all };
        }
        all
    }

    pub fn work(&self) -> Work {
        self.sublayers.iter().map(|sublayer| sublayer.work()).sum()
    }
}
