//! Checks the references against libtorch's own ops and autograd, and the CPU kernels against the references.

use tch::{Device, Kind, Reduction, Tensor};

use super::Kernels::{self, Reference};
use super::activation::Activation;
use super::attention::{Attention, Rows, ScoreDropout, Segment};
use super::cases::{self, Inputs, heads_of, relative_error};
use super::dropout::Dropout;
use super::loss::{Logits, Scores};
use super::norm::{Norm, NormKind};
use super::rope::{Angles, Direction};
use crate::device::TensorExt;

const INPUTS: Inputs = Inputs { kind: Kind::Float, device: Device::Cpu };

fn leaf(name: &str, shape: &[i64]) -> Tensor {
    INPUTS.normal(name, shape).set_requires_grad(true)
}

#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) {
    assert_eq!(got.size(), want.size());
    assert!(relative_error(got, want) < 1e-5, "off by {}", relative_error(got, want));
}

/// Runs autograd from a random gradient, and returns that gradient.
fn backpropagate(output: &Tensor) -> Tensor {
    let grad = INPUTS.normal("grad", &output.size());
    (output * &grad).sum(Kind::Float).backward();
    grad
}

#[test]
fn cpu_kernels_match_their_references() {
    for kind in [Kind::Float, Kind::BFloat16, Kind::Half] {
        for outcome in cases::check(&Kernels::Cpu, Inputs { kind, device: Device::Cpu }) {
            assert!(outcome.passed, "{} in {kind:?} is off by {}", outcome.name, outcome.error);
        }
    }
}

#[test]
fn norms_match_autograd() {
    for kind in [NormKind::Rms, NormKind::Layer] {
        let x = leaf("x", &[5, 14]);
        let residual = leaf("added", &[5, 14]);
        let weight = leaf("w", &[14]);
        let bias = leaf("b", &[14]);
        let sum = &x + &residual;
        let grad_residual = INPUTS.normal("bypass", &[5, 14]);
        let want = match kind {
            NormKind::Rms => sum.rms_norm([14], Some(&weight), 0.1) + &bias,
            NormKind::Layer => sum.layer_norm([14], Some(&weight), Some(&bias), 0.1, false),
        };
        let grad = backpropagate(&want);
        let norm = Norm { kind, eps: 0.1, weight: &weight.detach(), bias: Some(&bias.detach()) };
        let (output, saved) = norm.forward(&Reference, &x.detach(), Some(&residual.detach()));
        let grads = norm.backward(&Reference, &saved, &grad, Some(&grad_residual), true);
        assert_close(&output, &want);
        assert_close(&grads.input, &(x.grad() + grad_residual));
        assert_close(&grads.parameters.unwrap(), &Tensor::stack(&[weight.grad(), bias.grad()], 0));
    }
}

#[test]
fn activations_match_autograd() {
    for activation in [Activation::SwiGlu, Activation::Relu, Activation::Gelu] {
        let x = leaf("x", &[5, 14]);
        let grad = backpropagate(&activation.forward(&Reference, &x));
        assert_close(&activation.backward(&Reference, &x.detach(), &grad), &x.grad());
    }
}

#[test]
fn rope_matches_autograd_on_complex_products() {
    let x = leaf("x", &[5, 3, 2, 4]);
    let positions = INPUTS.indices(5, 50);
    let frequencies = INPUTS.normal("f", &[4]);
    let radians = positions.fp32().outer(&frequencies).unsqueeze(1);
    let rotated = Tensor::complex(&x.select(2, 0), &x.select(2, 1)) * Tensor::polar(&radians.full_like(1.5), &radians);
    let want = Tensor::stack(&[rotated.real(), rotated.imag()], 2).flatten(1, 3);
    let grad = backpropagate(&want).copy();
    let output = x.detach().copy().flatten(1, 3);
    let angles = Angles::new(&positions, &frequencies, 1.5);
    angles.rotate(&Reference, &output, Direction::Forward);
    angles.rotate(&Reference, &grad, Direction::Backward);
    assert_close(&output, &want);
    assert_close(&grad, &x.grad().flatten(1, 3));
}

#[test]
fn dropout_keeps_the_mean_and_ignores_the_column_split() {
    let token_keys = &INPUTS.indices(300, 1 << 32);
    let ones = Tensor::ones([300, 200], (Kind::Float, Device::Cpu));
    let from = |site, first_column| Dropout { rate: 0.25, token_keys, site, first_column };
    let whole = from(1, 0).apply(&Reference, &ones);
    assert!((whole.mean(Kind::Double).double_value(&[]) - 1.0).abs() < 0.01);
    assert!((whole.eq(0).fp32().mean(Kind::Double).double_value(&[]) - 0.25).abs() < 0.01);
    assert!(from(1, 70).apply(&Reference, &ones.columns(70..200)).equal(&whole.columns(70..200)));
    let elsewhere = from(1 << 20, 0).apply(&Reference, &ones);
    assert!(((whole * elsewhere).mean(Kind::Double).double_value(&[]) - 1.0).abs() < 0.02, "sites are correlated");
}

#[test]
fn a_split_loss_matches_autograd() {
    let logits = leaf("logits", &[9, 23]);
    let targets = Tensor::cat(&[logits.argmax(1, false).rows(0..4), logits.argmin(1, false).rows(4..9)], 0);
    let want = logits.cross_entropy_loss::<Tensor>(&targets, None, Reduction::None, -100, 0.0);
    let weights = leaf("weights", &[9]).detach();
    want.dot(&weights).backward();
    let values = logits.detach().copy();
    let parts = [0..10, 10..11, 11..23].map(|ids| (ids.start, values.columns(ids)));
    let slices = parts.each_ref().map(|(first_id, values)| Logits { values, targets: &targets, first_id: *first_id });
    let summaries = slices.each_ref().map(|slice| slice.summarise(&Reference));
    let scores = Scores::combine(&Tensor::stack(&summaries, 0), &targets);
    for slice in slices {
        slice.into_gradient(&Reference, &scores.logsumexp, &weights);
    }
    assert_close(&-scores.log_probs, &want);
    assert_eq!(Vec::<bool>::try_from(scores.is_correct).unwrap(), Vec::from_iter((0..9).map(|token| token < 4)));
    assert_close(&values, &logits.grad());
}

/// Runs libtorch's attention on each segment alone, with its prefix in front.
fn attend_row_by_row(fused: &Tensor, segments: &[Segment], window: Option<usize>) -> Tensor {
    let attend = |segment: &Segment| {
        let row = Tensor::cat(&[fused.rows(segment.prefix.clone()), fused.rows(segment.tokens.clone())], 0);
        let heads = heads_of(&row);
        let length = row.row_count() as i64;
        let visible = Tensor::ones([length, length], (Kind::Bool, Device::Cpu))
            .tril(0)
            .triu(1 - window.map_or(length, |w| w as i64));
        let query = heads.query.transpose(0, 1);
        let key = heads.key.transpose(0, 1);
        let value = heads.value.transpose(0, 1);
        let output = Tensor::scaled_dot_product_attention(&query, &key, &value, Some(visible), 0.0, false, None, true);
        output.transpose(0, 1).rows(segment.prefix.len()..row.row_count())
    };
    Tensor::cat(&segments.iter().map(attend).collect::<Vec<_>>(), 0)
}

#[test]
fn attention_matches_autograd_across_tiles() {
    for (window, shared) in [(None, false), (Some(7), false), (None, true), (Some(300), true)] {
        let mut segments = cases::segments(shared).to_vec();
        segments.push(Segment { tokens: 50..700, prefix: if shared { 45..50 } else { 0..0 } });
        let fused = leaf("fused", &[700, 10, 8]);
        let want = attend_row_by_row(&fused, &segments, window);
        let grad = backpropagate(&want);
        for kernels in [Reference, Kernels::Cpu] {
            let attention = Attention { rows: &Rows::new(&segments, Device::Cpu), window, dropout: None };
            let heads = heads_of(&fused.detach());
            let grads = fused.empty_like();
            let saved = attention.forward(&kernels, &heads);
            attention.backward(&kernels, &heads, &saved, &grad, &heads_of(&grads));
            assert_close(&saved.output, &want);
            assert_close(&grads, &fused.grad());
        }
    }
}

#[test]
fn attention_with_dropout_matches_autograd() {
    let fused = leaf("fused", &[50, 10, 8]);
    let rows = Rows::new(&cases::segments(false), Device::Cpu);
    let dropout =
        ScoreDropout { rate: 0.4, token_keys: &INPUTS.indices(50, 1 << 32), site: 3, first_head: 2, kernel_seed: 0 };
    let attention = Attention { rows: &rows, window: None, dropout: Some(dropout) };
    let saved = attention.forward(&Reference, &heads_of(&fused));
    let grad = backpropagate(&saved.output);
    let grads = fused.empty_like();
    attention.backward(&Reference, &heads_of(&fused.detach()), &saved, &grad, &heads_of(&grads));
    assert_close(&grads, &fused.grad());
    assert!(relative_error(&saved.output, &attend_row_by_row(&fused, &cases::segments(false), None)) > 0.1);
}
