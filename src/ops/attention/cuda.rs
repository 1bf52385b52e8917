//! Chooses among libtorch's CUDA attention kernels, and gives the heads the form that it needs.

use tch::{Kind, Tensor};

use super::{Attention, Heads, Saved, reference};
use crate::device::TensorExt;
use crate::device::attention::{Call, Kernel};
use crate::device::gpu::AMPERE;
use crate::ops::cuda::Gpu;

/// Both kernels take heads whose size is a multiple of this. Zeros added to a head change no score.
const HEAD_MULTIPLE: i64 = 8;
/// The kernels have a layer of blocks for each row, and CUDA allows this many.
const MAX_ROWS: usize = 65_535;

/// None where only the reference gives the right result, or there is nothing to compute.
fn choose(gpu: &dyn Gpu, attention: &Attention, query: &Tensor) -> Option<Kernel> {
    let (rows, dropout) = (&attention.rows.boundaries, attention.dropout.as_ref());
    if query.numel() == 0 || rows.queries.numel() - 1 > MAX_ROWS {
        return None;
    }
    let window = attention.window.filter(|&window| window < rows.most_keys);
    // Flash's backward pass on larger heads needs the shared memory of an A100 or an H100.
    let largest_head = if matches!(gpu.capability(), (8 | 9, 0)) { 256 } else { 192 };
    if gpu.capability() >= AMPERE && query.kind() != Kind::Float && query.size()[2] <= largest_head {
        return Some(Kernel::Flash {
            earlier_keys: window.map_or(-1, |window| window as i64 - 1),
            dropout: dropout.map_or(0.0, |dropout| dropout.rate),
            seed: dropout
                .map_or(0, |dropout| u64::from(dropout.site ^ dropout.kernel_seed) << 32 | dropout.first_head as u64),
        });
    }
    // PyTorch itself never gives this kernel a window, and its backward pass misplaces one after a prefix. Dropout
    // is left to the reference too, so that an fp32 run has the masks that it has on a CPU.
    (window.is_none() && dropout.is_none()).then_some(Kernel::Efficient)
}

/// The heads themselves if the kernels can read them, else a padded copy.
fn padded(heads: &Tensor) -> Tensor {
    let missing = (-heads.size()[2]).rem_euclid(HEAD_MULTIPLE);
    let (stride, address) = (heads.stride(), heads.data_ptr().addr());
    let aligned =
        stride[2] == 1 && stride[..2].iter().all(|step| step % HEAD_MULTIPLE == 0) && address.is_multiple_of(16);
    if missing == 0 && aligned {
        return heads.shallow_clone();
    }
    let size = heads.size();
    let copy = Tensor::zeros([size[0], size[1], size[2] + missing], heads.options());
    copy.narrow(2, 0, size[2]).assign(heads);
    copy
}

/// How many times the kernel needs each KV head.
fn copies(kernel: Kernel, heads: &Heads) -> i64 {
    if kernel == Kernel::Efficient { heads.query.size()[1] / heads.key.size()[1] } else { 1 }
}

fn call<'a>(kernel: Kernel, attention: &Attention<'a>, heads: &Heads) -> Call<'a> {
    let [key, value] = [&heads.key, &heads.value].map(|shared| match copies(kernel, heads) {
        1 => padded(shared),
        copies => padded(&shared.unsqueeze(2).expand([-1, -1, copies, -1], false).contiguous().flatten(1, 2)),
    });
    let scale = (heads.query.size()[2] as f64).powf(-0.5);
    Call { kernel, heads: [padded(&heads.query), key, value], rows: &attention.rows.boundaries, scale }
}

pub fn forward(gpu: &dyn Gpu, attention: &Attention, heads: &Heads) -> Saved {
    let Some(kernel) = choose(gpu, attention, &heads.query) else { return reference::forward(attention, heads) };
    let (output, extras) = gpu.attend(&call(kernel, attention, heads));
    Saved { output: output.narrow(2, 0, heads.query.size()[2]).contiguous(), extras }
}

pub fn backward(gpu: &dyn Gpu, attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let Some(kernel) = choose(gpu, attention, &heads.query) else {
        return reference::backward(attention, heads, grad, grads);
    };
    let [query, key, value] = gpu
        .attend_backward(&call(kernel, attention, heads), &padded(&saved.output), &saved.extras, &padded(grad))
        .map(|padded| padded.narrow(2, 0, heads.query.size()[2]));
    grads.query.assign(&query);
    for (into, grad) in [(&grads.key, key), (&grads.value, value)] {
        into.assign(&match copies(kernel, heads) {
            1 => grad,
            copies => grad.unflatten(1, [-1, copies]).sum_dim_intlist(2, false, Kind::Float),
        });
    }
}
