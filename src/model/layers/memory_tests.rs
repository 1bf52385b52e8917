//! Holds each module's estimated memory against what it allocates.

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::json;
use tch::{Device, Kind, Tensor};

use super::attention::Attention;
use super::branch::Branch;
use super::delta_net::DeltaNet;
use super::linear::Linear;
use super::mixture::Mixture;
use super::mlp::Mlp;
use super::norm::Norm;
use super::{DecoderLayer, Embedding, Head};
use crate::comm::Group;
use crate::comm::recording::Recorder;
use crate::config::Recompute;
use crate::data::Row;
use crate::device::counting::AllocationCounter;
use crate::device::{Stopwatch, TensorExt, zeros};
use crate::model::batch::{Batch, Tokens};
use crate::model::cost::{Memory, Sizing};
use crate::model::hidden::{Boundary, HiddenStates, SideStates};
use crate::model::params::{Builder, ExpertRank, TensorRank, Unit};
use crate::model::pass::{ExpertContext, PassContext};
use crate::model::spec::BranchSpec;
use crate::model::stage::ParameterStore;
use crate::model::tensor_parallel::TensorParallel;
use crate::model::testing::{PlainStore, lora_on, micro_batch, toy_with};
use crate::model::{ContextParallel, Model, ModelSpec, Tiling};
use crate::ops::Kernels;
use crate::random::Key;

const HIDDEN: usize = 128;
const GEMMA4_WITH_EXPERTS: &str = "gemma4_text with experts";
const QLORA: &str = "QLoRA with trained tokens";
/// Allows for indices, and for the log-sum-exps that only some attention kernels save.
const SLACK_BYTES: usize = 24 << 10;

struct Setup {
    name: String,
    model: Model,
    recompute: Recompute,
    kind: Kind,
    /// False where only the forward pass runs, as in validation.
    has_backward: bool,
    /// The module is the first rank's.
    context_ranks: usize,
    max_tile_tokens: usize,
}

/// How to run a module. The forward pass gets an input, and the backward pass gets the output's gradient.
struct Passes<'a, M, S> {
    forward: &'a dyn Fn(&M, &PassContext, &Tensor) -> (Tensor, S),
    backward: &'a dyn Fn(&M, &PassContext, Tensor, S, Tensor),
    estimated: &'a dyn Fn(&M, &Sizing) -> Memory,
    /// Whether the estimate counts the input and the output's gradient. Otherwise they are the caller's.
    owns_its_ends: bool,
}

fn spec(family: &str, is_pre_norm: bool) -> ModelSpec {
    let sizes = json!({
        "vocab_size": 1000, "hidden_size": HIDDEN, "word_embed_proj_dim": if is_pre_norm { HIDDEN } else { 64 },
        "intermediate_size": 384, "ffn_dim": 512, "num_hidden_layers": 4, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 16, "do_layer_norm_before": is_pre_norm, "n_inner": 512,
        "global_head_dim": 32, "hidden_size_per_layer_input": 32, "linear_key_head_dim": 32,
        "linear_value_head_dim": 32, "full_attention_interval": 2, "num_experts": 16, "num_experts_per_tok": 4,
        "top_k_experts": 4, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 96,
        "enable_moe_block": family == GEMMA4_WITH_EXPERTS, "sliding_window": (family != "olmoe").then_some(20),
    });
    toy_with(if family == GEMMA4_WITH_EXPERTS { "gemma4_text" } else { family }, sizes)
}

fn setups() -> Vec<Setup> {
    let pre_norm =
        ["llama", "qwen3", "opt", "gemma4_text", "qwen3_5_text", "olmo2", "gpt_neox"].map(|family| (family, true));
    setups_of(pre_norm.into_iter().chain([("opt", false)]))
}

fn setups_with_experts() -> Vec<Setup> {
    setups_of(["olmoe", "gpt_oss", "qwen3_5_moe_text", GEMMA4_WITH_EXPERTS].into_iter().map(|family| (family, true)))
}

/// Each family comes with whether its norms precede its branches.
fn setups_of(families: impl Iterator<Item = (&'static str, bool)>) -> Vec<Setup> {
    let mut setups = Vec::new();
    for (family, is_pre_norm) in families {
        let spec = spec(family, is_pre_norm);
        let mut adapters = vec![("full", None), ("LoRA", Some(lora_on(&spec, "all-linear", 0.0)))];
        if ["llama", "opt"].contains(&family) {
            adapters.push(("LoRA with dropout", Some(lora_on(&spec, "all-linear", 0.1))));
            adapters.push(("LoRA on v_proj", Some(lora_on(&spec, "v_proj", 0.0))));
        }
        if ["llama", "olmoe"].contains(&family) {
            let mut with_tokens = spec.clone();
            // The estimate is for the worst case, in which every token of the rows has a trained row.
            with_tokens.base.new_tokens = 0..800;
            adapters.push((QLORA, Some(lora_on(&with_tokens, "all-linear", 0.0))));
        }
        for (training, lora) in adapters {
            let mut spec = spec.clone();
            spec.base.quantizes = training == QLORA;
            for recompute in [Recompute::None, Recompute::Selective, Recompute::Full] {
                for kind in [Kind::Float, Kind::BFloat16] {
                    let name = format!("{family}, pre-norm {is_pre_norm}, {training}, recompute {recompute}, {kind:?}");
                    let model = Model::new(spec.clone(), lora.clone());
                    setups.push(Setup {
                        name,
                        model,
                        recompute,
                        kind,
                        has_backward: true,
                        context_ranks: 1,
                        max_tile_tokens: 1024,
                    });
                }
            }
        }
    }
    setups
}

/// Eight rows of 64 tokens, of which the second halves are labels.
fn rows() -> Vec<Row> {
    let row =
        |first: u32| Row { tokens: (first..first + 65).collect(), mask: (0..65).map(|at| u8::from(at > 32)).collect() };
    (0..8).map(|index| row(100 * index)).collect()
}

/// Side states for the layer at `index`. The planner counts those apart from the modules.
fn side_states(setup: &Setup, index: usize) -> HiddenStates {
    let tokens = micro_batch(&setup.model, &rows()).tokens.len() / setup.context_ranks;
    let boundary = Boundary::below(&setup.model.spec, index, TensorRank::ONLY);
    let shapes = boundary.shapes(tokens, tokens).into_iter();
    boundary.unflatten(shapes.map(|shape| zeros(shape, (setup.kind, Device::Cpu))).collect())
}

/// Builds a module, runs it, and returns how its allocations differ from its estimate.
fn check<M, S>(
    setup: &Setup,
    unit: Unit,
    build: impl Fn(&mut Builder) -> M,
    tokens: Tokens,
    passes: Passes<M, S>,
) -> Vec<String> {
    let mut builder = Builder::new(&setup.model.parameters, TensorRank::ONLY, ExpertRank::ONLY);
    builder.start_at(unit);
    let module = build(&mut builder);
    let store = PlainStore::new(&builder.finish(), setup.kind);
    let host = micro_batch(&setup.model, &rows());
    let dropout = setup.model.has_dropout().then(|| Key::new(0, "dropout"));
    let members = Vec::from_iter(0..setup.context_ranks);
    let group = Group::new(&Recorder::default(), "context", &members, 0, Rc::new(Stopwatch::new(Device::Cpu))).unwrap();
    let context_parallel = ContextParallel { group: (group.size > 1).then_some(&group) };
    let batch = Batch::new(&host, &setup.model.spec, TensorParallel::default(), context_parallel, dropout, Device::Cpu);
    let sizing = Sizing {
        tokens: batch.token_ids.len(),
        labels: batch.labels.len(),
        whole_tokens: host.tokens.len(),
        context_ranks: setup.context_ranks,
        tiling: Tiling { max_tokens: setup.max_tile_tokens },
        prefix_tokens: 0,
        segments: host.segments.len(),
        tensor_ranks: 1,
        is_sequence_parallel: false,
        has_backward: setup.has_backward,
        recompute: setup.recompute,
        kind: setup.kind,
        on_gpu: false,
        uses_references: false,
    };

    let run = |defers: bool| {
        let deferred = RefCell::new(Vec::new());
        let pass = PassContext {
            kernels: &Kernels::Cpu,
            kind: setup.kind,
            tensor_parallel: TensorParallel::default(),
            experts: ExpertContext::default(),
            context_parallel,
            batch: &batch,
            tiling: sizing.tiling,
            tile: None,
            weights: &store.weights,
            gradient_sink: &|id, gradient| {
                if defers { deferred.borrow_mut().push(gradient) } else { store.add_gradient(id, gradient) }
            },
            is_selective: sizing.is_selective(),
        };
        let counter = AllocationCounter::start();
        let mut input = zeros([sizing.count(tokens), HIDDEN], (setup.kind, Device::Cpu));
        let (output, saved) = (passes.forward)(&module, &pass, &input);
        let mut ends = 0;
        if passes.owns_its_ends {
            input = Tensor::new();
        } else {
            ends = sizing.bytes(input.numel() + output.numel(), 1);
        }
        let shape = output.size();
        drop(output);
        let grad = Tensor::zeros(shape, (setup.kind, Device::Cpu));
        let callers = if passes.owns_its_ends { sizing.bytes(grad.numel(), 1) } else { ends };
        let saved_bytes = counter.live() - callers;
        (passes.backward)(&module, &pass, input, saved, grad);
        Memory { saved: saved_bytes, deferred: counter.live(), transient: counter.peak() - ends - saved_bytes }
    };
    let estimated = (passes.estimated)(&module, &sizing);
    // No schedule defers the gradients of a micro-batch that takes several tiles.
    let deferred = if sizing.tokens > setup.max_tile_tokens { estimated.deferred } else { run(true).deferred };
    let measured = Memory { deferred, ..run(false) };

    // A CPU's fp32 copies in half precision are bounded only roughly, and so is a forward pass on its own.
    let max_excess = if setup.kind == Kind::Float && setup.has_backward { 1.25 } else { 2.0 };
    let peak = |memory: Memory| (memory.saved + memory.transient) as f64;
    let holds = estimated.saved.abs_diff(measured.saved) <= SLACK_BYTES
        && estimated.deferred.abs_diff(measured.deferred) <= SLACK_BYTES
        && peak(measured) <= peak(estimated) + SLACK_BYTES as f64
        && peak(estimated) <= max_excess * peak(measured);
    if holds { Vec::new() } else { vec![format!("{}: estimated {estimated:?}, measured {measured:?}", setup.name)] }
}

fn assert_all_hold(check: impl Fn(&Setup) -> Vec<String>) {
    assert_hold_in(setups(), check);
}

fn assert_hold_in(setups: Vec<Setup>, check: impl Fn(&Setup) -> Vec<String>) {
    let wrong: Vec<_> = setups.iter().flat_map(check).collect();
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

fn check_branch<B: Branch>(setup: &Setup, build: impl Fn(&mut Builder) -> B) -> Vec<String> {
    let passes = Passes {
        forward: &|branch: &B, pass, x| branch.forward(pass, x, &mut SideStates::new()),
        backward: &|branch, pass, x, saved, grad| {
            drop(branch.backward(pass, || x.shallow_clone(), saved, &grad, &mut SideStates::new()))
        },
        estimated: &|branch, sizing| branch.memory(sizing),
        owns_its_ends: false,
    };
    check(setup, Unit::Layer(1), build, Tokens::All, passes)
}

#[test]
fn attention_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let spec = setup.model.spec.layers[1].attention().unwrap();
        check_branch(setup, |builder| Attention::new(builder, spec, None, Tokens::All))
    });
}

#[test]
fn a_delta_rule_mixer_allocates_what_it_estimates() {
    let recurrent = setups().into_iter().filter(|setup| setup.model.spec.convolution_taps().is_some());
    assert_hold_in(recurrent.collect(), |setup| {
        let BranchSpec::DeltaNet(spec) = setup.model.spec.layers[2].mixer() else { unreachable!() };
        check_branch(setup, |builder| DeltaNet::new(builder, spec, Tokens::All))
    });
}

#[test]
fn an_mlp_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let BranchSpec::Mlp(spec) = &setup.model.spec.layers[1].sublayers[1].branch else { unreachable!() };
        check_branch(setup, |builder| Mlp::new(builder, spec, Tokens::All))
    });
}

#[test]
fn a_mixture_of_experts_allocates_what_it_estimates() {
    assert_hold_in(setups_with_experts(), |setup| match &setup.model.spec.layers[1].sublayers[1].branch {
        BranchSpec::Mixture(spec) => check_branch(setup, |builder| Mixture::new(builder, spec, 1, Tokens::All)),
        // Its norms save their input, which only a whole layer's check can tell from the caller's.
        _ => check_layer(setup, 1),
    });
}

#[test]
fn a_linear_module_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let mut spec = setup.model.spec.layers[1].attention().unwrap().clone();
        let own = spec.own_keys();
        let projections = Vec::from_iter([own.value.as_ref(), Some(&own.key)].into_iter().flatten());
        let passes = Passes {
            forward: &|linear: &Linear, pass, x| linear.forward(pass, x),
            backward: &|linear, pass, x, saved, grad| drop(linear.backward(pass, || x.shallow_clone(), saved, &grad)),
            // The input's gradient is the caller's too.
            estimated: &|linear, sizing| linear.memory(sizing).plus_transient(sizing.bytes(sizing.tokens, HIDDEN)),
            owns_its_ends: false,
        };
        check(setup, Unit::Layer(1), |builder| Linear::new(builder, &projections, Tokens::All), Tokens::All, passes)
    });
}

#[test]
fn a_norm_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let passes = Passes {
            forward: &|norm: &Norm, pass, x| norm.forward(pass, x, Some(x)),
            backward: &|norm, pass, _x, saved, grad| drop(norm.backward(pass, &saved, &grad, None)),
            estimated: &|norm, sizing| norm.memory(sizing, sizing.tokens),
            owns_its_ends: false,
        };
        let spec = setup.model.spec.layers[1].sublayers[0].first_norm();
        check(setup, Unit::Layer(1), |builder| Norm::new(builder, spec), Tokens::All, passes)
    });
}

fn check_layer(setup: &Setup, index: usize) -> Vec<String> {
    let side = side_states(setup, index);
    let passes = Passes {
        forward: &|layer: &DecoderLayer, pass, x| {
            let input = HiddenStates { residual: x.shallow_clone(), ..side.shallow_clone() };
            let (output, saved) = match setup.recompute {
                Recompute::Full => layer.forward_checkpointed(pass, Some(input), None),
                _ => layer.forward(pass, Some(input)),
            };
            (output.unwrap().summed().residual, saved)
        },
        backward: &|layer, pass, _, saved, grad| drop(layer.backward(pass, saved, Some(HiddenStates::new(grad)))),
        estimated: &|layer, sizing| layer.memory(sizing),
        owns_its_ends: true,
    };
    let build = |builder: &mut Builder| DecoderLayer::new(builder, &setup.model.spec, index);
    check(setup, Unit::Layer(index), build, Tokens::All, passes)
}

#[test]
fn a_layer_allocates_what_it_estimates() {
    // In a hybrid model the first two differ, and the last computes only the labelled tokens after its mixer.
    assert_all_hold(|setup| (1..4).flat_map(|index| check_layer(setup, index)).collect());
    assert_hold_in(setups_with_experts(), |setup| check_layer(setup, 3));
}

#[test]
fn a_layer_allocates_what_it_estimates_in_tiles() {
    let recomputed =
        setups().into_iter().chain(setups_with_experts()).filter(|setup| setup.recompute == Recompute::Full);
    let in_tiles = recomputed.map(|setup| Setup { max_tile_tokens: 64, ..setup });
    assert_hold_in(in_tiles.collect(), |setup| {
        [1, 3].into_iter().flat_map(|index| check_layer(setup, index)).collect()
    });
}

#[test]
fn a_layer_allocates_what_it_estimates_on_a_context_rank() {
    let in_fp32 = || setups().into_iter().filter(|setup| setup.kind == Kind::Float);
    let split =
        [2, 4].into_iter().flat_map(|context_ranks| in_fp32().map(move |setup| Setup { context_ranks, ..setup }));
    // An estimate is for the rank that needs most, which is the first where the heads divide evenly.
    let is_even = |setup: &Setup| setup.model.spec.mixer_heads().all(|heads| heads.query % setup.context_ranks == 0);
    assert_hold_in(split.filter(is_even).collect(), |setup| {
        (1..4).flat_map(|index| check_layer(setup, index)).collect()
    });
}

#[test]
fn a_layer_that_is_only_evaluated_allocates_what_it_estimates() {
    let evaluating =
        setups().into_iter().chain(setups_with_experts()).map(|setup| Setup { has_backward: false, ..setup });
    assert_hold_in(evaluating.collect(), |setup| {
        let side = side_states(setup, 1);
        let passes = Passes {
            forward: &|layer: &DecoderLayer, pass, x| {
                let output = layer
                    .forward_only(pass, Some(HiddenStates { residual: x.shallow_clone(), ..side.shallow_clone() }));
                (output.unwrap().summed().residual, ())
            },
            backward: &|_, _, _, (), _| {},
            estimated: &|layer, sizing| layer.memory(sizing),
            owns_its_ends: true,
        };
        check(setup, Unit::Layer(1), |builder| DecoderLayer::new(builder, &setup.model.spec, 1), Tokens::All, passes)
    });
}

#[test]
fn the_embedding_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let side_grads = side_states(setup, 0);
        let passes = Passes {
            forward: &|embedding: &Embedding, pass, _| {
                let (output, saved) = embedding.forward(pass);
                (output.summed().residual, saved)
            },
            backward: &|embedding, pass, _, saved, grad| {
                embedding.backward(pass, saved, HiddenStates { residual: grad, ..side_grads.shallow_clone() });
            },
            // It has no input, so the one that the check makes is extra.
            estimated: &|embedding, sizing| {
                embedding.memory(sizing).plus_transient(sizing.bytes(sizing.tokens, HIDDEN))
            },
            owns_its_ends: true,
        };
        check(setup, Unit::Embedding, |builder| Embedding::new(builder, &setup.model.spec), Tokens::All, passes)
    });
}

#[test]
fn the_head_allocates_what_it_estimates() {
    assert_all_hold(|setup| {
        let passes = Passes {
            forward: &|head: &Head, pass, x| {
                // A schedule never defers the head's gradients.
                let pass = PassContext { gradient_sink: &|_, _| {}, ..*pass };
                let weights = zeros([x.row_count()], (Kind::Float, Device::Cpu));
                let input = HiddenStates::new(x.shallow_clone());
                let grad = head.run(&pass, input, &mut |scorer| drop(scorer.score_and_backward(&weights)));
                (grad.unwrap().summed().residual, ())
            },
            backward: &|_, _, _, (), _| {},
            estimated: &|head, sizing| head.memory(sizing),
            owns_its_ends: true,
        };
        check(setup, Unit::Output, |builder| Head::new(builder, &setup.model.spec), Tokens::Labelled, passes)
    });
}
