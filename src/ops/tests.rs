//! Checks the references against libtorch's own ops and autograd, and the CPU kernels against the references.

use tch::{Device, Kind, Reduction, Tensor};

use super::Kernels::{self, Reference};
use super::activation::{Activation, Operands};
use super::attention::{Attention, Rows, ScoreDropout};
use super::cases::{self, Inputs, heads_of, relative_error};
use super::convolution::{Convolution, Windows};
use super::delta_rule::{self, Chunks, DeltaRule, Shape};
use super::dropout::Dropout;
use super::expert_activation::{Clamp, ExpertActivation, ExpertBias, Gating};
use super::loss::{Logits, Scores};
use super::norm::{Norm, NormKind};
use super::rope::{Angles, Direction};
use super::routing::{GroupLimit, Routing, Scoring};
use super::segment::{Segment, random_segments};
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
        let norm =
            Norm { kind, eps: 0.1, weight: &(weight.detach() - 1.0), weight_offset: 1.0, bias: Some(&bias.detach()) };
        let (output, saved) = norm.forward(&Reference, &x.detach(), Some(&residual.detach()));
        let grads = norm.backward(&Reference, &saved, &grad, Some(&grad_residual), true);
        assert_close(&output, &want);
        assert_close(&grads.input, &(x.grad() + grad_residual));
        assert_close(&grads.parameters.unwrap(), &Tensor::stack(&[weight.grad(), bias.grad()], 0));
    }
}

#[test]
fn activations_match_autograd() {
    for activation in [Activation::Silu, Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid]
    {
        for is_gated in [false, true] {
            let x = leaf("x", &[5, 14]);
            let operands = |matrix: &Tensor| Operands::side_by_side(matrix, is_gated);
            let grad = backpropagate(&activation.forward(&Reference, &operands(&x)));
            let grad_x = x.empty_like();
            activation.backward(&Reference, &operands(&x.detach()), &grad, &operands(&grad_x));
            assert_close(&grad_x, &x.grad());
        }
    }
}

/// The rows of `tokens` that a segment and its prefixes have.
fn whole_row(tokens: &Tensor, segment: &Segment) -> Tensor {
    Tensor::cat(&Vec::from_iter(segment.path().map(|part| tokens.rows(part))), 0)
}

#[test]
fn a_convolution_matches_libtorchs_on_each_row_alone() {
    let segments = cases::segments(true);
    let x = leaf("x", &[50, 6]);
    let weight = leaf("weight", &[6, 4]);
    let convolve = |segment: &Segment| {
        let row = whole_row(&x, segment);
        let sums = row.tr().conv1d::<Tensor>(&weight.unsqueeze(1), None, 1, 3, 1, 6).tr();
        sums.rows(segment.first_position()..row.row_count()).silu()
    };
    let want = Tensor::cat(&segments.each_ref().map(convolve), 0);
    let grad = backpropagate(&want);
    let convolution = Convolution { windows: &Windows::new(&segments, 4, Device::Cpu), weight: &weight.detach() };
    let grad_x = x.empty_like();
    assert_close(&convolution.forward(&Reference, &x.detach()), &want);
    assert_close(&convolution.backward(&Reference, &x.detach(), &grad, &grad_x), &weight.grad());
    assert_close(&grad_x, &x.grad());
}

#[test]
fn the_delta_rule_matches_autograd_on_each_row_alone() {
    let shape = Shape { key_heads: 2, value_heads: 4, key_dim: 5, value_dim: 3 };
    let segments = cases::recurrent_segments();
    let inputs = cases::delta_inputs(INPUTS, shape, &segments, 1.0);
    let leaves = [&inputs.qkv, &inputs.log_decay, &inputs.beta].map(|input| input.copy().set_requires_grad(true));
    let run_alone = |segment: &Segment| {
        let [qkv, log_decay, beta] = leaves.each_ref().map(|all| whole_row(all, segment));
        let length = qkv.row_count();
        let chunks = &Chunks::new(&[Segment::root(0..length)], Device::Cpu);
        let output = DeltaRule { chunks, shape }.forward(&Reference, &delta_rule::Inputs { qkv, log_decay, beta });
        output.rows(segment.first_position()..length)
    };
    let want = Tensor::cat(&Vec::from_iter(segments.iter().map(run_alone)), 0);
    let grad = backpropagate(&want);
    let rule = DeltaRule { chunks: &Chunks::new(&segments, Device::Cpu), shape };
    assert_close(&rule.forward(&Reference, &inputs), &want);
    let grads = rule.backward(&Reference, &inputs, &grad);
    for (got, leaf) in [grads.qkv, grads.log_decay, grads.beta].iter().zip(&leaves) {
        assert_close(got, &leaf.grad());
    }
}

#[test]
fn the_cpu_delta_rule_matches_its_reference_on_random_rows_and_decays() {
    let mut random = fastrand::Rng::with_seed(12);
    for (case, decay_rate) in [1e-3, 0.1, 1.0, 30.0].repeat(4).into_iter().enumerate() {
        // The first case has a segment of several blocks.
        let segments = match case {
            0 => vec![Segment::root(0..1600), Segment::root(0..1600).child(1600..1650)],
            _ => random_segments(&mut random, 1 + case % 6, 110),
        };
        let key_heads = random.usize(1..3);
        let value_heads = key_heads * random.usize(1..3);
        let shape = Shape { key_heads, value_heads, key_dim: random.usize(4..40), value_dim: random.usize(1..40) };
        let run = |kernels| cases::delta_rule(kernels, INPUTS, shape, &segments, decay_rate);
        for (got, want) in run(&Kernels::Cpu).iter().zip(run(&Reference)) {
            assert!(relative_error(got, &want) < 2e-5, "{shape:?} on {segments:?} at {decay_rate}");
        }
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
    let angles = Angles::new(&positions, &frequencies, 1.5, 8);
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
    check_split_loss(None);
    check_split_loss(Some(1.5));
}

fn check_split_loss(soft_cap: Option<f64>) {
    let logits = leaf("logits", &[9, 23]);
    let targets = Tensor::cat(&[logits.argmax(1, false).rows(0..4), logits.argmin(1, false).rows(4..9)], 0);
    let capped = soft_cap.map_or_else(|| logits.shallow_clone(), |cap| (&logits / cap).tanh() * cap);
    let want = capped.cross_entropy_loss::<Tensor>(&targets, None, Reduction::None, -100, 0.0);
    let weights = leaf("weights", &[9]).detach();
    want.dot(&weights).backward();
    let values = logits.detach().copy();
    let parts = [0..10, 10..11, 11..23].map(|ids| (ids.start, values.columns(ids)));
    let slices = parts.each_ref().map(|(first_id, values)| Logits {
        values,
        buffer: values,
        targets: &targets,
        first_id: *first_id,
        soft_cap,
    });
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
        let row = whole_row(fused, segment);
        let heads = heads_of(&row);
        let length = row.row_count() as i64;
        let visible = Tensor::ones([length, length], (Kind::Bool, Device::Cpu))
            .tril(0)
            .triu(1 - window.map_or(length, |w| w as i64));
        let query = heads.query.transpose(0, 1);
        let key = heads.key.transpose(0, 1);
        let value = heads.value.transpose(0, 1);
        let output = Tensor::scaled_dot_product_attention(&query, &key, &value, Some(visible), 0.0, false, 0.3, true);
        output.transpose(0, 1).rows(segment.first_position()..row.row_count())
    };
    Tensor::cat(&segments.iter().map(attend).collect::<Vec<_>>(), 0)
}

#[test]
fn attention_matches_autograd_across_tiles() {
    for (window, shared) in [(None, false), (Some(7), false), (None, true), (Some(300), true)] {
        let mut segments = cases::segments(shared).to_vec();
        segments.push(if shared { segments[3].child(50..700) } else { Segment::root(50..700) });
        let fused = leaf("fused", &[700, 10, 8]);
        let want = attend_row_by_row(&fused, &segments, window);
        let grad = backpropagate(&want);
        for kernels in [Reference, Kernels::Cpu] {
            let attention =
                Attention { rows: &Rows::new(&segments, Device::Cpu), scale: 0.3, window, dropout: None, sinks: None };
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
    let attention = Attention { rows: &rows, scale: 0.3, window: None, dropout: Some(dropout), sinks: None };
    let saved = attention.forward(&Reference, &heads_of(&fused));
    let grad = backpropagate(&saved.output);
    let grads = fused.empty_like();
    attention.backward(&Reference, &heads_of(&fused.detach()), &saved, &grad, &heads_of(&grads));
    assert_close(&grads, &fused.grad());
    assert!(relative_error(&saved.output, &attend_row_by_row(&fused, &cases::segments(false), None)) > 0.1);
}

#[test]
fn attention_with_sinks_matches_autograd() {
    let fused = leaf("fused", &[9, 10, 8]);
    let sinks = leaf("sinks", &[6]);
    let heads = heads_of(&fused);
    let by_head = |tokens: &Tensor| tokens.transpose(0, 1).repeat_interleave_self_int(6 / tokens.size()[1], 0, None);
    let future = Tensor::full([9, 9], f64::NEG_INFINITY, fused.options()).triu(1);
    let scores = by_head(&heads.query).matmul(&by_head(&heads.key).mt()) * 0.3 + future;
    let probabilities =
        Tensor::cat(&[scores, sinks.view([6, 1, 1]).expand([6, 9, 1], false)], 2).softmax(2, Kind::Float);
    let want = probabilities.narrow(2, 0, 9).matmul(&by_head(&heads.value)).transpose(0, 1);
    let grad = backpropagate(&want);

    let rows = &Rows::new(&cases::segments(false)[..1], Device::Cpu);
    let attention = Attention { rows, scale: 0.3, window: None, dropout: None, sinks: Some(&sinks.detach()) };
    let heads = heads_of(&fused.detach());
    let grads = fused.empty_like();
    let saved = attention.forward(&Reference, &heads);
    attention.backward(&Reference, &heads, &saved, &grad, &heads_of(&grads));
    assert_close(&saved.output, &want);
    assert_close(&grads, &fused.grad());
    assert_close(&attention.sink_gradients(&saved, &grad).sum_dim_intlist(0, false, Kind::Float), &sinks.grad());
}

#[test]
fn the_clamped_expert_activation_matches_autograd() {
    let projected = leaf("projected", &[7, 10]);
    let weights = leaf("weights", &[7]);
    let bias = ExpertBias { values: INPUTS.normal("bias", &[3, 10]), experts: INPUTS.indices(7, 3) };
    let biased = &projected + bias.values.index_select(0, &bias.experts);
    let gate = biased.columns(0..5).clamp_max(1.25);
    let want = (biased.columns(5..10).clamp(-1.25, 1.25) + 1) * &gate * (&gate * 1.75).sigmoid() * weights.unsqueeze(1);
    let grad = backpropagate(&want);

    let gating = Gating { function: Activation::Silu, clamp: Some(Clamp { alpha: 1.75, limit: 1.25 }) };
    let op = ExpertActivation { gating, projected: &projected.detach(), weights: &weights.detach(), bias: Some(bias) };
    let grads = op.backward(&Reference, &grad);
    assert_close(&op.forward(&Reference), &want);
    assert_close(&grads.projected, &projected.grad());
    assert_close(&grads.weights, &weights.grad());
}

#[test]
fn routing_matches_autograd() {
    for scoring in [Scoring::Softmax, Scoring::Sigmoid] {
        for normalises in [false, true] {
            let routing = Routing { scoring, normalises, weight_scale: 2.5, ..Routing::softmax(3) };
            let logits = leaf("logits", &[7, 8]);
            let scores = routing.scores(&logits);
            let chosen = routing.choose(&scores, None);
            let grad = backpropagate(&routing.weights(&scores, &chosen));
            assert_close(&routing.backward(&scores.detach(), &chosen, &grad), &logits.grad());
        }
    }
}

#[test]
fn a_token_chooses_within_the_best_groups_and_with_the_bias() {
    let routing = Routing { group_limit: Some(GroupLimit { groups: 3, kept: 1 }), ..Routing::softmax(1) };
    let scores = Tensor::from_slice2(&[[0.9_f32, 0.0, 0.5, 0.6, 0.3, 0.2]]);
    let bias = Tensor::from_slice(&[0_f32, 0.0, 0.0, 0.0, 0.2, 0.5]);
    let choice = |bias| routing.choose(&scores, bias).int64_value(&[0, 0]);
    assert_eq!([choice(None), choice(Some(&bias))], [3, 5]);
}
