"""Compiles mock_driver.cpp."""

import subprocess
from pathlib import Path

from launch import CUDA_TOOLKIT


def build_mock_driver(folder):
    """Returns the variables that preload the mock driver into a process."""
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").touch()
    # meshtune looks for NVRTC beside the runtime.
    for library in CUDA_TOOLKIT.glob("lib/libnvrtc*"):
        (folder / library.name).symlink_to(library)
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    includes = ["-I", folder, "-I", CUDA_TOOLKIT / "include"]
    source = Path(__file__).with_name("mock_driver.cpp")
    subprocess.run(["c++", *flags, *includes, source, "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_PRELOAD": folder / "libcuda.so.1", "XDG_CACHE_HOME": folder, "MOCK_TRACE": "trace"}
