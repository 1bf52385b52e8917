//! The cases. Round sizes reach the CUDA kernels' vector variants; awkward sizes and offset views the scalar ones.

use tch::{Kind, Tensor};

use super::{Case, Inputs, Outcome, compare, relative_error};
use crate::device::{TensorExt, upload, zeros};
use crate::ops::activation::Activation;
use crate::ops::adamw::{AdamW, Buffers};
use crate::ops::attention::{Attention, Heads, Rows, ScoreDropout, Segment};
use crate::ops::dropout::Dropout;
use crate::ops::loss::{Logits, Scores};
use crate::ops::matmul::Addend;
use crate::ops::norm::{Norm, NormKind};
use crate::ops::rope::{Angles, Direction};
use crate::ops::{Kernels, matmul, square_sum};

pub const PRODUCTS: &str = "matrix products";

pub fn table() -> Vec<(String, Case)> {
    let mut cases: Vec<(String, Case)> = Vec::new();
    for (tokens, width) in [(1, 6), (37, 86), (35, 128), (5, 1536), (3, 4104)] {
        let mut add = |op: &str, case: Case| cases.push((format!("{op} {tokens}x{width}"), case));
        add("rms norm", Box::new(move |kernels, inputs| norm(kernels, inputs, NormKind::Rms, tokens, width, 0)));
        add("layer norm", Box::new(move |kernels, inputs| norm(kernels, inputs, NormKind::Layer, tokens, width, 0)));
        for (name, kind) in [("swiglu", Activation::SwiGlu), ("relu", Activation::Relu), ("gelu", Activation::Gelu)] {
            add(name, Box::new(move |kernels, inputs| activation(kernels, inputs, kind, tokens, width)));
        }
        add("dropout", Box::new(move |kernels, inputs| dropout(kernels, inputs, tokens, width)));
        add("loss", Box::new(move |kernels, inputs| loss(kernels, inputs, tokens, width)));
    }
    cases.push((
        "layer norm, unaligned weights".into(),
        Box::new(|kernels, inputs| norm(kernels, inputs, NormKind::Layer, 3, 160, 1)),
    ));
    for head_dim in [6, 64] {
        cases.push((
            format!("rope, head size {head_dim}"),
            Box::new(move |kernels, inputs| rope(kernels, inputs, head_dim)),
        ));
    }
    for (start, length) in [(1, 5), (0, 40_003), (3, 1000)] {
        let mut add = |op: &str, case: Case| cases.push((format!("{op} {length} from {start}"), case));
        add("gradient norm", Box::new(move |kernels, inputs| squares(kernels, inputs, start, length)));
        add("adamw", Box::new(move |kernels, inputs| adamw(kernels, inputs, start, length)));
    }
    let single_tokens = [0, 1, 2].map(|token| Segment { tokens: token..token + 1, prefix: 0..0 });
    let long_rows = [(0..70, 0..0), (70..135, 0..70)].map(|(tokens, prefix)| Segment { tokens, prefix });
    for (name, segments, window, head_dim) in [
        ("causal", segments(false).to_vec(), None, 16),
        ("window", segments(false).to_vec(), Some(7), 16),
        ("prefix", segments(true).to_vec(), None, 16),
        ("window and prefix", segments(true).to_vec(), Some(7), 16),
        ("head size 6", segments(true).to_vec(), None, 6),
        ("rows of one token", single_tokens.to_vec(), None, 16),
        ("long rows, head size 128", long_rows.to_vec(), None, 128),
    ] {
        cases.push((
            format!("attention, {name}"),
            Box::new(move |kernels, inputs| attention(kernels, inputs, &segments, window, head_dim)),
        ));
    }
    cases.push(("attention, dropout".into(), Box::new(attention_dropout)));
    cases
}

fn norm(kernels: &Kernels, inputs: Inputs, kind: NormKind, tokens: i64, width: i64, offset: i64) -> Vec<Tensor> {
    let [x, added, grad, bypass] = ["x", "added", "grad", "bypass"].map(|name| inputs.normal(name, &[tokens, width]));
    let [weight, bias] = ["weight", "bias"].map(|name| inputs.normal(name, &[offset + width]).narrow(0, offset, width));
    let norm = Norm { kind, eps: 1e-2, weight: &weight, bias: (kind == NormKind::Layer).then_some(&bias) };
    let run = |fused: bool| {
        let (output, saved) = norm.forward(kernels, &x, fused.then_some(&added));
        let grads = norm.backward(kernels, &saved, &grad, fused.then_some(&bypass), fused);
        [output, saved.input, saved.moments, grads.input].into_iter().chain(grads.parameters)
    };
    run(true).chain(run(false)).collect()
}

fn activation(kernels: &Kernels, inputs: Inputs, kind: Activation, tokens: i64, width: i64) -> Vec<Tensor> {
    let x = inputs.normal("x", &[tokens, width * kind.inputs() as i64]) * 3;
    vec![kind.forward(kernels, &x), kind.backward(kernels, &x, &inputs.normal("grad", &[tokens, width]))]
}

fn dropout(kernels: &Kernels, inputs: Inputs, tokens: i64, width: i64) -> Vec<Tensor> {
    let dropout =
        Dropout { rate: 0.3, token_keys: &inputs.indices(tokens, 1 << 32), site: u32::MAX - 9, first_column: 5 };
    vec![dropout.apply(kernels, &inputs.normal("x", &[tokens, width]))]
}

fn loss(kernels: &Kernels, inputs: Inputs, tokens: i64, width: i64) -> Vec<Tensor> {
    // The slice is the middle third of the vocabulary, so that targets fall below, in and above it.
    // The clamp makes ties for the largest logit.
    let values = (inputs.normal("logits", &[tokens, width]) * 4).clamp_max(10);
    let targets = inputs.indices(tokens, 3 * width as usize);
    let logits = Logits { values: &values, targets: &targets, first_id: width as usize };
    let summaries = logits.summarise(kernels);
    let weights = inputs.fp32("weights", &[tokens]);
    logits.into_gradient(kernels, &Scores::combine(&summaries.unsqueeze(0), &targets).logsumexp, &weights);
    summaries.unbind(1).into_iter().chain([values]).collect()
}

fn rope(kernels: &Kernels, inputs: Inputs, head_dim: i64) -> Vec<Tensor> {
    let angles = Angles::new(&inputs.indices(19, 5000), &inputs.fp32("frequencies", &[head_dim / 2]), 1.1);
    let rotated = |direction| {
        let fused = inputs.normal("fused", &[19, 5 * head_dim]);
        angles.rotate(kernels, &fused.narrow(1, head_dim, 3 * head_dim), direction);
        fused
    };
    vec![rotated(Direction::Forward), rotated(Direction::Backward)]
}

fn squares(kernels: &Kernels, inputs: Inputs, start: i64, length: i64) -> Vec<Tensor> {
    let total = zeros([1], (Kind::Double, inputs.device)) + 2.0;
    square_sum::add_squares(kernels, &total, &inputs.fp32("grad", &[start + length + 1]).narrow(0, start, length));
    vec![total]
}

fn adamw(kernels: &Kernels, inputs: Inputs, start: i64, length: i64) -> Vec<Tensor> {
    let adamw = AdamW { lr: 0.3, betas: [0.8, 0.95], eps: 0.01, weight_decay: 0.2, step: 3 };
    let [master, grad, mean, root] =
        ["master", "grad", "mean", "root"].map(|name| inputs.fp32(name, &[start + length + 1]));
    let (variance, copy) = (root.square(), master.zeros_like().to_kind(inputs.kind));
    let part = |buffer: &Tensor| buffer.narrow(0, start, length);
    for (grad_scale, copies) in [(0.5, false), (0.7, true), (f32::NAN, true)] {
        let state = Buffers {
            master: part(&master),
            grad: part(&grad),
            mean: part(&mean),
            variance: part(&variance),
            copy: copies.then(|| part(&copy)),
        };
        adamw.update(kernels, state, &upload(&[grad_scale], inputs.device).squeeze());
    }
    vec![master, grad, mean, variance, copy]
}

/// Four rows, of which the middle two follow the first if `shared`.
pub fn segments(shared: bool) -> [Segment; 4] {
    let prefix = if shared { 0..9 } else { 0..0 };
    [(0..9, 0..0), (9..10, prefix.clone()), (10..45, prefix), (45..50, 0..0)]
        .map(|(tokens, prefix)| Segment { tokens, prefix })
}

/// Two KV heads and six query heads, as views of one `[tokens, 10, head_dim]` tensor.
pub fn heads_of(fused: &Tensor) -> Heads {
    Heads { value: fused.columns(0..2), key: fused.columns(2..4), query: fused.columns(4..10) }
}

fn attention(kernels: &Kernels, inputs: Inputs, segments: &[Segment], window: Option<usize>, size: i64) -> Vec<Tensor> {
    let attention = Attention { rows: &Rows::new(segments, inputs.device), window, dropout: None };
    let tokens = segments.iter().map(|segment| segment.tokens.len() as i64).sum();
    let [fused, grads] = ["fused", "stale"].map(|name| inputs.normal(name, &[tokens, 10, size]));
    let (saved, grad) = (attention.forward(kernels, &heads_of(&fused)), inputs.normal("grad", &[tokens, 6, size]));
    attention.backward(kernels, &heads_of(&fused), &saved, &grad, &heads_of(&grads));
    vec![saved.output, grads]
}

/// A kernel may draw masks of its own, so this returns what holds for any.
fn attention_dropout(kernels: &Kernels, inputs: Inputs) -> Vec<Tensor> {
    let (rows, token_keys) = (&Rows::new(&segments(false), inputs.device), &inputs.indices(50, 1 << 32));
    let [heads, grads] = ["fused", "stale"].map(|name| heads_of(&inputs.normal(name, &[50, 10, 16])));
    let at = |site, first_head| {
        let dropout = Some(ScoreDropout { rate: 0.3, token_keys, site, first_head, kernel_seed: 11 });
        Attention { rows, window: None, dropout }
    };
    let saved = at(5, 0).forward(kernels, &heads);
    let changes = [at(6, 0), at(5, 6), at(5, 0)]
        .map(|other| relative_error(&other.forward(kernels, &heads).output, &saved.output) > 0.0);
    at(5, 0).backward(kernels, &heads, &saved, &saved.output, &grads);
    // The output is linear in the values, so this is 1 if the backward pass had the forward pass's mask.
    let inner = |a: &Tensor, b: &Tensor| (a.fp32() * b.fp32()).sum(Kind::Float);
    let ratio = inner(&heads.value, &grads.value) / inner(&saved.output, &saved.output);
    vec![Tensor::from_slice(&changes), ratio.to_kind(inputs.kind)]
}

/// Against fp64. The fp32 totals pass only if no product was rounded to the operands' type, or to TF32.
pub fn products(kernels: &Kernels, inputs: Inputs) -> Outcome {
    let (mut got, mut want) = (Vec::new(), Vec::new());
    for (rows, inner, columns) in [(7, 13, 5), (64, 48, 32)] {
        // Transposed, as in a weight's gradient.
        let (a, b) = (inputs.normal("a", &[inner, rows]).tr(), inputs.normal("b", &[inner, columns]));
        let (bias, start) = (inputs.normal("bias", &[columns]), inputs.normal("start", &[rows, columns]));
        let exact = a.to_kind(Kind::Double).mm(&b.to_kind(Kind::Double));
        let (added, fresh) = (start.fp32().copy(), start.fp32().full_like(f64::NAN));
        matmul::add_product(kernels, &added, &a, &b);
        matmul::set_product(kernels, &fresh, &a, &b);
        got.extend([added, fresh]);
        want.extend([(&exact + start).fp32(), exact.fp32()]);
        // LoRA on none, some and all of a fused matrix's modules, here with the wide product's own operands.
        let (a, halves) = (a.contiguous(), [0..columns as usize / 2, columns as usize / 2..columns as usize]);
        let addends = halves.map(|columns| Addend { a: a.shallow_clone(), b: b.columns(columns.clone()), columns });
        for addends in [&addends[..0], &addends[1..], &addends] {
            let sum = &exact + &bias;
            addends.iter().for_each(|Addend { columns, .. }| {
                sum.columns(columns.clone()).accumulate(&exact.columns(columns.clone()));
            });
            got.push(matmul::product(kernels, &a, &b, Some(&bias), addends));
            want.push(sum.to_kind(inputs.kind));
        }
    }
    compare(PRODUCTS.into(), got, want)
}
