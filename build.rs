//! Builds the C++ shim, and links libtorch so that the binary finds it with nothing exported.

use std::path::Path;
use std::{env, fs};

const TORCH_VERSION: &str = "2.11.";

fn main() {
    let lib = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys reports where libtorch is");
    let include = Path::new(&lib).join("../include");
    check_torch_version(&include);

    println!("cargo::rerun-if-changed=src/device/shim.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .define("_GLIBCXX_USE_CXX11_ABI", "1")
        .flag("-fopenmp")
        .flag(format!("-isystem{}", include.display()))
        .file("src/device/shim.cpp")
        .compile("meshtune_shim");

    // scripts/setup names a site's MPI and HDF5 folders here, where the loader would not look.
    println!("cargo::rerun-if-env-changed=MESHTUNE_RPATH");
    let site_folders = env::var("MESHTUNE_RPATH").unwrap_or_default();
    for folder in [lib.as_str()].into_iter().chain(site_folders.split(':').filter(|folder| !folder.is_empty())) {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    // Nothing calls libtorch.so, but it is what brings in the CUDA half.
    println!("cargo::rustc-link-arg=-Wl,--no-as-needed");
    println!("cargo::rustc-link-arg=-ltorch");
    println!("cargo::rustc-link-arg=-fopenmp");
    // cudarc opens NCCL as libnccl.so, which PyTorch's wheel lacks and a site may have in another version. With
    // this name the loader answers with the binary itself, and so with the NCCL that libtorch brought into it.
    println!("cargo::rustc-link-arg=-Wl,-soname,libnccl.so");
}

/// torch-sys skips its own check when `LIBTORCH` is set.
fn check_torch_version(include: &Path) {
    let header = fs::read_to_string(include.join("torch/headeronly/version.h")).unwrap_or_default();
    if !header.contains(&format!("\"{TORCH_VERSION}")) {
        let found = include.display();
        println!("cargo::error=meshtune needs PyTorch {TORCH_VERSION}x, and {found} is another. Run scripts/setup.");
    }
}
