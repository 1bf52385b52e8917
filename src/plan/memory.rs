//! A rank's peak memory. Each term mirrors an allocation in `parallel::zero` or a tensor that `model` saves.

use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;
use tch::Device;

use super::Case;
use crate::config::{KernelChoice, Precision, Recompute};
use crate::device::driver;
use crate::model::{Block, Model, Share, head};

const FP32: usize = size_of::<f32>();
/// Measured: the resident part of libtorch's libraries, MPI and the matmul's buffers.
const CPU_PROCESS_BYTES: usize = 140 << 20;
/// What libtorch's CUDA half adds to that, on a machine with an NVIDIA driver.
const CUDA_HALF_BYTES: usize = 290 << 20;
/// cuBLAS's workspaces, which come from the same allocator as the tensors.
const GPU_WORKSPACE_BYTES: usize = 96 << 20;

#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// Weights, gradients and the optimizer's state.
    state: usize,
    /// What backward passes are waiting to use.
    activations: usize,
    /// Gathered buckets, logits, one layer's gradients, and the libraries.
    working: usize,
    /// Beside a GPU: the offloaded optimizer, or else the copy that a save makes.
    pub host: u64,
}

/// The first tensor rank's share, which is the largest.
pub struct Sizes {
    share: Share,
    blocks: BTreeMap<Block, Elements>,
}

#[derive(Clone, Copy, Default)]
pub struct Elements {
    pub frozen: usize,
    pub trained: usize,
}

fn cpu_process_bytes() -> usize {
    CPU_PROCESS_BYTES + driver::version().map_or(0, |_| CUDA_HALF_BYTES)
}

impl Footprint {
    pub fn total(&self) -> u64 {
        (self.state + self.activations + self.working) as u64
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [state, activations, working] =
            [self.state, self.activations, self.working].map(|bytes| ByteSize(bytes as u64));
        write!(
            formatter,
            "{} ({state} of weights and optimizer state, {activations} of activations, {working} of working space)",
            ByteSize(self.total())
        )
    }
}

impl Sizes {
    pub fn new(model: &Model, tensor_ranks: usize) -> Self {
        let (share, mut blocks) = (Share::new(&model.architecture, tensor_ranks, 0), BTreeMap::<_, Elements>::new());
        for slot in model.slots(share.clone()) {
            let Elements { frozen, trained } = blocks.entry(slot.block).or_default();
            *if slot.id.trained { trained } else { frozen } += slot.len();
        }
        Self { share, blocks }
    }

    pub fn of(&self, blocks: impl IntoIterator<Item = Block>) -> Elements {
        blocks.into_iter().filter_map(|block| self.blocks.get(&block)).fold(Elements::default(), |sum, one| Elements {
            frozen: sum.frozen + one.frozen,
            trained: sum.trained + one.trained,
        })
    }
}

impl Case<'_> {
    pub fn element_bytes(&self) -> usize {
        if self.planner.config.train.precision == Precision::Fp32 { FP32 } else { FP32 / 2 }
    }

    /// Of the pipeline rank that needs most. Another may be the one that needs most of its host.
    pub fn footprint(&self) -> Footprint {
        let (ranks, model) = (self.topology.schedule.ranks, self.planner.model);
        let footprints = Vec::from_iter((0..ranks).map(|rank| {
            let layers = self.topology.layers_of(rank, &model.architecture).into_iter().flatten().map(Block::Layer);
            let embedding = if rank == 0 { model.embedding_blocks() } else { Vec::new() };
            let head = if rank + 1 == ranks { model.head_blocks() } else { Vec::new() };
            self.rank_footprint(rank, &Vec::from_iter(layers), &embedding, &head)
        }));
        let host = footprints.iter().map(|footprint| footprint.host).max().unwrap_or(0);
        Footprint { host, ..footprints.into_iter().max_by_key(Footprint::total).unwrap_or_default() }
    }

    fn rank_footprint(&self, rank: usize, layers: &[Block], embedding: &[Block], head: &[Block]) -> Footprint {
        let schedule = self.topology.schedule;
        let blocks = layers.iter().chain(embedding).chain(head.iter().filter(|block| !embedding.contains(block)));
        let state = blocks.clone().map(|&block| self.state_bytes(block)).sum();
        let trained = self.sizes.of(blocks.copied()).trained;
        let libraries = if self.planner.on_gpu { GPU_WORKSPACE_BYTES } else { cpu_process_bytes() };
        let host = if self.planner.trains { self.host_bytes(trained) as u64 } else { 0 };
        if !self.has_backward {
            let gathered =
                self.gathered_bytes(head).max(self.gathered_bytes(embedding)) + 2 * self.gathered_bytes(&layers[..1]);
            return Footprint {
                state,
                activations: self.saved_bytes(),
                working: libraries + gathered + self.logits_bytes(),
                host,
            };
        }

        let in_flight = |rank| schedule.max_in_flight(rank).min(self.peak.micro_batches * schedule.chunks);
        let layers_of = |passes: usize| (passes * layers.len()).div_ceil(schedule.chunks);
        let taped = if self.recompute == Recompute::Full { self.stream_bytes() } else { self.saved_bytes() };
        let put_off = if schedule.splits_backward { self.put_off_bytes() } else { 0 };
        // A rank that puts weight gradients off holds, for each micro-batch, either what it saved or what it put off.
        let activations = layers_of(in_flight(rank) - 1) * taped
            + layers_of(1) * taped.max(put_off)
            + layers_of(in_flight(0) - in_flight(rank)) * put_off;

        // The peak comes in the head, in the top layer's backward pass, or in the embedding's.
        let layer = &layers[..1];
        let redone = if self.recompute == Recompute::Full { self.saved_bytes() } else { 0 };
        let in_head = if head.is_empty() {
            0
        } else {
            self.gathered_bytes(head) + self.gathered_bytes(layer) + self.whole_grad_bytes(head) + self.logits_bytes()
        };
        let reducing = self
            .whole_grad_bytes(layer)
            .max(head.iter().map(|&block| self.whole_grad_bytes(&[block])).max().unwrap_or(0));
        let in_layer =
            2 * self.gathered_bytes(layer) + self.whole_grad_bytes(layer) + reducing + redone + self.layer_grad_bytes();
        let in_embedding = self.gathered_bytes(embedding).max(self.whole_grad_bytes(embedding))
            + self.gathered_bytes(layer).max(self.whole_grad_bytes(layer));
        Footprint {
            state,
            host,
            activations,
            working: libraries + in_head.max(in_layer).max(in_embedding.saturating_sub(layers_of(1) * taped)),
        }
    }

    fn state_bytes(&self, block: Block) -> usize {
        let (Elements { frozen, trained }, element, topology) =
            (self.sizes.of([block]), self.element_bytes(), self.topology);
        let sharded_if = |sharded: bool, bytes: usize| if sharded { bytes / topology.shards } else { bytes };
        if !self.planner.trains {
            return sharded_if(topology.shards_weights(), (frozen + trained) * element);
        }
        let optimizer = match (self.planner.config.optimizer.offload, self.planner.on_gpu) {
            (true, true) => 0,
            (true, false) => self.offloaded_bytes(),
            (false, _) => 2 * FP32 + if element == FP32 { 0 } else { FP32 },
        };
        sharded_if(topology.shards_weights(), (frozen + trained) * element)
            + sharded_if(topology.shards_gradients(), trained * FP32)
            + sharded_if(true, trained * optimizer)
    }

    /// For each parameter: the master weight, the moments, and copies of the gradient and the weight.
    fn offloaded_bytes(&self) -> usize {
        4 * FP32 + self.element_bytes()
    }

    fn host_bytes(&self, trained: usize) -> usize {
        match (self.planner.on_gpu, self.planner.config.optimizer.offload) {
            (false, _) => 0,
            (true, true) => trained * self.offloaded_bytes() / self.topology.shards,
            (true, false) => trained * 3 * FP32 / self.topology.mesh.size.data,
        }
    }

    fn gathered_bytes(&self, blocks: &[Block]) -> usize {
        let Elements { frozen, trained } = self.sizes.of(blocks.iter().copied());
        if self.topology.shards_weights() { (frozen + trained) * self.element_bytes() } else { 0 }
    }

    fn whole_grad_bytes(&self, blocks: &[Block]) -> usize {
        if self.topology.shards_gradients() { self.sizes.of(blocks.iter().copied()).trained * FP32 } else { 0 }
    }

    fn columns_bytes(&self, columns: usize) -> usize {
        self.peak.tokens * columns * self.element_bytes()
    }

    /// One copy of the residual stream.
    fn stream_bytes(&self) -> usize {
        self.columns_bytes(self.planner.model.architecture.hidden)
            / if self.topology.sequence { self.topology.mesh.size.tensor } else { 1 }
    }

    /// The widths of the queries, the keys, the activation's input and its output.
    fn widths(&self) -> [usize; 4] {
        let (share, model) = (&self.sizes.share, &self.planner.model.architecture);
        [
            share.heads.len() * model.head_dim,
            share.kv_heads.len() * model.head_dim,
            share.mlp.len() * model.activation.inputs(),
            share.mlp.len(),
        ]
    }

    /// What a layer's forward pass saves.
    fn saved_bytes(&self) -> usize {
        let ([queries, keys, wide, activated], Model { architecture, lora }) = (self.widths(), self.planner.model);
        let trains = |names: &[&str]| {
            lora.as_ref().is_none_or(|lora| {
                names
                    .iter()
                    .any(|name| lora.modules.contains(&architecture.layer_module(architecture.layers - 1, name)))
            })
        };
        let cheap_if =
            |trained: bool, bytes: usize| if trained && self.recompute != Recompute::Selective { bytes } else { 0 };
        let cheap = cheap_if(true, self.stream_bytes())
            + cheap_if(trains(architecture.names.mlp_inputs), self.stream_bytes())
            + cheap_if(trains(&[architecture.names.mlp_output]), self.columns_bytes(activated));
        let head_norms = if architecture.head_norms { queries + keys } else { 0 };
        let adapters = lora.as_ref().map_or(0, |lora| lora.rank * lora.modules.len() / architecture.layers);
        2 * self.stream_bytes() + self.columns_bytes(2 * (queries + keys) + wide + head_norms + adapters) + cheap
    }

    /// The inputs and output gradients of a layer's four matrices.
    fn put_off_bytes(&self) -> usize {
        let [queries, keys, wide, activated] = self.widths();
        self.columns_bytes(4 * self.planner.model.architecture.hidden + 2 * (queries + keys) + wide + activated)
    }

    /// The gradients that are alive at once in a layer's backward pass.
    fn layer_grad_bytes(&self) -> usize {
        let [queries, keys, wide, activated] = self.widths();
        // A shared prefix's keys and values are copied for each row, with their gradients, which flash attention first
        // computes for each query head.
        let copies = self.peak.prefix_tokens * (4 * keys + 2 * queries) * self.element_bytes();
        (self.columns_bytes(3 * self.planner.model.architecture.hidden + wide + activated) + copies) * self.copies()
    }

    fn logits_bytes(&self) -> usize {
        let labels = self.peak.labels;
        let chunk = labels.min(head::chunk_tokens(if self.planner.on_gpu { Device::Cuda(0) } else { Device::Cpu }));
        let logits = chunk * self.sizes.share.vocabulary.len() * self.copies();
        (logits + 4 * labels * self.planner.model.architecture.hidden) * self.element_bytes()
    }

    /// How many times a tensor's size an op needs. References, and half precision on a CPU, make fp32 copies.
    fn copies(&self) -> usize {
        let widening = FP32 / self.element_bytes();
        match (self.planner.config.train.kernels, self.planner.on_gpu) {
            (KernelChoice::Reference, _) => 1 + 3 * widening,
            (KernelChoice::Fused, false) if widening > 1 => 1 + widening,
            (KernelChoice::Fused, _) => 1,
        }
    }
}
