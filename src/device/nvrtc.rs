//! Compiling CUDA source at run time, with the results cached on disk.

use std::ffi::{CString, c_char, c_void};
use std::fs;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use xxhash_rust::xxh3::xxh3_128;

use super::gpu::Capability;
use super::{driver, libraries, loader};
use crate::files::{Staged, user_cache};

pub struct Compiler {
    pub version: (i32, i32),
    pub library: PathBuf,
}

impl Compiler {
    /// The NVRTC of the loaded PyTorch's CUDA, whose machine code any driver that runs that PyTorch can load.
    pub fn find() -> Result<Self, String> {
        libraries::open_torch_cuda()?;
        let cuda = driver::torch_cuda_version().ok_or("this PyTorch is a build without CUDA")?;
        let runtime = loader::supplier_of(c"cudaRuntimeGetVersion").expect("it has just been called");
        let name = format!("libnvrtc.so.{}", cuda.major);
        // CUDA 13's wheels share one folder, as a toolkit's libraries do. CUDA 12's have one each.
        let folders = [runtime.with_file_name(""), runtime.with_file_name("../../cuda_nvrtc/lib"), PathBuf::new()];
        let mut candidates = folders.iter().map(|folder| folder.join(&name));
        let Some(file) = candidates.find(|file| loader::open_file(file).is_ok()) else {
            return Err(format!("{name} is neither with PyTorch's CUDA runtime nor on the library path"));
        };
        libraries::choose_nvrtc(&file);

        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the library is loaded, and the call writes two integers.
        let function = unsafe {
            sys::nvrtcVersion(&mut major, &mut minor).result().map_err(|error| error.to_string())?;
            *sys::culib().get::<*const c_void>(b"nvrtcVersion").expect("it has just been called")
        };
        let library = loader::holder_of(function).unwrap_or(file);
        // NVRTC opens this by name, and a wheel's folder is on no search path. If it is missing, NVRTC says so.
        loader::open_file(&library.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))).ok();
        Ok(Self { version: (major, minor), library })
    }

    /// Returns machine code for GPUs of this capability. It comes from the folder `cache` if that has an intact copy.
    pub fn cubin(&self, source: &str, (major, minor): Capability, cache: Option<&Path>) -> Result<Vec<u8>, String> {
        // Multiplies and adds are not fused, so that all variants of a kernel round alike.
        let options = [&format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17", "--fmad=false"];
        let key = xxh3_128(format!("{:?} {options:?} {source}", self.version).as_bytes());
        let entry = cache.map(|folder| folder.join(format!("v1-{key:032x}")));
        if let Some(cubin) = entry.as_deref().and_then(read_entry) {
            return Ok(cubin);
        }
        let cubin = compile(source, &options).map_err(|log| format!("{} reports: {log}", self.library.display()))?;
        if let Some(entry) = entry
            && let Err(error) = write_entry(&entry, &cubin)
        {
            log::warn!("every run will compile the kernels: {error}");
        }
        Ok(cubin)
    }
}

/// Where the user's compiled kernels are kept.
pub fn cache_folder() -> Option<PathBuf> {
    Some(user_cache()?.join("meshtune/kernels"))
}

/// cudarc's own `compile_ptx` stops at PTX, which each process would have the driver compile again.
fn compile(source: &str, options: &[&str]) -> Result<Vec<u8>, String> {
    let source = CString::new(source).expect("CUDA source has no NUL");
    let program = result::create_program(&source, Some(c"meshtune.cu")).map_err(|error| error.to_string())?;
    // SAFETY: the program lives until the last of these calls, and the buffer has the size that NVRTC asks for.
    unsafe {
        let compiled = result::compile_program(program, options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let _ = result::destroy_program(program);
        let log = String::from_utf8_lossy(bytemuck::cast_slice::<c_char, u8>(&log));
        compiled.map_err(|error| format!("{error}: {}", log.trim_end_matches(['\0', '\n'])))
    }
}

/// An entry is a checksum and then the cubin. The driver is given no length, so it must never see a truncated one.
fn read_entry(entry: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(entry).ok()?;
    let (checksum, cubin) = bytes.split_first_chunk()?;
    (u128::from_le_bytes(*checksum) == xxh3_128(cubin)).then(|| cubin.to_vec())
}

fn write_entry(entry: &Path, cubin: &[u8]) -> crate::error::Result<()> {
    Staged::write(entry, &[&xxh3_128(cubin).to_le_bytes(), cubin].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "extern \"C\" __global__ void clear(float* x) { *x = 0; }";

    #[test]
    fn the_cache_is_shared_used_and_repaired() {
        let compiler = Compiler::find().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let cubin = |source, capability| compiler.cubin(source, capability, Some(folder.path())).unwrap();
        let entries = || fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
        let results = std::thread::scope(|scope| {
            let ranks = [(); 4].map(|()| scope.spawn(|| cubin(SOURCE, (8, 0))));
            ranks.map(|rank| rank.join().unwrap())
        });
        assert!(results[0].starts_with(b"\x7fELF") && results.iter().all(|result| *result == results[0]));
        let [entry] = &entries()[..] else { panic!("expected one entry, got {:?}", entries()) };

        let intact = fs::read(entry).unwrap();
        for damaged in [&[][..], &intact[..intact.len() - 1], &intact.iter().map(|byte| byte | 1).collect::<Vec<_>>()] {
            fs::write(entry, damaged).unwrap();
            assert_eq!(cubin(SOURCE, (8, 0)), results[0]);
            assert_eq!(fs::read(entry).unwrap(), intact);
        }
        write_entry(entry, b"cached").unwrap();
        assert_eq!(cubin(SOURCE, (8, 0)), b"cached");
        assert!(cubin(SOURCE, (9, 0)).starts_with(b"\x7fELF"));
        let edited = SOURCE.replace('0', "1");
        assert!(cubin(&edited, (8, 0)).starts_with(b"\x7fELF"));
        assert_eq!(compiler.cubin(SOURCE, (8, 0), Some(&entry.join("unwritable"))).unwrap(), results[0]);
    }

    #[test]
    fn a_failure_carries_the_compilers_log() {
        let error = Compiler::find().unwrap().cubin("int x = undeclared;", (8, 0), None).unwrap_err();
        assert!(error.contains("libnvrtc") && error.contains("undeclared"), "{error}");
    }
}
