//! The one table that checks every fused kernel against its reference, on awkward sizes and on round ones.

use tch::{Device, Kind, Tensor};

use super::activation::Activation;
use super::adamw::{AdamW, State};
use super::attention::{Attention, Heads, Rows, Segment};
use super::dropout::Dropout;
use super::loss::{Logits, Scores};
use super::norm::{Norm, NormKind};
use super::rope::{Angles, Direction};
use super::{Kernels, square_sum};
use crate::device::{TensorExt, upload, upload_indices, zeros};
use crate::random::Key;

/// Makes the same inputs for a kernel and its reference.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub kind: Kind,
    pub device: Device,
}

impl Inputs {
    pub fn fp32(&self, name: &str, shape: &[i64]) -> Tensor {
        let (key, count) = (Key::new(0, name), shape.iter().product::<i64>() as u64);
        let values: Vec<_> = (0..count).map(|index| key.with(index).normal()).collect();
        upload(&values, self.device).view(shape)
    }

    pub fn normal(&self, name: &str, shape: &[i64]) -> Tensor {
        self.fp32(name, shape).to_kind(self.kind)
    }

    pub fn indices(&self, count: i64, bound: usize) -> Tensor {
        upload_indices((0..count as u64).map(|index| Key::new(0, "indices").with(index).below(bound)), self.device)
    }
}

pub struct Outcome {
    pub name: String,
    /// The largest difference from the reference, over the largest value, in the worst of the case's results.
    pub error: f64,
    pub passed: bool,
}

type Case = Box<dyn Fn(&Kernels, Inputs) -> Vec<Tensor>>;

pub fn check(kernels: &Kernels, inputs: Inputs) -> Vec<Outcome> {
    let outcome = |(name, case): (String, Case)| {
        let results = case(kernels, inputs).into_iter().zip(case(&Kernels::Reference, inputs));
        let (mut error, mut passed) = (0.0, true);
        for (got, want) in results {
            let this_error = relative_error(&got, &want);
            error = std::cmp::max_by(error, this_error, f64::total_cmp);
            passed &= got.kind() == want.kind() && got.size() == want.size() && this_error <= tolerance(want.kind());
        }
        Outcome { name, error, passed }
    };
    table().into_iter().map(outcome).collect()
}

pub fn relative_error(got: &Tensor, want: &Tensor) -> f64 {
    let (got, want) = (got.to_kind(Kind::Double), want.to_kind(Kind::Double));
    ((got - &want).abs().max().double_value(&[]) / want.abs().max().double_value(&[]).max(f64::MIN_POSITIVE)).abs()
}

/// Two units in the last place of a half-precision result; the rounding of long sums in an fp32 one.
fn tolerance(kind: Kind) -> f64 {
    match kind {
        Kind::BFloat16 => 2.0 / 128.0,
        Kind::Half => 2.0 / 1024.0,
        _ => 2e-5,
    }
}

fn table() -> Vec<(String, Case)> {
    let mut cases: Vec<(String, Case)> = Vec::new();
    for (tokens, width) in [(1, 6), (37, 86), (3, 4104)] {
        let mut add = |op: &str, case: Case| cases.push((format!("{op} {tokens}x{width}"), case));
        add("rms norm", Box::new(move |kernels, inputs| norm(kernels, inputs, NormKind::Rms, tokens, width)));
        add("layer norm", Box::new(move |kernels, inputs| norm(kernels, inputs, NormKind::Layer, tokens, width)));
        for (name, kind) in [("swiglu", Activation::SwiGlu), ("relu", Activation::Relu), ("gelu", Activation::Gelu)] {
            add(name, Box::new(move |kernels, inputs| activation(kernels, inputs, kind, tokens, width)));
        }
        add("dropout", Box::new(move |kernels, inputs| dropout(kernels, inputs, tokens, width)));
        add("loss", Box::new(move |kernels, inputs| loss(kernels, inputs, tokens, width)));
    }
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
    for (name, window, shared) in [
        ("causal", None, false),
        ("window", Some(7), false),
        ("prefix", None, true),
        ("window and prefix", Some(7), true),
    ] {
        cases.push((
            format!("attention, {name}"),
            Box::new(move |kernels, inputs| attention(kernels, inputs, window, shared)),
        ));
    }
    cases
}

fn norm(kernels: &Kernels, inputs: Inputs, kind: NormKind, tokens: i64, width: i64) -> Vec<Tensor> {
    let [x, added, grad, bypass] = ["x", "added", "grad", "bypass"].map(|name| inputs.normal(name, &[tokens, width]));
    let [weight, bias] = ["weight", "bias"].map(|name| inputs.normal(name, &[width]));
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
    let (values, targets) = (inputs.normal("logits", &[tokens, width]) * 4, inputs.indices(tokens, 3 * width as usize));
    let logits = Logits { values: &values, targets: &targets, first_id: width as usize };
    let summaries = logits.summarise(kernels);
    logits.into_gradient(kernels, &Scores::combine(&summaries.unsqueeze(0), &targets).log_total, 0.25);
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
        let state = State {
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

fn attention(kernels: &Kernels, inputs: Inputs, window: Option<usize>, shared: bool) -> Vec<Tensor> {
    let attention = Attention { rows: &Rows::new(&segments(shared), inputs.device), window, dropout: None };
    let (fused, grads) = (inputs.normal("fused", &[50, 10, 16]), inputs.normal("stale", &[50, 10, 16]));
    let saved = attention.forward(kernels, &heads_of(&fused));
    attention.backward(kernels, &heads_of(&fused), &saved, &inputs.normal("grad", &[50, 6, 16]), &heads_of(&grads));
    vec![saved.output, grads]
}
