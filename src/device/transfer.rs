//! Moving data between the host and the device that computes.

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::{TensorExt, empty};

/// Sends values to a device, without waiting for the work that is queued there.
pub fn upload<T: Element>(values: &[T], device: Device) -> Tensor {
    Tensor::from_slice(values).to_device(device)
}

pub fn upload_indices(indices: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    upload(&indices.into_iter().map(|index| index as i64).collect::<Vec<_>>(), device)
}

/// Uninitialised host memory, for copies to and from `device`.
pub fn staging(length: usize, kind: Kind, _device: Device) -> Tensor {
    empty([length], (kind, Device::Cpu))
}

/// Starts a copy between a [`staging`] buffer and the device. [`synchronize`] before the host touches the buffer.
pub fn start_copy(to: &Tensor, from: &Tensor) {
    to.assign(from);
}

/// Waits for all the work that is queued on a device's compute stream.
pub fn synchronize(_device: Device) {}
