//! Runs one rank's list of actions over a step's micro-batches.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::schedule::{Action, Phase, Task};
use crate::comm::Pending;
use crate::config::Recompute;
use crate::data::MicroBatch;
use crate::device::{TensorExt, empty, zeros};
use crate::model::{
    Architecture, Batch, Block, Contribution, Pass, Seams, Section, SlotId, Stream, Unit, embedding, layer,
};
use crate::ops::Kernels;
use crate::parallel::seams::TensorSeams;
use crate::parallel::zero::Store;
use crate::parallel::{Groups, Topology};
use crate::random::Key;

const MAX_EXCHANGES: usize = 4;

/// This rank's stages, and how to run them.
pub struct Pipeline {
    pub architecture: Architecture,
    pub topology: Topology,
    pub groups: Rc<Groups>,
    /// One for each chunk.
    pub sections: Vec<Section>,
    pub kernels: Kernels,
    pub options: (Kind, Device),
    pub recompute: Recompute,
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// Also leaves in the store `scale` times the summed loss's gradient.
    Train {
        scale: f64,
        dropout: Option<Key>,
    },
    Evaluate,
}

/// What a forward task leaves for its backward task. An empty micro-batch leaves nothing.
#[derive(Default)]
struct Tape<'a> {
    batch: Option<Batch<'a>>,
    embedding: Option<embedding::Saved>,
    layers: Vec<LayerTape>,
}

enum LayerTape {
    Saved(Box<layer::Saved>),
    /// Under full recomputation.
    Input(Tensor),
}

/// A unit's blocks, and the terms of their gradients.
type PutOff<'a> = (&'a [Block], Vec<(SlotId, Contribution)>);

struct Execution<'a> {
    pipeline: &'a Pipeline,
    store: RefCell<&'a mut Store>,
    seams: TensorSeams<'a>,
    micro_batches: &'a [MicroBatch],
    goal: Goal,
    /// The inputs of tasks that have not run, here or on a peer.
    inputs: HashMap<Task, Tensor>,
    /// Exchanges in flight, oldest first, each with the tasks that it brings inputs for.
    exchanges: VecDeque<(Pending, Vec<Task>)>,
    /// By stage and micro-batch.
    tapes: HashMap<(usize, usize), Tape<'a>>,
    put_off: RefCell<HashMap<(usize, usize), Vec<PutOff<'a>>>>,
    sums: Tensor,
}

impl Pipeline {
    /// Returns the summed loss and the count of right predictions in fp64; zeros on a rank without the head.
    pub fn run(&self, store: &mut Store, micro_batches: &[MicroBatch], goal: Goal) -> Tensor {
        let trains = matches!(goal, Goal::Train { .. });
        let actions =
            self.topology.schedule.actions(micro_batches.len(), trains).swap_remove(self.topology.mesh.at.pipeline);
        if trains {
            store.expect_passes(
                &self.sections.iter().flat_map(Section::blocks).collect::<Vec<_>>(),
                micro_batches.len(),
            );
        }
        let mut execution = Execution {
            pipeline: self,
            store: RefCell::new(store),
            seams: TensorSeams { group: &self.groups.tensor, sequence: self.topology.sequence },
            micro_batches,
            goal,
            inputs: HashMap::new(),
            exchanges: VecDeque::new(),
            tapes: HashMap::new(),
            put_off: RefCell::default(),
            sums: zeros([2], (Kind::Double, self.options.1)),
        };
        for action in actions {
            match action {
                Action::Run(task @ Task { phase: Phase::Forward, .. }) => execution.forward(task),
                Action::Run(task @ Task { phase: Phase::Backward, .. }) => execution.backward(task),
                Action::Run(task) => execution.weight_gradients(task),
                Action::Exchange { sends, receives } => execution.exchange(&sends, &receives),
            }
        }
        execution.exchanges.into_iter().for_each(|(pending, _)| pending.wait());
        execution.sums
    }
}

impl<'a> Execution<'a> {
    fn section(&self, task: Task) -> &'a Section {
        &self.pipeline.sections[task.stage / self.pipeline.topology.schedule.ranks]
    }

    /// The shape of what passes between stages.
    fn boundary(&self, task: Task) -> [usize; 2] {
        [
            self.seams.own_tokens(self.micro_batches[task.micro_batch].tokens.len()).len(),
            self.pipeline.architecture.hidden,
        ]
    }

    fn exchange(&mut self, sends: &[(usize, Task)], receives: &[(usize, Task)]) {
        let mut outgoing =
            Vec::from_iter(sends.iter().filter_map(|(peer, task)| Some((*peer, self.inputs.remove(task)?))));
        let mut incoming = Vec::from_iter(
            receives.iter().map(|&(peer, task)| (peer, empty(self.boundary(task), self.pipeline.options))),
        );
        self.inputs
            .extend(receives.iter().zip(&incoming).map(|((_, task), (_, tensor))| (*task, tensor.shallow_clone())));
        // Both ends know when a rank has no tokens.
        [&mut outgoing, &mut incoming]
            .into_iter()
            .for_each(|messages| messages.retain(|(_, tensor)| tensor.numel() > 0));
        // A rank that only sends would otherwise keep all that it sent.
        let finished = self.exchanges.len().saturating_sub(MAX_EXCHANGES);
        self.exchanges.drain(..finished).for_each(|(pending, _)| pending.wait());
        if !outgoing.is_empty() || !incoming.is_empty() {
            let pending = self.pipeline.groups.pipeline.exchange(&outgoing, &incoming);
            self.exchanges.push_back((pending, receives.iter().map(|(_, task)| *task).collect()));
        }
    }

    fn take_input(&mut self, task: Task) -> Option<Tensor> {
        if let Some(last) = self.exchanges.iter().position(|(_, tasks)| tasks.contains(&task)) {
            self.exchanges.drain(..=last).for_each(|(pending, _)| pending.wait());
        }
        self.inputs.remove(&task)
    }

    /// Lends a unit its weights for `work`, while those of the `next` unit are on their way.
    ///
    /// An empty micro-batch has no `batch` and does no work, but takes its part in gathering the weights.
    fn with_weights<T>(
        &self,
        blocks: &[Block],
        next: &[Block],
        batch: Option<&Batch>,
        gradients: &dyn Fn(SlotId, Contribution),
        work: impl FnOnce(&Pass) -> T,
    ) -> Option<T> {
        let weights = &self.store.borrow_mut().weights(blocks);
        self.store.borrow_mut().prefetch(next);
        let (kernels, saves_cheap_outputs) = (&self.pipeline.kernels, self.pipeline.recompute != Recompute::Selective);
        batch.map(|batch| work(&Pass { kernels, seams: &self.seams, batch, weights, gradients, saves_cheap_outputs }))
    }

    fn add_gradient(&self, slot: SlotId, contribution: Contribution) {
        self.store.borrow_mut().add_gradient(slot, contribution);
    }

    fn forward(&mut self, task: Task) {
        let (section, host, pipeline) = (self.section(task), &self.micro_batches[task.micro_batch], self.pipeline);
        let (scale, dropout) = match self.goal {
            Goal::Train { scale, dropout } => (Some(scale), dropout),
            Goal::Evaluate => (None, None),
        };
        let batch = (!host.tokens.is_empty())
            .then(|| Batch::new(host, &pipeline.architecture, &self.seams, dropout, pipeline.options.1));
        let (mut tape, mut stream) = (Tape::default(), self.take_input(task).map(Stream::new));
        let gradients = &|slot, contribution| self.add_gradient(slot, contribution);
        let after =
            |layer: usize| section.layers.get(layer).map_or(blocks_of(section.head.as_ref()), |unit| &unit.blocks);

        if let Some(unit) = &section.embedding {
            let (x, saved) = self
                .with_weights(&unit.blocks, after(0), batch.as_ref(), gradients, |pass| unit.module.forward(pass))
                .unzip();
            (stream, tape.embedding) = (x.map(Stream::new), saved);
        }
        for (index, unit) in section.layers.iter().enumerate() {
            let taped = (scale.is_some() && unit.has_backward).then_some(&mut tape.layers);
            stream = self.with_weights(&unit.blocks, after(index + 1), batch.as_ref(), gradients, |pass| {
                forward_layer(unit, pass, stream.expect("a layer has an input"), taped, pipeline.recompute)
            });
        }
        let output = match &section.head {
            None => stream.map(Stream::sum),
            Some(unit) => {
                let run = |pass: &Pass| unit.module.run(pass, stream.expect("the head has an input"), scale);
                // The top layer's backward pass comes next.
                let top = section.layers.last().filter(|top| scale.is_some() && top.has_backward);
                let (sums, grad) =
                    self.with_weights(&unit.blocks, blocks_of(top), batch.as_ref(), gradients, run).unzip();
                sums.into_iter().for_each(|sums| self.sums.accumulate(&sums));
                scale.into_iter().for_each(|_| self.store.borrow_mut().end_pass(&unit.blocks));
                grad.flatten()
            }
        };
        let consumer = pipeline.topology.schedule.consumer(task).unwrap_or(Task { phase: Phase::Backward, ..task });
        self.inputs.extend(output.map(|output| (consumer, output)));
        if scale.is_some() {
            self.tapes.insert((task.stage, task.micro_batch), Tape { batch, ..tape });
        }
    }

    fn backward(&mut self, task: Task) {
        let (section, mut grad) = (self.section(task), self.take_input(task));
        let Tape { batch, embedding, mut layers } =
            self.tapes.remove(&(task.stage, task.micro_batch)).expect("forward came first");
        let mut units = section.layers.iter().rev().filter(|unit| unit.has_backward).peekable();
        while let Some(unit) = units.next() {
            let next = blocks_of(units.peek().copied());
            grad = self.unit_backward(task, unit, [&unit.blocks, next], batch.as_ref(), |pass| {
                let saved = match layers.pop().expect("each layer with a backward pass was taped") {
                    LayerTape::Saved(saved) => *saved,
                    LayerTape::Input(input) => unit.module.forward(pass, Stream::new(input)).1,
                };
                unit.module.backward(pass, saved, &grad?)
            });
        }
        if let Some(unit) = section.embedding.as_ref().filter(|unit| unit.has_backward) {
            // Its backward pass does not read the token table.
            self.unit_backward(task, unit, [&[Block::Input], &[]], batch.as_ref(), |pass| {
                unit.module.backward(pass, embedding?, grad.as_ref()?);
                None
            });
        }
        if let Some(consumer) = self.pipeline.topology.schedule.consumer(task) {
            // The stage before expects a gradient even if it has nothing to train.
            let grad = grad.unwrap_or_else(|| zeros(self.boundary(task), self.pipeline.options));
            self.inputs.insert(consumer, grad);
        }
    }

    /// One unit's backward pass, whose weight gradients are computed at once or put off as the schedule says.
    fn unit_backward<T>(
        &self,
        task: Task,
        unit: &'a Unit<T>,
        [reads, next]: [&[Block]; 2],
        batch: Option<&Batch>,
        work: impl FnOnce(&Pass) -> Option<Tensor>,
    ) -> Option<Tensor> {
        if !self.pipeline.topology.schedule.splits_backward {
            let grad = self.with_weights(
                reads,
                next,
                batch,
                &|slot, contribution| self.add_gradient(slot, contribution),
                work,
            );
            self.store.borrow_mut().end_pass(&unit.blocks);
            return grad.flatten();
        }
        let terms = RefCell::new(Vec::new());
        let grad = self.with_weights(
            reads,
            next,
            batch,
            &|slot, contribution| terms.borrow_mut().push((slot, contribution)),
            work,
        );
        self.put_off.borrow_mut().entry((task.stage, task.micro_batch)).or_default().push((&unit.blocks, terms.take()));
        grad.flatten()
    }

    fn weight_gradients(&mut self, task: Task) {
        for (blocks, terms) in self.put_off.get_mut().remove(&(task.stage, task.micro_batch)).unwrap_or_default() {
            terms.into_iter().for_each(|(slot, contribution)| self.add_gradient(slot, contribution));
            self.store.borrow_mut().end_pass(blocks);
        }
    }
}

fn blocks_of<T>(unit: Option<&Unit<T>>) -> &[Block] {
    unit.map_or(&[], |unit| &unit.blocks)
}

fn forward_layer(
    unit: &Unit<layer::Layer>,
    pass: &Pass,
    stream: Stream,
    tape: Option<&mut Vec<LayerTape>>,
    recompute: Recompute,
) -> Stream {
    match tape {
        None => unit.module.forward(pass, stream).0,
        Some(tape) if recompute == Recompute::Full => {
            let input = stream.sum();
            tape.push(LayerTape::Input(input.shallow_clone()));
            unit.module.forward(pass, Stream::new(input)).0
        }
        Some(tape) => {
            let (stream, saved) = unit.module.forward(pass, stream);
            tape.push(LayerTape::Saved(Box::new(saved)));
            stream
        }
    }
}
