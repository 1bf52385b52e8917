//! Chooses among libtorch's CUDA attention kernels, and gives the heads the form that the chosen one needs.

use tch::{Kind, Tensor};

use super::rows::SegmentGroup;
use super::{Attention, Heads, Saved, reference};
use crate::device::TensorExt;
use crate::device::attention::{Call, Kernel, Seqlens};
use crate::device::gpu::AMPERE;
use crate::mesh::split;
use crate::ops::cuda::Gpu;

/// Both kernels take heads whose size is a multiple of this. Padding a head with zeros changes no score.
const HEAD_MULTIPLE: i64 = 8;
pub const MAX_FLASH_HEAD_DIM: usize = 256;
/// The kernels use one dimension of their grid for the rows, and CUDA limits its size to this.
const MAX_ROWS: usize = 65_535;
/// The memory-efficient kernel's forward pass finds a row's keys and values by 32-bit offsets, so they may span at most
/// this many elements.
pub const MAX_ROW_ELEMENTS: usize = 1 << 31;

/// Returns None where only the reference gives the correct result, or where there is nothing to compute.
fn choose(gpu: &dyn Gpu, attention: &Attention, query: &Tensor) -> Option<Kernel> {
    let seqlens = &attention.rows.whole.seqlens;
    let dropout = attention.dropout.as_ref();
    if query.numel() == 0 || seqlens.cu_seqlens_q.numel() - 1 > MAX_ROWS {
        return None;
    }
    let window = attention.window.filter(|&window| window < seqlens.max_seqlen_k);
    // As in PyTorch, GPUs with less shared memory run flash's backward pass on only some of the larger heads.
    let has_less_memory = matches!(gpu.capability(), (8, 6..) | (12, _));
    let fits_flash = match query.size()[2] as usize {
        ..=192 => true,
        193..=224 => !has_less_memory,
        225..=MAX_FLASH_HEAD_DIM => !has_less_memory || dropout.is_none(),
        _ => false,
    };
    if gpu.capability() >= AMPERE && query.kind() != Kind::Float && fits_flash {
        let seed = match dropout {
            Some(dropout) => u64::from(dropout.site ^ dropout.kernel_seed) << 32 | dropout.first_head as u64,
            None => 0,
        };
        return Some(Kernel::Flash {
            window_size_left: window.map_or(-1, |window| window as i64 - 1),
            dropout: dropout.map_or(0.0, |dropout| dropout.rate),
            seed,
        });
    }
    // PyTorch itself never gives the memory-efficient kernel a window, and its backward pass misplaces one after a
    // prefix. Dropout is left to the reference too, so that an fp32 group has the masks that it has on a CPU.
    (window.is_none() && dropout.is_none()).then_some(Kernel::Efficient)
}

/// Returns the heads themselves if the kernels can read them, and otherwise a padded copy.
fn padded(heads: &Tensor) -> Tensor {
    let padding = (-heads.size()[2]).rem_euclid(HEAD_MULTIPLE);
    let stride = heads.stride();
    let address = heads.data_ptr().addr();
    let aligned =
        stride[2] == 1 && stride[..2].iter().all(|step| step % HEAD_MULTIPLE == 0) && address.is_multiple_of(16);
    if padding == 0 && aligned {
        return heads.shallow_clone();
    }
    let size = heads.size();
    let copy = Tensor::zeros([size[0], size[1], size[2] + padding], heads.options());
    copy.narrow(2, 0, size[2]).assign(heads);
    copy
}

/// How many times the kernel needs each KV head.
fn copies(kernel: Kernel, heads: &Heads) -> i64 {
    if kernel == Kernel::Efficient { heads.query.size()[1] / heads.key.size()[1] } else { 1 }
}

fn groups<'a>(kernel: Kernel, attention: &Attention<'a>) -> &'a [SegmentGroup] {
    if kernel == Kernel::Efficient {
        attention.rows.workspace_groups()
    } else {
        std::slice::from_ref(&attention.rows.whole)
    }
}

/// Whether the kernel can reach all the keys of a row, if those of one token are `stride` elements from the next one's.
fn can_reach(kernel: Kernel, seqlens: &Seqlens, stride: i64) -> bool {
    kernel != Kernel::Efficient || seqlens.max_seqlen_k * stride as usize <= MAX_ROW_ELEMENTS
}

fn needs_a_call_for_each_head(kernel: Kernel, attention: &Attention, query: &Tensor) -> bool {
    let (_, heads, dim) = query.size3().expect("it has heads");
    heads > 1 && !can_reach(kernel, &attention.rows.whole.seqlens, heads * (dim + (-dim).rem_euclid(HEAD_MULTIPLE)))
}

/// One query head, with its KV head.
fn single_head(heads: &Heads, index: usize) -> Heads {
    let kv = index * heads.key.column_count() / heads.query.column_count();
    Heads {
        query: heads.query.columns(index..index + 1),
        key: heads.key.columns(kv..kv + 1),
        value: heads.value.columns(kv..kv + 1),
    }
}

fn call<'a>(kernel: Kernel, scale: f64, group: &'a SegmentGroup, heads: &Heads) -> Call<'a> {
    let heads = &group.of(heads);
    let repeated = |shared: &Tensor| match copies(kernel, heads) {
        1 if can_reach(kernel, &group.seqlens, shared.stride()[0]) => padded(shared),
        copies => padded(&shared.unsqueeze(2).expand([-1, -1, copies, -1], false).contiguous().flatten(1, 2)),
    };
    let key = repeated(&heads.key);
    let value = repeated(&heads.value);
    assert!([&key, &value].iter().all(|heads| can_reach(kernel, &group.seqlens, heads.stride()[0])));
    Call { kernel, heads: Heads { query: padded(&heads.query), key, value }, seqlens: &group.seqlens, scale }
}

pub fn forward(gpu: &dyn Gpu, attention: &Attention, heads: &Heads) -> Saved {
    let Some(kernel) = choose(gpu, attention, &heads.query) else { return reference::forward(attention, heads) };
    if needs_a_call_for_each_head(kernel, attention, &heads.query) {
        return forward_by_head(gpu, attention, heads);
    }
    let mut outputs = Vec::new();
    let mut extras = Vec::new();
    let mut logsumexps = Vec::new();
    for group in groups(kernel, attention) {
        let (output, own_extras) = gpu.attend(&call(kernel, attention.scale, group, heads));
        outputs.push(output.narrow(2, 0, heads.query.size()[2]));
        if attention.sinks.is_some() {
            logsumexps.push(kernel.logsumexp_by_token(&own_extras, &group.seqlens, group.queries.len()));
        }
        extras.extend(own_extras);
    }
    Saved {
        output: if let [only] = &outputs[..] { only.contiguous() } else { Tensor::cat(&outputs, 0) },
        extras,
        logsumexp: attention.sinks.map(|_| Tensor::cat(&logsumexps, 0)),
    }
}

fn forward_by_head(gpu: &dyn Gpu, attention: &Attention, heads: &Heads) -> Saved {
    let output = Tensor::empty(heads.query.size(), heads.query.options());
    let mut extras = Vec::new();
    let mut logsumexps = Vec::new();
    for index in 0..heads.query.column_count() {
        let saved = forward(gpu, attention, &single_head(heads, index));
        output.columns(index..index + 1).assign(&saved.output);
        extras.extend(saved.extras);
        logsumexps.extend(saved.logsumexp);
    }
    Saved { output, extras, logsumexp: attention.sinks.map(|_| Tensor::cat(&logsumexps, 1)) }
}

fn backward_by_head(gpu: &dyn Gpu, attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let count = heads.query.column_count();
    let fp32_zeros = |like: &Tensor| Tensor::zeros(like.size(), (Kind::Float, like.device()));
    let sums =
        Heads { query: grads.query.shallow_clone(), key: fp32_zeros(&grads.key), value: fp32_zeros(&grads.value) };
    for index in 0..count {
        let extras = &saved.extras[split(saved.extras.len(), count, index)];
        let saved = Saved {
            output: saved.output.columns(index..index + 1),
            extras: extras.iter().map(Tensor::shallow_clone).collect(),
            logsumexp: None,
        };
        let Heads { query, key, value } = single_head(&sums, index);
        let terms = Heads { query, key: fp32_zeros(&key), value: fp32_zeros(&value) };
        backward(gpu, attention, &single_head(heads, index), &saved, &grad.columns(index..index + 1), &terms);
        key.accumulate(&terms.key);
        value.accumulate(&terms.value);
    }
    grads.key.assign(&sums.key);
    grads.value.assign(&sums.value);
}

pub fn backward(gpu: &dyn Gpu, attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let Some(kernel) = choose(gpu, attention, &heads.query) else {
        return reference::backward(attention, heads, saved, grad, grads);
    };
    if needs_a_call_for_each_head(kernel, attention, &heads.query) {
        return backward_by_head(gpu, attention, heads, saved, grad, grads);
    }
    let unpadded = |grad: &Tensor| grad.narrow(2, 0, heads.query.size()[2]);
    let summed_over_copies = |grad: &Tensor| match copies(kernel, heads) {
        1 => unpadded(grad),
        copies => unpadded(grad).unflatten(1, [-1, copies]).sum_dim_intlist(2, false, Kind::Float),
    };
    let groups = groups(kernel, attention);
    for (index, group) in groups.iter().enumerate() {
        let own = |tokens: &Tensor| padded(&tokens.rows(group.queries.clone()).contiguous());
        let extras = &saved.extras[split(saved.extras.len(), groups.len(), index)];
        let padded_grads =
            gpu.attend_backward(&call(kernel, attention.scale, group, heads), &own(&saved.output), extras, &own(grad));
        let grads = group.of(grads);
        grads.query.assign(&unpadded(&padded_grads.query));
        grads.key.assign(&summed_over_copies(&padded_grads.key));
        // The keys' gradient is freed before the values' is summed, to keep the peak memory low.
        drop(padded_grads.key);
        grads.value.assign(&summed_over_copies(&padded_grads.value));
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;
    use crate::ops::attention::Rows;
    use crate::ops::cases::{relative_error, segments};
    use crate::ops::cuda::mock_gpu::MockGpu;

    #[test]
    fn a_call_for_each_head_gives_what_one_call_does() {
        let gpu = &MockGpu { capability: AMPERE, broken_kernel: None, launched: Default::default() };
        let normal = |heads| Tensor::randn([50, heads, 12], (Kind::Float, Device::Cpu));
        let fresh = || Heads { query: normal(6), key: normal(2), value: normal(2) };
        let rows = Rows::new(&segments(false), Device::Cpu);
        let sinks = Tensor::zeros([6], (Kind::Float, Device::Cpu));
        let attention = &Attention { rows: &rows, scale: 0.3, window: None, dropout: None, sinks: Some(&sinks) };
        let (heads, grad, got, want) = (fresh(), normal(6), fresh(), fresh());
        let by_head = forward_by_head(gpu, attention, &heads);
        backward_by_head(gpu, attention, &heads, &by_head, &grad, &got);
        let at_once = forward(gpu, attention, &heads);
        backward(gpu, attention, &heads, &at_once, &grad, &want);
        let got = [by_head.output, by_head.logsumexp.unwrap(), got.query, got.key, got.value];
        let want = [at_once.output, at_once.logsumexp.unwrap(), want.query, want.key, want.value];
        assert!(got.iter().zip(&want).all(|(got, want)| relative_error(got, want) < 1e-6));
    }
}
