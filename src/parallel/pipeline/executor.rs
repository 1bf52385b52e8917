//! Runs one rank's list of actions over a step's micro-batches.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::gradients::{DeferredGradients, DeferringStore, ImmediateStore};
use super::schedule::{Action, Phase, Task, Transfer};
use crate::comm::{Message, Pending};
use crate::config::Recompute;
use crate::data::MicroBatch;
use crate::device::offload::HostPool;
use crate::device::{TensorExt, empty, zeros};
use crate::model::{
    Batch, Boundary, ContextParallel, ExpertContext, LabelScorer, ModelSpec, ParameterStore, RouterStats,
    SavedActivations, Stage, StageContext, TensorParallel, Tiling,
};
use crate::ops::Kernels;
use crate::parallel::groups::Groups;
use crate::parallel::topology::Topology;
use crate::parallel::zero::Store;
use crate::random::Key;

/// Without a limit, a rank that only sends would keep every tensor that it sent until the step's end.
pub const MAX_EXCHANGES_IN_FLIGHT: usize = 4;

/// This rank's stages, and how to run them.
pub struct Pipeline {
    pub spec: ModelSpec,
    pub topology: Topology,
    pub groups: Rc<Groups>,
    /// There is more than one only under the interleaved schedule.
    pub stages: Vec<Stage>,
    pub kernels: Kernels,
    /// The type that the run computes in.
    pub kind: Kind,
    pub device: Device,
    pub recompute: Recompute,
    pub tiling: Tiling,
    /// Where the layers' inputs go, if they are offloaded.
    pub host_pool: Option<Rc<HostPool>>,
}

#[derive(Clone, Copy)]
pub enum Mode<'a> {
    /// Leaves in the store the gradient whose backward pass the head's work starts. `dropout` is the step's random key.
    Train {
        dropout: Option<Key>,
        router_stats: Option<&'a RouterStats>,
    },
    Evaluate,
}

/// What the last stage does with each micro-batch's labels.
pub struct HeadWork<'a> {
    /// The length of the fp64 vectors that `run` returns, and that are added up.
    pub sum_count: usize,
    pub run: &'a dyn Fn(&mut LabelScorer) -> Tensor,
}

/// Sends and receives that were started together.
struct Exchange {
    pending: Pending,
    /// The tasks whose inputs it brings.
    feeds: Vec<Task>,
}

/// The state of one call of [`Pipeline::run`].
struct Execution<'a> {
    pipeline: &'a Pipeline,
    head_work: HeadWork<'a>,
    mode: Mode<'a>,
    micro_batches: &'a [MicroBatch],
    store: &'a dyn ParameterStore,
    tensor_parallel: TensorParallel<'a>,
    /// The inputs of tasks that have yet to run, here or on a peer.
    inputs: HashMap<Task, Vec<Tensor>>,
    /// The oldest comes first.
    exchanges: VecDeque<Exchange>,
    /// Keyed by the backward task that will use each.
    saved_activations: HashMap<Task, SavedActivations<'a>>,
    /// Keyed by the task that will compute them.
    deferred: HashMap<Task, DeferredGradients>,
    sums: Tensor,
}

impl Pipeline {
    /// Returns the head's sums over this rank's micro-batches. They are zero on a rank without the head.
    pub fn run(&self, store: &mut Store, micro_batches: &[MicroBatch], head_work: HeadWork, mode: Mode) -> Tensor {
        let is_training = matches!(mode, Mode::Train { .. });
        let mut actions_by_rank = self.topology.schedule.actions(micro_batches.len(), is_training);
        let actions = actions_by_rank.swap_remove(self.topology.mesh.coords.pipeline);
        if is_training {
            let uses: Vec<_> = self.stages.iter().flat_map(Stage::units).collect();
            store.begin_step(&uses, micro_batches.len());
        }
        let store = ImmediateStore { store: RefCell::new(store) };
        let tensor_parallel =
            TensorParallel::new(&self.groups.tensor, self.topology.is_sequence_parallel, self.tiling.max_tokens);
        let mut execution = Execution {
            pipeline: self,
            sums: zeros([head_work.sum_count], (Kind::Double, self.device)),
            head_work,
            mode,
            micro_batches,
            store: &store,
            tensor_parallel,
            inputs: HashMap::new(),
            exchanges: VecDeque::new(),
            saved_activations: HashMap::new(),
            deferred: HashMap::new(),
        };
        for action in actions {
            match action {
                Action::Run(task) => match task.phase {
                    Phase::Forward => execution.forward(task),
                    Phase::Backward => execution.backward(task),
                    Phase::Weights => execution.weight_gradients(task),
                },
                Action::Exchange { sends, receives } => execution.exchange(&sends, &receives),
            }
        }
        execution.wait_for_oldest(execution.exchanges.len());
        execution.sums
    }
}

impl<'a> Execution<'a> {
    fn stage(&self, task: Task) -> &'a Stage {
        &self.pipeline.stages[task.stage / self.pipeline.topology.schedule.ranks]
    }

    fn context_parallel(&self) -> ContextParallel<'a> {
        let group = &*self.pipeline.groups.context;
        ContextParallel { group: (group.size > 1).then_some(group) }
    }

    fn context(&self) -> StageContext<'a> {
        let group = &*self.pipeline.groups.expert;
        let stats = match self.mode {
            Mode::Train { router_stats, .. } => router_stats,
            Mode::Evaluate => None,
        };
        StageContext {
            experts: ExpertContext { group: (group.size > 1).then_some(group), stats, ..ExpertContext::default() },
            kernels: &self.pipeline.kernels,
            kind: self.pipeline.kind,
            tensor_parallel: self.tensor_parallel,
            context_parallel: self.context_parallel(),
            store: self.store,
            recompute: self.pipeline.recompute,
            tiling: self.pipeline.tiling,
            host_pool: self.pipeline.host_pool.as_ref(),
            is_training: matches!(self.mode, Mode::Train { .. }),
        }
    }

    fn forward(&mut self, task: Task) {
        let pipeline = self.pipeline;
        let host = &self.micro_batches[task.micro_batch];
        let dropout = match self.mode {
            Mode::Train { dropout, .. } => dropout,
            Mode::Evaluate => None,
        };
        let batch =
            Batch::new(host, &pipeline.spec, self.tensor_parallel, self.context_parallel(), dropout, pipeline.device);
        let input = self.take_input(task);
        let mut run_head = |scorer: &mut LabelScorer| self.sums.accumulate(&(self.head_work.run)(scorer));
        let (output, activations) = self.stage(task).forward(self.context(), batch, input, &mut run_head);
        if let (Some(consumer), Some(output)) = (pipeline.topology.schedule.consumer(task), output) {
            self.inputs.insert(consumer, output);
        }
        if self.context().is_training {
            self.saved_activations.insert(Task { phase: Phase::Backward, ..task }, activations);
        }
    }

    fn backward(&mut self, task: Task) {
        let schedule = self.pipeline.topology.schedule;
        let grad = self.take_input(task);
        let activations = self.saved_activations.remove(&task).expect("the forward task came first");
        let grad_input = if self.defers_gradients(task) {
            let store = DeferringStore::new(self.store);
            let grad_input =
                self.stage(task).backward(StageContext { store: &store, ..self.context() }, activations, grad);
            self.deferred.insert(Task { phase: Phase::Weights, ..task }, store.finish());
            grad_input
        } else {
            self.stage(task).backward(self.context(), activations, grad)
        };
        if let Some(consumer) = schedule.consumer(task) {
            // The stage before expects a gradient even if it has nothing to train.
            let grad_input =
                grad_input.unwrap_or_else(|| self.boundary_tensors(&self.stage(task).input_boundary, task, zeros));
            self.inputs.insert(consumer, grad_input);
        }
    }

    /// Deferred gradients would keep alive what tiles are there to free. All the ranks that reduce the gradients
    /// together must decide alike, so it is enough that one of them has several tiles.
    fn defers_gradients(&self, task: Task) -> bool {
        let Pipeline { topology, recompute, tiling, .. } = self.pipeline;
        let tiles = tiling.max_count(&self.micro_batches[task.micro_batch], topology.mesh.size.context);
        topology.schedule.splits_backward && !(recompute.repeats_layers() && tiles > 1)
    }

    fn weight_gradients(&mut self, task: Task) {
        if self.defers_gradients(task) {
            self.deferred.remove(&task).expect("the backward task came first").compute_into(self.store);
        }
    }

    /// Allocates the tensors that cross `boundary`, for the micro-batch of `task`.
    fn boundary_tensors(
        &self,
        boundary: &Boundary,
        task: Task,
        allocate: fn([usize; 2], (Kind, Device)) -> Tensor,
    ) -> Vec<Tensor> {
        let tokens = self.context_parallel().own_tokens(self.micro_batches[task.micro_batch].tokens.len()).len();
        let shapes = boundary.shapes(tokens, self.tensor_parallel.local_tokens(tokens).len());
        shapes.into_iter().map(|shape| allocate(shape, (self.pipeline.kind, self.pipeline.device))).collect()
    }

    fn exchange(&mut self, sends: &[Transfer], receives: &[Transfer]) {
        let mut outgoing = Vec::new();
        for send in sends {
            // An empty micro-batch's forward pass has no output.
            if let Some(tensors) = self.inputs.remove(&send.task) {
                outgoing.extend(messages(send.peer, &tensors));
            }
        }
        let mut incoming = Vec::new();
        for receive in receives {
            let stage = self.stage(receive.task);
            let boundary =
                if receive.task.phase == Phase::Forward { &stage.input_boundary } else { &stage.output_boundary };
            let tensors = self.boundary_tensors(boundary, receive.task, empty);
            incoming.extend(messages(receive.peer, &tensors));
            self.inputs.insert(receive.task, tensors);
        }
        self.wait_for_oldest(self.exchanges.len().saturating_sub(MAX_EXCHANGES_IN_FLIGHT));
        if !outgoing.is_empty() || !incoming.is_empty() {
            let pending = self.pipeline.groups.pipeline.exchange(&outgoing, &incoming);
            self.exchanges
                .push_back(Exchange { pending, feeds: receives.iter().map(|receive| receive.task).collect() });
        }
    }

    fn wait_for_oldest(&mut self, count: usize) {
        for exchange in self.exchanges.drain(..count) {
            exchange.pending.wait();
        }
    }

    /// Waits for a task's input if that is on its way. The first task in each direction has no input.
    fn take_input(&mut self, task: Task) -> Option<Vec<Tensor>> {
        if let Some(index) = self.exchanges.iter().position(|exchange| exchange.feeds.contains(&task)) {
            self.wait_for_oldest(index + 1);
        }
        self.inputs.remove(&task)
    }
}

/// Leaves out tensors with no elements. Both ends know when a rank has no tokens, so neither waits for those.
fn messages(peer: usize, tensors: &[Tensor]) -> impl Iterator<Item = Message> {
    tensors
        .iter()
        .filter(|tensor| tensor.numel() > 0)
        .map(move |tensor| Message { peer, tensor: tensor.shallow_clone() })
}
