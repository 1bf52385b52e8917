//! A layer's feed-forward block: the sublayers after its mixer. They work on each token alone, so a long micro-batch
//! can go through them in tiles.

use std::any::Any;
use std::rc::Rc;

use super::experts::{RoutedExperts, RoutedSaved};
use super::sublayer::AnySublayer;
use crate::device::{TensorExt, empty};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::HiddenStates;
use crate::model::pass::{ExpertContext, PassContext};
use crate::model::route::Route;

/// Its hidden states have only side states that it reads itself, each with a row for each local token. A rank with an
/// empty micro-batch has no hidden states at all, and only lends its experts to the other ranks.
pub struct FeedForward {
    pub sublayers: Vec<Box<dyn AnySublayer>>,
    pub tokens: Tokens,
}

pub enum FeedForwardSaved {
    /// What each sublayer saved.
    Activations(Vec<Box<dyn Any>>),
    /// What the experts saved of other ranks' tokens.
    EmptyBatch(Option<RoutedSaved>),
}

/// Where the router sent each tile's tokens. It is empty in a block without experts.
pub type Routes = Vec<Rc<Route>>;

impl FeedForward {
    pub fn routed_experts(&self) -> Option<&RoutedExperts> {
        self.sublayers.iter().find_map(|sublayer| sublayer.routed_experts())
    }

    fn lent_experts(&self) -> Option<&RoutedExperts> {
        self.routed_experts().filter(|experts| experts.spans_ranks())
    }

    pub fn forward(&self, pass: &PassContext, input: Option<HiddenStates>) -> (Option<HiddenStates>, FeedForwardSaved) {
        let Some(mut states) = input else {
            let saved = self.lent_experts().map(|experts| experts.forward_empty_batch(pass));
            return (None, FeedForwardSaved::EmptyBatch(saved));
        };
        let mut all_saved = Vec::new();
        for sublayer in &self.sublayers {
            let (output, saved) = sublayer.forward(pass, states);
            states = output;
            all_saved.push(saved);
        }
        (Some(states), FeedForwardSaved::Activations(all_saved))
    }

    /// Returns the input's gradient, if anything below is trained.
    pub fn backward(
        &self,
        pass: &PassContext,
        saved: FeedForwardSaved,
        grad: Option<HiddenStates>,
    ) -> Option<HiddenStates> {
        match saved {
            FeedForwardSaved::Activations(all_saved) => {
                let grad = grad.expect("a layer with a backward pass gets a gradient");
                let mut sublayers = self.sublayers.iter().zip(all_saved).rev();
                sublayers.try_fold(grad, |grad, (sublayer, saved)| sublayer.backward(pass, saved, grad))
            }
            FeedForwardSaved::EmptyBatch(saved) => {
                self.routed_experts()?.backward_empty_batch(pass, saved?);
                None
            }
        }
    }

    /// A forward pass that saves only its routes.
    pub fn forward_in_tiles(&self, pass: &PassContext, input: Option<HiddenStates>) -> (Option<HiddenStates>, Routes) {
        let mut routes = Routes::new();
        let output = self.map_tiles(pass, [input], |pass, [input]| {
            let (output, saved) = self.forward(pass, input);
            routes.extend(match saved {
                FeedForwardSaved::Activations(all_saved) => {
                    self.sublayers.iter().zip(all_saved).find_map(|(sublayer, saved)| sublayer.route(&*saved))
                }
                FeedForwardSaved::EmptyBatch(saved) => saved.map(|saved| saved.route),
            });
            // The tiles' outputs are copied together, and their sum takes half the memory of its two terms.
            if pass.tile.is_some() { output.map(HiddenStates::summed) } else { output }
        });
        (output, routes)
    }

    /// Runs each tile forward again, on the routes that it took the first time, and then backward.
    pub fn backward_in_tiles(
        &self,
        pass: &PassContext,
        input: Option<HiddenStates>,
        routes: Routes,
        grad: Option<HiddenStates>,
    ) -> Option<HiddenStates> {
        let mut routes = routes.into_iter();
        self.map_tiles(pass, [input, grad], |pass, [input, grad]| {
            let route = routes.next();
            let experts = ExpertContext { earlier_route: route.as_ref(), ..pass.experts };
            let (_, saved) = self.forward(&PassContext { experts, ..*pass }, input);
            self.backward(pass, saved, grad)
        })
    }

    /// Gives `work` each tile of the `inputs`, and joins its results. Ranks that share their experts must all take the
    /// same number of turns, so one with fewer tiles goes on as though its micro-batch were empty.
    fn map_tiles<const N: usize>(
        &self,
        pass: &PassContext,
        inputs: [Option<HiddenStates>; N],
        mut work: impl FnMut(&PassContext, [Option<HiddenStates>; N]) -> Option<HiddenStates>,
    ) -> Option<HiddenStates> {
        let tokens = pass.tokens(self.tokens);
        let tiles = pass.tiling.cut(tokens, pass.tensor_parallel);
        let mut joined = None;
        if tiles.len() == 1 {
            joined = work(pass, inputs);
        } else {
            for tile in &tiles {
                let of_tile = |states: &HiddenStates| states.map(|tensor| tensor.rows(tile.local_rows.clone()));
                let inputs = inputs.each_ref().map(|states| states.as_ref().map(of_tile));
                let Some(result) = work(&PassContext { tile: Some(&tile.tokens), ..*pass }, inputs) else { continue };
                let whole = joined.get_or_insert_with(|| {
                    result.map(|tensor| empty([tokens.local.len(), tensor.column_count()], tensor.options()))
                });
                for (place, values) in of_tile(whole).tensors().zip(result.tensors()) {
                    place.assign(values);
                }
            }
        }
        if self.lent_experts().is_some() {
            for _ in tiles.len()..pass.tiling.max_count(pass.batch.host, pass.context_parallel.size()) {
                work(pass, std::array::from_fn(|_| None));
            }
        }
        joined
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let in_turn = |later: Memory, own: Memory| own.below(later);
        self.sublayers.iter().rev().map(|sublayer| sublayer.memory(sizing)).fold(Memory::default(), in_turn)
    }

    pub fn work(&self) -> Work {
        self.sublayers.iter().map(|sublayer| sublayer.work()).sum()
    }
}
