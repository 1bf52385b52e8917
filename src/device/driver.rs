//! The NVIDIA driver, and whether it can run the CUDA that the loaded PyTorch was built for.

use std::ffi::{c_int, c_void};
use std::fmt;

use cudarc::driver::sys::{self, CUresult};

use super::loader;

/// A release of CUDA. A driver reports the newest release that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion {
    pub major: i32,
    pub minor: i32,
}

impl CudaVersion {
    /// CUDA's functions encode a version as 1000 * major + 10 * minor.
    fn from_code(code: c_int) -> Self {
        Self { major: code / 1000, minor: code % 1000 / 10 }
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// Whether the loader finds a driver's library, which may still be unusable.
pub fn is_present() -> bool {
    loader::open(loader::DRIVER, libc::RTLD_LAZY).is_ok()
}

/// The driver's version, or why there is none. Asking does not start the driver.
pub fn version() -> Result<CudaVersion, String> {
    if !is_present() {
        return Err("there is no NVIDIA driver".into());
    }
    let mut code = 0;
    // SAFETY: the library is there, and the call writes one integer.
    let status = unsafe { sys::cuDriverGetVersion(&mut code) };
    if status == CUresult::CUDA_SUCCESS {
        return Ok(CudaVersion::from_code(code));
    }
    // SAFETY: this only looks the name up.
    let function = unsafe { *sys::culib().get::<*const c_void>(b"cuDriverGetVersion").expect("it was just called") };
    let file = loader::holder_of(function).unwrap_or_default();
    Err(match status {
        CUresult::CUDA_ERROR_STUB_LIBRARY => format!(
            "{} is a CUDA toolkit's stub, which hides any driver; take its folder out of LD_LIBRARY_PATH",
            file.display()
        ),
        other => format!("the NVIDIA driver in {} reports {other:?}", file.display()),
    })
}

/// The CUDA that the loaded PyTorch runs on. It is None for a build without CUDA.
pub fn torch_cuda_version() -> Option<CudaVersion> {
    let function = loader::address_of(c"cudaRuntimeGetVersion")?;
    let mut code = 0;
    // SAFETY: this is the function's type in `cuda_runtime_api.h`. It writes one constant, and needs no driver.
    let status = unsafe {
        let get_version = std::mem::transmute::<*const c_void, unsafe extern "C" fn(*mut c_int) -> c_int>(function);
        get_version(&mut code)
    };
    (status == 0).then(|| CudaVersion::from_code(code))
}

/// A driver runs every minor release of its own CUDA, later ones included, and all earlier major releases.
pub fn check_compatible(driver: CudaVersion, torch: CudaVersion) -> Result<(), String> {
    if driver.major >= torch.major {
        return Ok(());
    }
    let remedy = match driver.major {
        12 => "use PyTorch's build for CUDA 12 (see docs/install.md), or driver 580 or later",
        _ => "meshtune needs driver 525 or later",
    };
    Err(format!("the NVIDIA driver is for CUDA {driver}, and this PyTorch is built for CUDA {torch}; {remedy}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_runs_any_pytorch_up_to_its_own_major_release() {
        let check = |driver, torch| check_compatible(CudaVersion::from_code(driver), CudaVersion::from_code(torch));
        for (driver, torch) in [(12_020, 12_080), (12_090, 12_060), (13_000, 12_060), (13_000, 13_020)] {
            assert_eq!(check(driver, torch), Ok(()), "{driver} {torch}");
        }
        let refusal = check(12_090, 13_000).unwrap_err();
        assert!(refusal.contains("is for CUDA 12.9") && refusal.contains("build for CUDA 12"), "{refusal}");
        assert!(check(11_040, 12_060).unwrap_err().contains("driver 525"));
    }

    #[test]
    fn pytorchs_cuda_is_known_without_a_driver() {
        let runtime = loader::supplier_of(c"cudaRuntimeGetVersion").unwrap();
        assert!(runtime.ends_with(format!("libcudart.so.{}", torch_cuda_version().unwrap().major)), "{runtime:?}");
    }
}
