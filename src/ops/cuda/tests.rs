use std::collections::BTreeSet;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::stand_in::{StandIn, kernel_names};
use super::{Grid, SOURCE};
use crate::device::gpu::Capability;
use crate::device::nvrtc::Compiler;
use crate::device::{TensorExt, upload_indices, zeros};
use crate::ops::activation::Activation;
use crate::ops::attention::{Attention, Rows, ScoreDropout};
use crate::ops::cases::{self, Inputs, heads_of, relative_error};
use crate::ops::dropout::Dropout;
use crate::ops::loss::{Logits, Scores};
use crate::ops::norm::{Norm, NormKind};
use crate::ops::rope::{Angles, Direction};
use crate::ops::{Kernels, square_sum};

const H100: Capability = (9, 0);
const HALF: Inputs = Inputs { kind: Kind::Half, device: Device::Cpu };

/// The kernels that `work` launches.
fn reached(capability: Capability, work: impl FnOnce(&Kernels)) -> BTreeSet<String> {
    let gpu = Arc::new(StandIn { capability, skipped: None, reached: Default::default() });
    work(&Kernels::Cuda(gpu.clone()));
    gpu.reached.lock().unwrap().clone()
}

#[test]
fn every_kernel_compiles_for_each_generation() {
    let compiler = Compiler::find().unwrap();
    for capability in [(7, 5), (8, 0), H100] {
        let cubin = compiler.cubin(SOURCE, capability, None).unwrap_or_else(|log| panic!("{log}"));
        let symbols: BTreeSet<_> = cubin.split(|&byte| byte == 0).collect();
        for name in kernel_names() {
            assert!(symbols.contains(name.as_bytes()), "{name} is missing for {capability:?}");
        }
    }
}

#[test]
fn every_variant_matches_its_reference_on_the_host() {
    let reached = reached(H100, |kernels| {
        for kind in [Kind::Float, Kind::BFloat16, Kind::Half] {
            for outcome in cases::check(kernels, Inputs { kind, device: Device::Cpu }) {
                assert!(outcome.passed, "{} in {kind:?} is off by {}", outcome.name, outcome.error);
            }
        }
    });
    let all = kernel_names().into_iter().chain(["flash", "efficient"].map(String::from));
    assert_eq!(reached, all.collect());
}

#[test]
fn attention_takes_a_kernel_only_where_it_is_right() {
    let token_keys = &HALF.indices(50, 1 << 32);
    for (capability, kind, head_dim, window, rate, expected) in [
        (H100, Kind::Half, 256, Some(7), None, Some("flash")),
        (H100, Kind::Half, 8, None, Some(0.2), Some("flash")),
        (H100, Kind::Half, 260, None, None, Some("efficient")),
        ((8, 9), Kind::Half, 200, None, None, Some("efficient")),
        ((7, 5), Kind::Half, 8, None, None, Some("efficient")),
        (H100, Kind::Float, 8, Some(44), None, Some("efficient")),
        (H100, Kind::Float, 8, Some(43), None, None),
        (H100, Kind::Float, 8, None, Some(0.2), None),
    ] {
        let fused = Inputs { kind, ..HALF }.normal("fused", &[50, 10, head_dim]);
        let dropout = rate.map(|rate| ScoreDropout { rate, token_keys, site: 1, first_head: 0, kernel_seed: 0 });
        let attention = Attention { rows: &Rows::new(&cases::segments(true), Device::Cpu), window, dropout };
        let reached = reached(capability, |kernels| {
            let [got, want] =
                [kernels, &Kernels::Reference].map(|kernels| attention.forward(kernels, &heads_of(&fused)));
            assert!(rate.is_some() || relative_error(&got.output, &want.output) < 2e-3);
        });
        assert_eq!(reached.first().map(String::as_str), expected, "{capability:?} {kind:?} {head_dim} {window:?}");
    }
}

#[test]
fn empty_inputs_launch_nothing() {
    let (x, weight, none) = (HALF.normal("x", &[0, 16]), HALF.normal("weight", &[16]), HALF.indices(0, 1));
    let reached = reached(H100, |kernels| {
        let norm = Norm { kind: NormKind::Rms, eps: 0.1, weight: &weight, bias: None };
        let grads = norm.backward(kernels, &norm.forward(kernels, &x, Some(&x)).1, &x, None, true);
        assert!(grads.parameters.unwrap().equal(&zeros([2, 16], (Kind::Float, Device::Cpu))));
        let output = Activation::SwiGlu.forward(kernels, &x);
        assert_eq!(Activation::SwiGlu.backward(kernels, &x, &output).size(), [0, 16]);
        drop(Dropout { rate: 0.1, token_keys: &none, site: 0, first_column: 0 }.apply(kernels, &x));
        Angles::new(&none, &HALF.fp32("frequencies", &[4]), 1.0).rotate(kernels, &x, Direction::Forward);
        let logits = Logits { values: &x, targets: &none, first_id: 0 };
        assert_eq!(logits.summarise(kernels).size(), [0, 4]);
        logits.into_gradient(kernels, &none.fp32(), &none.fp32());
        square_sum::add_squares(kernels, &Tensor::from(0.0), &none.fp32());
        let attention = Attention { rows: &Rows::new(&[], Device::Cpu), window: None, dropout: None };
        let heads = heads_of(&HALF.normal("fused", &[0, 10, 8]));
        let saved = attention.forward(kernels, &heads);
        attention.backward(kernels, &heads, &saved, &saved.output, &heads);
    });
    assert_eq!(reached, BTreeSet::new());
}

/// Loss scaling sees an overflow only if every kernel passes it on.
#[test]
fn overflows_are_not_hidden() {
    reached(H100, |kernels| {
        for bad in [f64::NAN, f64::INFINITY] {
            let (x, targets) = (HALF.normal("x", &[1, 16]), upload_indices([0], Device::Cpu));
            drop(x.columns(3..4).fill_(bad));
            let summaries = Logits { values: &x, targets: &targets, first_id: 0 }.summarise(kernels);
            let (loss, squares) = (Scores::combine(&summaries.unsqueeze(0), &targets).log_probs, Tensor::from(0.0));
            square_sum::add_squares(kernels, &squares, &x.get(0).fp32());
            let activations = [Activation::SwiGlu, Activation::Relu, Activation::Gelu];
            for result in activations.map(|kind| kind.forward(kernels, &x)).into_iter().chain([loss, squares]) {
                assert!(!result.sum(Kind::Double).double_value(&[]).is_finite());
            }
        }
    });
}

#[test]
fn strided_inputs_are_read_right() {
    let x = HALF.normal("x", &[5, 40]).columns(3..35);
    reached(H100, |kernels| {
        let [got, want] = [kernels, &Kernels::Reference].map(|kernels| Activation::Relu.forward(kernels, &x));
        assert!(got.equal(&want));
    });
}

#[test]
fn grids_cover_the_largest_buffers() {
    assert_eq!(Grid::items(10_000_000_001), Grid { blocks: 39_062_501, threads: [256, 1] });
    assert_eq!(Grid::rows(1001, 16), Grid { blocks: 126, threads: [32, 8] });
    assert_eq!(Grid::rows(1001, 192), Grid { blocks: 501, threads: [128, 2] });
}

#[test]
fn the_start_up_check_names_a_bad_kernel_and_the_way_round_it() {
    let with = |skipped| Kernels::Cuda(Arc::new(StandIn { capability: H100, skipped, reached: Default::default() }));
    let error = cases::require(&with(Some("rope_fp16_vector")), HALF).unwrap_err().to_string();
    assert!(error.contains("rope, head size 64") && error.contains("train.kernels = \"reference\""), "{error}");
    for kernels in [Kernels::Cpu, Kernels::Reference] {
        cases::require(&kernels, HALF).unwrap();
    }
}
