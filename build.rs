//! Builds the C++ shim, and links libtorch so that the binary finds it without any environment variable.

use std::path::Path;
use std::{env, fs};

const TORCH_SERIES: &str = "2.11";

fn main() {
    let lib = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys reports where libtorch is");
    let include = Path::new(&lib).join("../include");
    if !is_supported_torch(&include) {
        println!(
            "cargo::error=meshtune needs PyTorch {TORCH_SERIES}, and {lib} is of another release. Run scripts/setup, \
             or set LIBTORCH to the folder of a PyTorch {TORCH_SERIES} (site-packages/torch)."
        );
        return;
    }
    link_start_check();

    println!("cargo::rerun-if-changed=src/device/shim.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .define("_GLIBCXX_USE_CXX11_ABI", "1")
        .flag("-fopenmp")
        .flag(format!("-isystem{}", include.display()))
        .file("src/device/shim.cpp")
        .compile("meshtune_shim");

    // scripts/setup sets this variable to a site's MPI and HDF5 folders, in which the loader would not otherwise look.
    println!("cargo::rerun-if-env-changed=MESHTUNE_RPATH");
    let site_folders = env::var("MESHTUNE_RPATH").unwrap_or_default();
    println!("cargo::rustc-link-arg=-Wl,-rpath,{lib}");
    for folder in site_folders.split(':').filter(|folder| !folder.is_empty()) {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    println!("cargo::rustc-link-arg=-fopenmp");
    // Nothing calls libtorch's CUDA library, so the linker drops it. src/device/libraries.rs loads it when needed.
    // cudarc opens NVIDIA's libraries by other names than PyTorch does. src/device/libraries.rs corrects them.
    println!("cargo::rustc-link-arg=-Wl,--wrap=dlopen");
}

/// This is checked here because torch-sys skips its own version check when `LIBTORCH` is set.
fn is_supported_torch(include: &Path) -> bool {
    let header = include.join("torch/headeronly/version.h");
    println!("cargo::rerun-if-changed={}", header.display());
    fs::read_to_string(header).is_ok_and(|text| text.contains(&format!("\"{TORCH_SERIES}.")))
}

fn link_start_check() {
    let source = "src/device/start_check.c";
    println!("cargo::rerun-if-changed={source}");
    let series = format!("\"{TORCH_SERIES}\"");
    // The check is linked as an object file. Nothing refers to it, so the linker would not take it from an archive.
    for object in cc::Build::new().define("SERIES", series.as_str()).file(source).compile_intermediates() {
        println!("cargo::rustc-link-arg={}", object.display());
    }
    // Without lazy binding, the loader would fail before the check runs, at the first function that another release of
    // PyTorch lacks.
    println!("cargo::rustc-link-arg=-Wl,-z,lazy");
}
