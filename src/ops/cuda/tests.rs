use std::collections::BTreeSet;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::mock_gpu::{MockGpu, kernel_names};
use super::{Grid, SOURCE};
use crate::device::gpu::Capability;
use crate::device::nvrtc::Compiler;
use crate::device::{TensorExt, upload_indices, zeros};
use crate::ops::activation::{Activation, Operands};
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
fn launched(capability: Capability, work: impl FnOnce(&Kernels)) -> BTreeSet<String> {
    let gpu = Arc::new(MockGpu { capability, broken_kernel: None, launched: Default::default() });
    work(&Kernels::Cuda(gpu.clone()));
    gpu.launched.lock().unwrap().clone()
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
    let launched = launched(H100, |kernels| {
        for kind in [Kind::Float, Kind::BFloat16, Kind::Half] {
            for outcome in cases::check(kernels, Inputs { kind, device: Device::Cpu }) {
                assert!(outcome.passed, "{} in {kind:?} is off by {}", outcome.name, outcome.error);
            }
        }
    });
    let all = kernel_names().into_iter().chain(["flash", "efficient", "grouped"].map(String::from));
    assert_eq!(launched, all.collect());
}

#[test]
fn attention_takes_a_kernel_only_where_it_is_correct() {
    let token_keys = &HALF.indices(50, 1 << 32);
    let chosen = |capability, kind, head_dim, window, dropout_rate: Option<f64>| {
        let fused = Inputs { kind, ..HALF }.normal("fused", &[50, 10, head_dim]);
        let dropout =
            dropout_rate.map(|rate| ScoreDropout { rate, token_keys, site: 1, first_head: 0, kernel_seed: 0 });
        let scale = (head_dim as f64).powf(-0.5);
        let attention =
            Attention { rows: &Rows::new(&cases::segments(true), Device::Cpu), scale, window, dropout, sinks: None };
        let mut launched = launched(capability, |kernels| {
            let got = attention.forward(kernels, &heads_of(&fused));
            let want = attention.forward(&Kernels::Reference, &heads_of(&fused));
            assert!(dropout_rate.is_some() || relative_error(&got.output, &want.output) < 2e-3);
        });
        launched.pop_first()
    };
    assert_eq!(chosen(H100, Kind::Half, 256, Some(7), None).as_deref(), Some("flash"));
    assert_eq!(chosen(H100, Kind::Half, 8, None, Some(0.2)).as_deref(), Some("flash"));
    assert_eq!(chosen(H100, Kind::Half, 260, None, None).as_deref(), Some("efficient"));
    assert_eq!(chosen((8, 9), Kind::Half, 200, None, None).as_deref(), Some("efficient"));
    assert_eq!(chosen((8, 9), Kind::Half, 256, Some(7), None).as_deref(), Some("flash"));
    assert_eq!(chosen((12, 0), Kind::Half, 256, None, Some(0.2)), None);
    assert_eq!(chosen((10, 0), Kind::Half, 200, None, Some(0.2)).as_deref(), Some("flash"));
    assert_eq!(chosen(H100, Kind::Half, 512, None, None).as_deref(), Some("efficient"));
    assert_eq!(chosen((7, 5), Kind::Half, 8, None, None).as_deref(), Some("efficient"));
    assert_eq!(chosen(H100, Kind::Float, 8, Some(45), None).as_deref(), Some("efficient"));
    assert_eq!(chosen(H100, Kind::Float, 8, Some(44), None), None);
    assert_eq!(chosen(H100, Kind::Float, 8, None, Some(0.2)), None);
}

#[test]
fn empty_inputs_launch_nothing() {
    let x = HALF.normal("x", &[0, 16]);
    let weight = HALF.normal("weight", &[16]);
    let none = HALF.indices(0, 1);
    let launched = launched(H100, |kernels| {
        let norm = Norm { kind: NormKind::Rms, eps: 0.1, weight: &weight, weight_offset: 0.0, bias: None };
        let (_, saved) = norm.forward(kernels, &x, Some(&x));
        let grads = norm.backward(kernels, &saved, &x, None, true);
        assert!(grads.parameters.unwrap().equal(&zeros([2, 16], (Kind::Float, Device::Cpu))));
        let operands = Operands::side_by_side(&x, true);
        let output = Activation::Silu.forward(kernels, &operands);
        assert_eq!(output.size(), [0, 8]);
        Activation::Silu.backward(kernels, &operands, &output, &operands);
        drop(Dropout { rate: 0.1, token_keys: &none, site: 0, first_column: 0 }.apply(kernels, &x));
        Angles::new(&none, &HALF.fp32("frequencies", &[4]), 1.0, 8).rotate(kernels, &x, Direction::Forward);
        let logits = Logits { values: &x, buffer: &x, targets: &none, first_id: 0, soft_cap: None };
        assert_eq!(logits.summarise(kernels).size(), [0, 4]);
        logits.into_gradient(kernels, &none.fp32(), &none.fp32());
        square_sum::add_squares(kernels, &Tensor::from(0.0), &[none.fp32()]);
        let attention =
            Attention { rows: &Rows::new(&[], Device::Cpu), scale: 0.3, window: None, dropout: None, sinks: None };
        let heads = heads_of(&HALF.normal("fused", &[0, 10, 8]));
        let saved = attention.forward(kernels, &heads);
        attention.backward(kernels, &heads, &saved, &saved.output, &heads);
    });
    assert_eq!(launched, BTreeSet::new());
}

/// Loss scaling sees an overflow only if every kernel propagates it.
#[test]
fn overflows_are_not_hidden() {
    launched(H100, |kernels| {
        for bad in [f64::NAN, f64::INFINITY] {
            let x = HALF.normal("x", &[1, 16]);
            let targets = upload_indices([0], Device::Cpu);
            drop(x.columns(3..4).fill_(bad));
            let summaries =
                Logits { values: &x, buffer: &x, targets: &targets, first_id: 0, soft_cap: None }.summarise(kernels);
            let loss = Scores::combine(&summaries.unsqueeze(0), &targets).log_probs;
            let squares = Tensor::from(0.0);
            square_sum::add_squares(kernels, &squares, &[x.get(0).fp32()]);
            let activations = [Activation::Silu, Activation::Relu, Activation::Gelu, Activation::GeluTanh];
            let operands = Operands::side_by_side(&x, true);
            for result in activations.map(|kind| kind.forward(kernels, &operands)).into_iter().chain([loss, squares]) {
                assert!(!result.sum(Kind::Double).double_value(&[]).is_finite());
            }
        }
    });
}

#[test]
fn strided_inputs_are_read_correctly() {
    let x = Operands::side_by_side(&HALF.normal("x", &[5, 40]).columns(3..35), false);
    launched(H100, |kernels| {
        let got = Activation::Relu.forward(kernels, &x);
        let want = Activation::Relu.forward(&Kernels::Reference, &x);
        assert!(got.equal(&want));
    });
}

#[test]
fn grids_cover_the_largest_buffers() {
    assert_eq!(Grid::items(10_000_000_001), Grid { blocks: 39_062_501, threads_x: 256, threads_y: 1 });
    assert_eq!(Grid::rows(1001, 16), Grid { blocks: 126, threads_x: 32, threads_y: 8 });
    assert_eq!(Grid::rows(1001, 192), Grid { blocks: 501, threads_x: 128, threads_y: 2 });
}

#[test]
fn the_start_up_check_names_a_bad_kernel_and_a_workaround() {
    let with = |broken_kernel| {
        Kernels::Cuda(Arc::new(MockGpu { capability: H100, broken_kernel, launched: Default::default() }))
    };
    let error = cases::require(&with(Some("rope_fp16_vector")), HALF).unwrap_err().to_string();
    assert!(error.contains("rope, head size 64") && error.contains("train.kernels = \"reference\""), "{error}");
    for kernels in [Kernels::Cpu, Kernels::Reference] {
        cases::require(&kernels, HALF).unwrap();
    }
}
