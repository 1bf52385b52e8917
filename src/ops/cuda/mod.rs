//! What the CUDA kernels share: their source, and the GPU that runs them.
//!
//! Only [`Driver`] needs a GPU. The tests put a mock behind [`Gpu`], and so run all the rest on the host.

mod launch;
#[cfg(test)]
pub(super) mod mock_gpu;
mod tensor_list;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaFunction, CudaModule, result};
use cudarc::nvrtc::Ptx;
use tch::{Device, Tensor};

use crate::device::attention::{Call, Heads};
use crate::device::gpu::{Capability, GpuInfo};
use crate::device::{cuda, nvrtc};
use crate::error::{Error, Result};
pub use launch::{Address, Grid, Launch, Strided};
pub use tensor_list::TensorList;

const SOURCE: &str = concat!(
    include_str!("common.cuh"),
    include_str!("../activation/kernels.cu"),
    include_str!("../adamw/kernels.cu"),
    include_str!("../combine/kernels.cu"),
    include_str!("../convolution/kernels.cu"),
    include_str!("../delta_rule/kernels.cu"),
    include_str!("../dropout/kernels.cu"),
    include_str!("../expert_activation/kernels.cu"),
    include_str!("../loss/kernels.cu"),
    include_str!("../low_rank_dropout/kernels.cu"),
    include_str!("../nf4/kernels.cu"),
    include_str!("../norm/kernels.cu"),
    include_str!("../rope/kernels.cu"),
    include_str!("../square_sum/kernels.cu"),
);

/// Queues work in order with libtorch's own, and never waits for it.
pub trait Gpu: Send + Sync {
    fn device(&self) -> Device;
    fn capability(&self) -> Capability;
    /// # Safety
    /// `arguments` points to the kernel's struct, of `size` bytes, whose buffers hold all that the grid touches.
    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: *const c_void, size: usize);
    /// See [`Call::forward`].
    fn attend(&self, call: &Call) -> (Tensor, Vec<Tensor>);
    /// See [`Call::backward`].
    fn attend_backward(&self, call: &Call, output: &Tensor, extras: &[Tensor], grad: &Tensor) -> Heads;
    /// libtorch's `_grouped_mm`. `ends` has the end of each group's rows, in int32.
    fn grouped_product(&self, a: &Tensor, b: &Tensor, ends: &Tensor) -> Tensor;
}

/// A real GPU.
pub struct Driver {
    device: Device,
    capability: Capability,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<String, CudaFunction>>,
}

impl Driver {
    pub fn new(device: Device) -> Result<Self> {
        let GpuInfo { name, capability, .. } = GpuInfo::of(device).expect("CUDA kernels are for a GPU");
        let failed = |cause: String| {
            Error::Failed(format!(
                "cannot build the fused kernels for the {name}: {cause}. Set train.kernels = \"reference\" to train \
                 without them"
            ))
        };
        let compiler = nvrtc::Compiler::find().map_err(failed)?;
        let cubin = compiler.cubin(SOURCE, capability, nvrtc::cache_folder().as_deref()).map_err(failed)?;
        let module = cuda::context().load_module(Ptx::from_binary(cubin)).map_err(|error| failed(error.to_string()))?;
        Ok(Self { device, capability, module, functions: Mutex::default() })
    }
}

impl Gpu for Driver {
    fn device(&self) -> Device {
        self.device
    }

    fn capability(&self) -> Capability {
        self.capability
    }

    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: *const c_void, _size: usize) {
        let mut functions = self.functions.lock().expect("a failed launch ends the job");
        let function = functions.entry(kernel.into()).or_insert_with(|| {
            self.module.load_function(kernel).unwrap_or_else(|error| panic!("cannot load {kernel}: {error}"))
        });
        let blocks = (grid.blocks, 1, 1);
        let threads = (grid.threads_x, grid.threads_y, 1);
        let stream = cuda::compute_stream().cu_stream();
        let parameters = &mut [arguments.cast_mut()];
        // SAFETY: the caller guarantees the arguments. The struct is copied before the call returns. libtorch reuses
        // a freed buffer only for later work on this same stream.
        unsafe { result::launch_kernel(function.cu_function(), blocks, threads, 0, stream, parameters) }
            .unwrap_or_else(|error| panic!("cannot launch {kernel}: {error}"));
    }

    fn attend(&self, call: &Call) -> (Tensor, Vec<Tensor>) {
        call.forward()
    }

    fn attend_backward(&self, call: &Call, output: &Tensor, extras: &[Tensor], grad: &Tensor) -> Heads {
        call.backward(output, extras, grad)
    }

    fn grouped_product(&self, a: &Tensor, b: &Tensor, ends: &Tensor) -> Tensor {
        a.internal_grouped_mm(b, Some(ends), None, None)
    }
}
