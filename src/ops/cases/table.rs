//! The cases. Round sizes reach the CUDA kernels' vector variants. Odd sizes and offset views reach the scalar ones.

use tch::{Kind, Tensor};

use super::{Case, Inputs, Outcome, compare, relative_error};
use crate::device::{TensorExt, upload, zeros};
use crate::ops::activation::{Activation, Operands};
use crate::ops::adamw::{AdamW, Buffers};
use crate::ops::attention::{Attention, Heads, Rows, ScoreDropout};
use crate::ops::convolution::{Convolution, Windows};
use crate::ops::delta_rule::{self, Chunks, DeltaRule, Shape};
use crate::ops::dropout::Dropout;
use crate::ops::loss::{Logits, Scores};
use crate::ops::low_rank_dropout::LowRankDropout;
use crate::ops::matmul::Addend;
use crate::ops::norm::{Norm, NormKind};
use crate::ops::rope::{Angles, Direction};
use crate::ops::segment::Segment;
use crate::ops::{Kernels, matmul, square_sum};

pub const PRODUCTS: &str = "matrix products";

pub fn table() -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, width) in [(1, 6), (37, 86), (35, 128), (5, 1536), (3, 4104)] {
        let name = |op: &str| format!("{op} {tokens}x{width}");
        for (op, kind) in [("rms norm", NormKind::Rms), ("layer norm", NormKind::Layer)] {
            cases.push(Case::new(name(op), move |kernels, inputs| norm(kernels, inputs, kind, tokens, width, 0)));
        }
        for (op, kind, is_gated) in [
            ("swiglu", Activation::Silu, true),
            ("relu", Activation::Relu, false),
            ("gelu", Activation::Gelu, false),
            ("geglu", Activation::GeluTanh, true),
            ("sigmoid gate", Activation::Sigmoid, true),
        ] {
            let run = move |kernels: &Kernels, inputs| activation(kernels, inputs, kind, is_gated, tokens, width);
            cases.push(Case::new(name(op), run));
        }
        cases.push(Case::new(name("dropout"), move |kernels, inputs| dropout(kernels, inputs, tokens, width)));
        for (op, soft_cap) in [("loss", None), ("soft-capped loss", Some(6.0))] {
            cases.push(Case::new(name(op), move |kernels, inputs| loss(kernels, inputs, soft_cap, tokens, width)));
        }
    }
    for (tokens, width, rank) in [(131, 24, 5), (6, 1032, 20), (3, 37, 16), (5, 16, 40)] {
        let name = format!("LoRA's dropout {tokens}x{width}, rank {rank}");
        cases.push(Case::new(name, move |kernels, inputs| low_rank_dropout(kernels, inputs, tokens, width, rank)));
    }
    for width in [6, 64] {
        cases.push(Case::new(format!("norm of heads of {width}"), move |kernels, inputs| {
            head_norm(kernels, inputs, width)
        }));
    }
    cases.push(Case::new("layer norm, unaligned weights", |kernels, inputs| {
        norm(kernels, inputs, NormKind::Layer, 3, 160, 1)
    }));
    for head_dim in [6, 64] {
        let name = format!("rope, head size {head_dim}");
        cases.push(Case::new(name, move |kernels, inputs| rope(kernels, inputs, head_dim, head_dim / 2)));
    }
    for head_dim in [18, 64] {
        let name = format!("partial rope, head size {head_dim}");
        cases.push(Case::new(name, move |kernels, inputs| rope(kernels, inputs, head_dim, 8)));
    }
    for width in [6, 64] {
        let name = format!("convolution, width {width}");
        cases.push(Case::new(name, move |kernels, inputs| convolution(kernels, inputs, width)));
    }
    for (shape, decay_rate, segments) in [
        (Shape { key_heads: 2, value_heads: 4, key_dim: 6, value_dim: 5 }, 30.0, segments(false).to_vec()),
        (Shape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 40 }, 0.1, recurrent_segments()),
    ] {
        let name = format!("delta rule, head size {}", shape.key_dim);
        cases.push(Case::new(name, move |kernels, inputs| delta_rule(kernels, inputs, shape, &segments, decay_rate)));
    }
    for (start, length) in [(1, 5), (0, 40_003), (3, 1000)] {
        let name = |op: &str| format!("{op} {length} from {start}");
        cases.push(Case::new(name("gradient norm"), move |kernels, inputs| squares(kernels, inputs, start, length)));
        cases.push(Case::new(name("adamw"), move |kernels, inputs| adamw(kernels, inputs, start, length)));
    }
    let mut add_attention = |name: &str, segments: &[Segment], window: Option<usize>, head_dim: i64| {
        let name = format!("attention, {name}");
        let segments = segments.to_vec();
        cases.push(Case::new(name, move |kernels, inputs| {
            attention(kernels, inputs, &segments, window, head_dim, None)
        }));
    };
    let single_tokens = [0, 1, 2].map(|token| Segment::root(token..token + 1));
    let long_rows = [Segment::root(0..70), Segment::root(0..70).child(70..135)];
    add_attention("causal", &segments(false), None, 16);
    add_attention("window", &segments(false), Some(7), 16);
    add_attention("prefix", &segments(true), None, 16);
    add_attention("window and prefix", &segments(true), Some(7), 16);
    add_attention("head size 6", &segments(true), None, 6);
    add_attention("rows of one token", &single_tokens, None, 16);
    add_attention("long rows, head size 128", &long_rows, None, 128);
    add_attention("window, head size 256", &segments(true), Some(7), 256);
    add_attention("head size 512", &segments(true), None, 512);
    for (name, window) in [("attention, sinks", None), ("attention, window and sinks", Some(7))] {
        cases.push(Case::new(name, move |kernels, inputs| {
            attention(kernels, inputs, &segments(true), window, 16, Some(&(inputs.normal("sinks", &[6]) + 1)))
        }));
    }
    cases.push(Case::new("attention, dropout", attention_dropout));
    cases
}

fn norm(kernels: &Kernels, inputs: Inputs, kind: NormKind, tokens: i64, width: i64, offset: i64) -> Vec<Tensor> {
    let x = inputs.normal("x", &[tokens, width]);
    let residual = inputs.normal("added", &[tokens, width]);
    let grad = inputs.normal("grad", &[tokens, width]);
    let grad_residual = inputs.normal("bypass", &[tokens, width]);
    let weight = inputs.normal("weight", &[offset + width]).narrow(0, offset, width);
    let bias = inputs.normal("bias", &[offset + width]).narrow(0, offset, width);
    let bias = (kind == NormKind::Layer).then_some(&bias);
    let mut results = Vec::new();
    for fused in [true, false] {
        let norm = Norm { kind, eps: 1e-2, weight: &weight, weight_offset: if fused { 0.0 } else { 1.0 }, bias };
        let (output, saved) = norm.forward(kernels, &x, fused.then_some(&residual));
        let grads = norm.backward(kernels, &saved, &grad, fused.then_some(&grad_residual), fused);
        results.extend([output, saved.input, saved.moments, grads.input]);
        if let Some(parameters) = grads.parameters {
            results.push(parameters);
        }
    }
    results
}

fn activation(
    kernels: &Kernels,
    inputs: Inputs,
    kind: Activation,
    is_gated: bool,
    tokens: i64,
    width: i64,
) -> Vec<Tensor> {
    let x = inputs.normal("x", &[tokens, if is_gated { 2 * width } else { width }]) * 3;
    let operands = Operands::side_by_side(&x, is_gated);
    let grads = x.empty_like();
    kind.backward(
        kernels,
        &operands,
        &inputs.normal("grad", &[tokens, width]),
        &Operands::side_by_side(&grads, is_gated),
    );
    vec![kind.forward(kernels, &operands), grads]
}

fn dropout(kernels: &Kernels, inputs: Inputs, tokens: i64, width: i64) -> Vec<Tensor> {
    let dropout =
        Dropout { rate: 0.3, token_keys: &inputs.indices(tokens, 1 << 32), site: u32::MAX - 9, first_column: 5 };
    vec![dropout.apply(kernels, &inputs.normal("x", &[tokens, width]))]
}

fn low_rank_dropout(kernels: &Kernels, inputs: Inputs, tokens: i64, width: i64, rank: i64) -> Vec<Tensor> {
    let dropout = Dropout { rate: 0.5, token_keys: &inputs.indices(tokens, 1 << 32), site: 77, first_column: 5 };
    let op = LowRankDropout { dropout, a: &inputs.normal("a", &[rank, width]) };
    let x = inputs.normal("x", &[tokens, width]);
    let grad_low_rank = inputs.normal("grad", &[tokens, rank]);
    let grad_x = inputs.normal("earlier", &[tokens, width]);
    op.add_grad_input(kernels, &grad_low_rank, &grad_x);
    let grad_a = op.grad_a_terms(kernels, &x, &grad_low_rank).sum_dim_intlist(0, false, Kind::Float);
    vec![op.forward(kernels, &x), grad_x, grad_a]
}

/// Three heads in the middle of a wider matrix, whose other columns must not change.
fn head_norm(kernels: &Kernels, inputs: Inputs, width: i64) -> Vec<Tensor> {
    let weight = &inputs.normal("weight", &[width]);
    let norm = Norm { kind: NormKind::Rms, eps: 1e-5, weight, weight_offset: 1.0, bias: None };
    let [fused, grad] = ["fused", "grad"].map(|name| inputs.normal(name, &[19, 5 * width]));
    let saved = norm.forward_in_place(kernels, &fused.narrow(1, width, 3 * width));
    let parameters = norm.backward_in_place(kernels, &saved, &grad.narrow(1, width, 3 * width), true);
    vec![fused, grad, parameters.expect("it is trained")]
}

fn loss(kernels: &Kernels, inputs: Inputs, soft_cap: Option<f64>, tokens: i64, width: i64) -> Vec<Tensor> {
    // The slice is the middle third of the vocabulary, so that targets fall below, in and above it.
    // The clamp makes ties for the largest logit.
    let buffer =
        Logits::buffer(kernels, [tokens as usize, width as usize], (inputs.kind, inputs.device)).fill_(f64::NAN);
    let values = buffer.narrow(1, 0, width);
    values.assign(&(inputs.normal("logits", &[tokens, width]) * 4).clamp_max(10));
    let targets = inputs.indices(tokens, 3 * width as usize);
    let logits = Logits { values: &values, buffer: &buffer, targets: &targets, first_id: width as usize, soft_cap };
    let summaries = logits.summarise(kernels);
    let weights = inputs.fp32("weights", &[tokens]);
    logits.into_gradient(kernels, &Scores::combine(&summaries.unsqueeze(0), &targets).logsumexp, &weights);
    let mut results = summaries.unbind(1);
    results.push(values);
    results
}

fn rope(kernels: &Kernels, inputs: Inputs, head_dim: i64, pairs: i64) -> Vec<Tensor> {
    let angles = Angles::new(&inputs.indices(19, 5000), &inputs.fp32("frequencies", &[pairs]), 1.1, head_dim as usize);
    let rotated = |direction| {
        let fused = inputs.normal("fused", &[19, 5 * head_dim]);
        angles.rotate(kernels, &fused.narrow(1, head_dim, 3 * head_dim), direction);
        fused
    };
    vec![rotated(Direction::Forward), rotated(Direction::Backward)]
}

fn squares(kernels: &Kernels, inputs: Inputs, start: i64, length: i64) -> Vec<Tensor> {
    let total = zeros([1], (Kind::Double, inputs.device)) + 2.0;
    let values = inputs.fp32("grad", &[start + length + 1]);
    square_sum::add_squares(kernels, &total, &[values.narrow(0, start, length), values.rows(0..0), values.rows(0..3)]);
    vec![total]
}

fn adamw(kernels: &Kernels, inputs: Inputs, start: i64, length: i64) -> Vec<Tensor> {
    let adamw = AdamW { lr: 0.3, beta1: 0.8, beta2: 0.95, eps: 0.01, weight_decay: 0.2, step: 3 };
    let buffer = |name| inputs.fp32(name, &[start + length + 1]);
    let master = buffer("master");
    let grad = buffer("grad");
    let exp_avg = buffer("mean");
    let exp_avg_sq = buffer("root").square();
    let copy = master.zeros_like().to_kind(inputs.kind);
    for (grad_factor, copies) in [(0.5, false), (0.7, true), (f32::NAN, true)] {
        // The last element belongs to no part, and must not change.
        let parts =
            [(start, length - 2, true), (start + length - 2, 2, false)].map(|(start, length, has_weight_decay)| {
                let part = |buffer: &Tensor| buffer.narrow(0, start, length);
                Buffers {
                    master: part(&master),
                    grad: part(&grad),
                    exp_avg: part(&exp_avg),
                    exp_avg_sq: part(&exp_avg_sq),
                    copy: copies.then(|| part(&copy)),
                    has_weight_decay,
                }
            });
        adamw.update(kernels, parts.into(), &upload(&[grad_factor], inputs.device).squeeze());
    }
    vec![master, grad, exp_avg, exp_avg_sq, copy]
}

/// Four segments. If `shared` is set, the second continues the first, and the third the second.
pub fn segments(shared: bool) -> [Segment; 4] {
    let after = |prefix: &Segment, tokens| if shared { prefix.child(tokens) } else { Segment::root(tokens) };
    let first = Segment::root(0..9);
    let second = after(&first, 9..10);
    let third = after(&second, 10..45);
    [first, second, third, Segment::root(45..50)]
}

/// Rows of several chunks: one alone, and then three that share a prefix, of which two share more.
pub fn recurrent_segments() -> Vec<Segment> {
    let system = Segment::root(3..73);
    let prompt = system.child(73..74);
    let rows = [prompt.child(74..76), prompt.child(76..142), system.child(142..145)];
    [Segment::root(0..3), system, prompt].into_iter().chain(rows).collect()
}

fn convolution(kernels: &Kernels, inputs: Inputs, width: i64) -> Vec<Tensor> {
    let windows = &Windows::new(&recurrent_segments(), 4, inputs.device);
    let convolution = Convolution { windows, weight: &inputs.normal("weight", &[width, 4]) };
    let x = inputs.normal("x", &[145, 2 * width]).narrow(1, width, width);
    let grads = inputs.normal("stale", &[145, 2 * width]);
    let grad_weight =
        convolution.backward(kernels, &x, &inputs.normal("grad", &[145, width]), &grads.narrow(1, 0, width));
    vec![convolution.forward(kernels, &x), grads, grad_weight]
}

/// `decay_rate` is about the mean of `-log_decay`.
pub fn delta_inputs(inputs: Inputs, shape: Shape, segments: &[Segment], decay_rate: f64) -> delta_rule::Inputs {
    let tokens = segments.iter().map(|segment| segment.tokens.len() as i64).sum();
    let gates = [tokens, shape.value_heads as i64];
    delta_rule::Inputs {
        qkv: inputs.normal("qkv", &[tokens, shape.qkv_width() as i64]),
        log_decay: inputs.fp32("decay", &gates).square() * -decay_rate,
        beta: inputs.fp32("beta", &gates).sigmoid(),
    }
}

pub fn delta_rule(
    kernels: &Kernels,
    inputs: Inputs,
    shape: Shape,
    segments: &[Segment],
    decay_rate: f64,
) -> Vec<Tensor> {
    let rule = DeltaRule { chunks: &Chunks::new(segments, inputs.device), shape };
    let operands = delta_inputs(inputs, shape, segments, decay_rate);
    let output = rule.forward(kernels, &operands);
    let grads = rule.backward(kernels, &operands, &inputs.normal("grad", &output.size()));
    // The queries' and keys' gradients are compared on their own, since the values' may be much larger.
    let queries_and_keys = grads.qkv.columns(0..shape.qkv_width() - shape.value_width());
    vec![output, queries_and_keys, grads.qkv, grads.log_decay, grads.beta]
}

/// Two KV heads and six query heads, as views of one `[tokens, 10, head_dim]` tensor.
pub fn heads_of(fused: &Tensor) -> Heads {
    Heads { value: fused.columns(0..2), key: fused.columns(2..4), query: fused.columns(4..10) }
}

fn attention(
    kernels: &Kernels,
    inputs: Inputs,
    segments: &[Segment],
    window: Option<usize>,
    head_dim: i64,
    sinks: Option<&Tensor>,
) -> Vec<Tensor> {
    let scale = 0.8 / (head_dim as f64).sqrt();
    let attention = Attention { rows: &Rows::new(segments, inputs.device), scale, window, dropout: None, sinks };
    let tokens = segments.iter().map(|segment| segment.tokens.len() as i64).sum();
    let fused = inputs.normal("fused", &[tokens, 10, head_dim]);
    let grads = inputs.normal("stale", &[tokens, 10, head_dim]);
    let saved = attention.forward(kernels, &heads_of(&fused));
    let grad = inputs.normal("grad", &[tokens, 6, head_dim]);
    attention.backward(kernels, &heads_of(&fused), &saved, &grad, &heads_of(&grads));
    let mut results = vec![saved.output.shallow_clone(), grads];
    if sinks.is_some() {
        results.push(attention.sink_gradients(&saved, &grad).to_kind(inputs.kind));
    }
    results
}

/// A kernel may draw masks of its own, so this returns only properties that hold for any mask.
fn attention_dropout(kernels: &Kernels, inputs: Inputs) -> Vec<Tensor> {
    let rows = &Rows::new(&segments(false), inputs.device);
    let token_keys = &inputs.indices(50, 1 << 32);
    let heads = heads_of(&inputs.normal("fused", &[50, 10, 16]));
    let grads = heads_of(&inputs.normal("stale", &[50, 10, 16]));
    let with_dropout = |site, first_head| {
        let dropout = Some(ScoreDropout { rate: 0.3, token_keys, site, first_head, kernel_seed: 11 });
        Attention { rows, scale: 0.25, window: None, dropout, sinks: None }
    };
    let saved = with_dropout(5, 0).forward(kernels, &heads);
    let changes = [with_dropout(6, 0), with_dropout(5, 6), with_dropout(5, 0)]
        .map(|other| relative_error(&other.forward(kernels, &heads).output, &saved.output) > 0.0);
    with_dropout(5, 0).backward(kernels, &heads, &saved, &saved.output, &grads);
    // The output is linear in the values, so this is 1 if the backward pass had the forward pass's mask.
    let inner = |a: &Tensor, b: &Tensor| (a.fp32() * b.fp32()).sum(Kind::Float);
    let ratio = inner(&heads.value, &grads.value) / inner(&saved.output, &saved.output);
    vec![Tensor::from_slice(&changes), ratio.to_kind(inputs.kind)]
}

/// Checks matrix products against fp64. The fp32 results pass only if no product was rounded to the operands' type,
/// or to TF32.
pub fn products(kernels: &Kernels, inputs: Inputs) -> Outcome {
    let mut got = Vec::new();
    let mut want = Vec::new();
    for (rows, inner, columns) in [(7, 13, 5), (64, 48, 32)] {
        // `a` is transposed, as in a weight's gradient.
        let a = inputs.normal("a", &[inner, rows]).tr();
        let b = inputs.normal("b", &[inner, columns]);
        let bias = inputs.normal("bias", &[columns]);
        let start = inputs.normal("start", &[rows, columns]);
        let exact = a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double));
        let added = start.fp32().copy();
        let fresh = start.fp32().full_like(f64::NAN);
        matmul::add_product(kernels, &added, &a, &b);
        matmul::set_product(kernels, &fresh, &a, &b);
        got.extend([added, fresh]);
        want.extend([(&exact + start).fp32(), exact.fp32()]);
        // These stand for LoRA on none, some and all of a fused matrix's modules. They reuse the main operands.
        let a = a.contiguous();
        let halves = [0..columns as usize / 2, columns as usize / 2..columns as usize];
        let addends = halves.map(|columns| Addend { a: a.shallow_clone(), b: b.columns(columns.clone()), columns });
        for addends in [&addends[..0], &addends[1..], &addends] {
            let sum = &exact + &bias;
            for Addend { columns, .. } in addends {
                sum.columns(columns.clone()).accumulate(&exact.columns(columns.clone()));
            }
            got.push(matmul::product(kernels, &a, &b, Some(&bias), addends));
            want.push(sum.to_kind(inputs.kind));
        }
    }
    compare(PRODUCTS.into(), got, want)
}
