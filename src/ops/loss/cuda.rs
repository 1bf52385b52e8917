use tch::{Kind, Tensor};

use super::{Logits, SUMMARY_WIDTH};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};

#[repr(C)]
struct Loss {
    logits: Strided,
    targets: Address,
    per_row: Address,
    weights: Address,
    rows: usize,
    width: usize,
    vocabulary: usize,
    first_id: usize,
    /// It is 0 where there is none.
    soft_cap: f32,
}

/// `per_row` has `count` values for each row.
fn prepare<'a>(
    gpu: &'a dyn Gpu,
    logits: &Logits,
    per_row: &Tensor,
    count: usize,
    weights: Option<&Tensor>,
) -> (Launch<'a>, Loss) {
    let rows = logits.values.row_count();
    let width = logits.buffer.column_count();
    let vocabulary = logits.values.column_count();
    let mut launch = Launch::new(gpu, logits.values.kind(), width);
    let values = launch.strided(logits.buffer, rows);
    let targets = launch.scalars(logits.targets, Kind::Int64, rows);
    let per_row = launch.scalars(per_row, Kind::Float, rows * count);
    let weights = weights.map_or(Address::NULL, |weights| launch.scalars(weights, Kind::Float, rows));
    let soft_cap = logits.soft_cap.unwrap_or(0.0) as f32;
    (
        launch,
        Loss {
            logits: values,
            targets,
            per_row,
            weights,
            rows,
            width,
            vocabulary,
            first_id: logits.first_id,
            soft_cap,
        },
    )
}

pub fn summarise(gpu: &dyn Gpu, logits: &Logits) -> Tensor {
    let summaries = empty([logits.values.row_count(), SUMMARY_WIDTH], (Kind::Float, logits.values.device()));
    let (launch, arguments) = prepare(gpu, logits, &summaries, SUMMARY_WIDTH, None);
    // SAFETY: `Loss` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("loss_summary", Grid::rows(arguments.rows, launch.packs()), &arguments) };
    summaries
}

pub fn into_gradient(gpu: &dyn Gpu, logits: &Logits, logsumexp: &Tensor, weights: &Tensor) {
    let (launch, arguments) = prepare(gpu, logits, logsumexp, 1, Some(weights));
    // SAFETY: as in `summarise`.
    unsafe { launch.run("loss_gradient", Grid::items(arguments.rows * launch.packs()), &arguments) };
}
