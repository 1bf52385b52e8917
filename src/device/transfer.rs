//! Moving data between the host and the device that computes.

use std::ffi::c_void;

use cudarc::driver::result;
use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::host::slice_mut;
use super::tensor::{TensorExt, empty};
use super::{cuda, shim};

/// libtorch's pinned allocator is quick to reuse a block, but rounds it up to a power of two and never frees it.
/// Buffers above this size are allocated exactly, and freed.
const MAX_CACHED_BYTES: usize = 64 << 20;
/// A copy between two types converts on the GPU, through a temporary of at most this many elements.
const CONVERSION_CHUNK: i64 = 1 << 24;

/// Sends values to a device, without waiting for the work that is queued there.
pub fn upload<T: Element>(values: &[T], device: Device) -> Tensor {
    let mut host = staging(values.len(), T::KIND, device);
    slice_mut(&mut host).clone_from_slice(values);
    // A pinned block is not reused or freed before the copy is done.
    host.to_device_(device, T::KIND, true, false)
}

pub fn upload_indices(indices: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    let indices: Vec<i64> = indices.into_iter().map(|index| index as i64).collect();
    upload(&indices, device)
}

/// Uninitialised host memory, for copies to and from `device`. It is pinned if that is a GPU.
pub fn staging(length: usize, kind: Kind, device: Device) -> Tensor {
    try_staging(length, kind, device).unwrap_or_else(|problem| panic!("{problem}"))
}

/// A [`staging`] buffer, unless it is a large one and the system will not pin so much.
pub fn try_staging(length: usize, kind: Kind, device: Device) -> Result<Tensor, String> {
    let bytes = length * kind.elt_size_in_bytes();
    if !device.is_cuda() || bytes == 0 {
        return Ok(empty([length], (kind, Device::Cpu)));
    }
    // SAFETY: either call writes one tensor. The second's memory has that size, and the tensor alone frees it.
    let [pinned] = unsafe {
        if bytes <= MAX_CACHED_BYTES {
            shim::tensors(|tensor| shim::meshtune_pinned_bytes(bytes as i64, tensor))
        } else {
            let allocated = cuda::context().bind_to_thread().and_then(|()| result::malloc_host(bytes, 0));
            let data = allocated.map_err(|error| format!("cannot pin {bytes} bytes of host memory: {error}"))?;
            shim::tensors(|tensor| shim::meshtune_adopt_bytes(data, bytes as i64, free_pinned, tensor))
        }
    };
    Ok(pinned.view_dtype(kind))
}

/// Any thread may drop the last view, and a copy may still be queued. Errors are ignored, since the next
/// CUDA call reports them.
unsafe extern "C" fn free_pinned(data: *mut c_void) {
    // SAFETY: `data` came from `malloc_host`, and nothing uses it once the device is idle.
    let _ = cuda::context().synchronize().and_then(|()| unsafe { result::free_host(data) });
}

/// Starts a copy between a [`staging`] buffer and the device. [`synchronize`] before the host touches the buffer.
///
/// The types may differ. The host's side must be contiguous.
pub fn start_copy(to: &Tensor, from: &Tensor) {
    if to.device() == from.device() {
        return to.assign(from);
    }
    // libtorch would fill or read a strided buffer on the host, without waiting for the transfer.
    assert!([to, from].iter().all(|side| side.device().is_cuda() || side.is_contiguous()), "strided host buffer");
    // SAFETY: both are live tensors.
    let start =
        |to: &Tensor, from: &Tensor| shim::check(unsafe { shim::meshtune_start_copy(to.as_ptr(), from.as_ptr()) });
    if to.kind() == from.kind() || to.dim() != 1 || to.size() != from.size() {
        return start(to, from);
    }
    for (to, from) in to.split(CONVERSION_CHUNK, 0).iter().zip(from.split(CONVERSION_CHUNK, 0)) {
        start(to, &from);
    }
}

/// Waits for all the work that is queued on a device's compute stream.
pub fn synchronize(device: Device) {
    if device.is_cuda() {
        cuda::compute_stream().synchronize().expect("work on the GPU has failed");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn adopted_memory_is_released_with_its_last_view() {
        static RELEASED: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn release(data: *mut c_void) {
            RELEASED.store(data.addr(), Ordering::SeqCst);
        }
        let mut memory = [0_f32; 4];
        let data = memory.as_mut_ptr().cast();
        // SAFETY: the call writes one tensor, and `memory` outlives it.
        let [bytes] = unsafe { shim::tensors(|tensor| shim::meshtune_adopt_bytes(data, 16, release, tensor)) };
        let view = bytes.view_dtype(Kind::Float).rows(1..3);
        let values = upload(&[5_i64, 7], Device::Cpu);
        drop(bytes);
        // SAFETY: both are live tensors.
        shim::check(unsafe { shim::meshtune_start_copy(view.as_ptr(), values.as_ptr()) });
        assert_eq!(RELEASED.load(Ordering::SeqCst), 0);
        drop(view);
        assert_eq!((RELEASED.load(Ordering::SeqCst), memory), (data.addr(), [0.0, 5.0, 7.0, 0.0]));
    }
}
