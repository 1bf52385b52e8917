use tch::{Kind, Tensor};

use super::LowRankDropout;
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};
use crate::ops::dropout::Mask;

/// A warp of the forward kernel takes this many tokens. `kernels.cu` has the same constant.
const TOKENS_PER_WARP: usize = 4;
/// A thread goes through this many tokens with its part of A in registers. Longer runs would leave some of a GPU idle.
const GRAD_INPUT_RUN_TOKENS: usize = 16;
/// The same for A's gradient. Each run writes a term of its own, so shorter runs would cost memory and its bandwidth.
pub const GRAD_A_RUN_TOKENS: usize = 64;

#[repr(C)]
struct Arguments {
    x: Strided,
    a: Address,
    low_rank: Address,
    grad_a_terms: Address,
    rows: usize,
    width: usize,
    rank: usize,
    tokens_per_thread: usize,
    mask: Mask,
}

fn prepare<'a>(gpu: &'a dyn Gpu, op: &LowRankDropout, x: &Tensor, low_rank: &Tensor) -> (Launch<'a>, Arguments) {
    let rows = x.row_count();
    let width = x.column_count();
    let rank = op.a.row_count();
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Arguments {
        x: launch.strided(x, rows),
        a: launch.input(op.a, rank * width),
        low_rank: launch.scalars(low_rank, x.kind(), rows * rank),
        grad_a_terms: Address::NULL,
        rows,
        width,
        rank,
        tokens_per_thread: 0,
        mask: Mask::new(&op.dropout, &launch, rows),
    };
    (launch, arguments)
}

pub fn forward(gpu: &dyn Gpu, op: &LowRankDropout, x: &Tensor) -> Tensor {
    let low_rank = empty([x.row_count(), op.a.row_count()], x.options());
    let (launch, arguments) = prepare(gpu, op, x, &low_rank);
    // SAFETY: `Arguments` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("low_rank_forward", Grid::warps(arguments.rows.div_ceil(TOKENS_PER_WARP)), &arguments) };
    low_rank
}

pub fn add_grad_input(gpu: &dyn Gpu, op: &LowRankDropout, grad_low_rank: &Tensor, grad_x: &Tensor) {
    let (launch, mut arguments) = prepare(gpu, op, grad_x, grad_low_rank);
    arguments.tokens_per_thread = GRAD_INPUT_RUN_TOKENS;
    let runs = arguments.rows.div_ceil(GRAD_INPUT_RUN_TOKENS);
    // SAFETY: as in `forward`.
    unsafe { launch.run("low_rank_grad_input", Grid::items(runs * launch.packs()), &arguments) };
}

pub fn grad_a_terms(gpu: &dyn Gpu, op: &LowRankDropout, x: &Tensor, grad_low_rank: &Tensor) -> Tensor {
    let (mut launch, mut arguments) = prepare(gpu, op, x, grad_low_rank);
    arguments.tokens_per_thread = GRAD_A_RUN_TOKENS;
    let runs = super::fused_grad_a_terms(arguments.rows);
    let terms = empty([runs, arguments.rank, arguments.width], (Kind::Float, x.device()));
    arguments.grad_a_terms = launch.floats(&terms, terms.numel());
    // SAFETY: as in `forward`.
    unsafe { launch.run("low_rank_grad_a", Grid::items(runs * launch.packs()), &arguments) };
    terms
}
