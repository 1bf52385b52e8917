//! The GPUs that this process can see. Looking at one creates no context on it.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute, CUuuid};
use cudarc::driver::{DriverError, result};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind};

use super::driver::{self, CudaVersion};
use super::libraries;

/// The first generation with bf16 and flash attention.
pub const AMPERE: Capability = (8, 0);

/// NVIDIA's figures in TFLOP/s without sparsity: half-precision products summed in fp32, and plain fp32. A card gets
/// the first row whose words are all in its name.
const PEAKS: [(&str, f64, f64); 17] = [
    ("B200", 2250.0, 75.0),
    ("GH200", 989.0, 67.0),
    ("H200 NVL", 835.0, 60.0),
    ("H200", 989.0, 67.0),
    ("H100 NVL", 835.0, 60.0),
    ("H100 PCIe", 756.0, 51.0),
    ("H100", 989.0, 67.0),
    ("A100", 312.0, 19.5),
    ("A800", 312.0, 19.5),
    ("A40", 149.7, 37.4),
    ("A30", 165.0, 10.3),
    ("A10", 125.0, 31.2),
    ("L40S", 362.0, 91.6),
    ("L40", 181.0, 90.5),
    ("L4", 121.0, 30.3),
    ("T4", 65.0, 8.1),
    ("RTX A6000", 154.8, 38.7),
];

/// The compute capability: major, minor.
pub type Capability = (i32, i32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// The same in every process, whatever index each sees the card under. A MIG slice has its own.
    pub uuid: String,
    /// Tells the GPUs of one host apart. The MIG slices of a GPU all have its bus id.
    pub bus_id: String,
    pub name: String,
    pub capability: Capability,
    /// Whether the loaded PyTorch's CUDA still serves that capability.
    pub is_supported: bool,
    pub memory_bytes: u64,
}

impl GpuInfo {
    /// None for a CPU.
    pub fn of(device: Device) -> Option<Self> {
        let Device::Cuda(index) = device else { return None };
        Some(Self::at(index as i32).expect("a GPU in use can be described"))
    }

    fn at(index: i32) -> Result<Self, DriverError> {
        let device = result::device::get(index)?;
        // SAFETY: the driver has just given out `device`.
        let (major, minor, memory_bytes) = unsafe {
            (
                result::device::get_attribute(
                    device,
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                )?,
                result::device::get_attribute(
                    device,
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                )?,
                result::device::total_mem(device)? as u64,
            )
        };
        let mut uuid = CUuuid { bytes: [0; 16] };
        let mut bus_id = [0_u8; 32];
        // SAFETY: each call writes within the buffer that it is given.
        unsafe {
            // The first version of this call, which cudarc's `get_uuid` makes, gives a MIG slice its GPU's UUID.
            sys::cuDeviceGetUuid_v2(&mut uuid, device).result()?;
            sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as i32, device).result()?;
        }
        Ok(Self {
            uuid: format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes))),
            bus_id: CStr::from_bytes_until_nul(&bus_id).expect("the driver ends the text").to_string_lossy().into(),
            name: result::device::get_name(device)?,
            capability: (major, minor),
            is_supported: driver::torch_cuda_version().is_some_and(|cuda| supports(cuda, (major, minor))),
            memory_bytes,
        })
    }

    pub fn is_mig_slice(&self) -> bool {
        self.name.split(' ').any(|word| word == "MIG")
    }
}

/// Whether PyTorch's build for this CUDA has fp16 tensor-core kernels for a GPU. From 12.8 on, the builds have
/// Blackwell and lack Volta.
fn supports(cuda: CudaVersion, capability: Capability) -> bool {
    if cuda < (CudaVersion { major: 12, minor: 8 }) {
        ((7, 0)..(10, 0)).contains(&capability)
    } else {
        capability >= (7, 5)
    }
}

/// The cards by index, or why none can be used.
pub fn visible() -> Result<Vec<GpuInfo>, String> {
    let driver = driver::version()?;
    libraries::open_cuda_half().map_err(|cause| format!("PyTorch's CUDA libraries cannot be loaded: {cause}"))?;
    driver::check_fit(driver, driver::torch_cuda_version().ok_or("this PyTorch is a build without CUDA")?)?;
    let listed = result::init().and_then(|()| (0..result::device::get_count()?).map(GpuInfo::at).collect());
    let cards: Vec<_> = listed.map_err(|error| match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => format!("CUDA_VISIBLE_DEVICES is {list:?}, and CUDA reports {error}"),
        Err(_) => format!("CUDA reports {error}"),
    })?;
    if tch::Cuda::device_count() == 0 {
        return Err("PyTorch sees none of the driver's GPUs".into());
    }
    Ok(cards)
}

pub fn has_bf16(device: Device) -> bool {
    GpuInfo::of(device).is_some_and(|card| card.capability >= AMPERE)
}

/// The card's name, or "CPU".
pub fn name(device: Device) -> String {
    GpuInfo::of(device).map_or_else(|| "CPU".into(), |card| card.name)
}

/// The most FLOP/s that matrix products of this type can reach. None for CPUs and unknown cards.
pub fn peak_flops(device: Device, kind: Kind) -> Option<f64> {
    peak_of(&GpuInfo::of(device)?.name, kind)
}

fn peak_of(name: &str, kind: Kind) -> Option<f64> {
    let has = |word: &str| name.split([' ', '-']).any(|own| own == word);
    let &(_, half, single) = PEAKS.iter().find(|(words, ..)| words.split(' ').all(has) && !has("MIG"))?;
    Some(1e12 * if kind == Kind::Float { single } else { half })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_build_of_pytorch_has_its_own_range_of_gpus() {
        let capabilities = [(6, 1), (7, 0), (7, 5), (9, 0), (10, 0)];
        let supported = |major, minor| capabilities.map(|gpu| supports(CudaVersion { major, minor }, gpu));
        assert_eq!(supported(12, 6), [false, true, true, true, false]);
        assert_eq!(supported(12, 8), [false, false, true, true, true]);
        assert_eq!(supported(13, 0), [false, false, true, true, true]);
    }

    #[test]
    fn peaks_follow_whole_words_of_the_name() {
        for (name, peak) in [
            ("NVIDIA H100 80GB HBM3", Some(989e12)),
            ("NVIDIA H100 PCIe", Some(756e12)),
            ("NVIDIA A100-SXM4-80GB", Some(312e12)),
            ("NVIDIA L40S", Some(362e12)),
            ("NVIDIA RTX A4000", None),
            ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ] {
            assert_eq!(peak_of(name, Kind::BFloat16), peak, "{name}");
        }
        assert_eq!(peak_of("NVIDIA H200", Kind::Float), Some(67e12));
        assert_eq!(peak_flops(Device::Cpu, Kind::Float), None);
    }
}
