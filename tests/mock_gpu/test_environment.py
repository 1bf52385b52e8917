"""What a run makes of the node's driver, libraries, GPUs and network, and of their failures."""

import re
import shutil
import subprocess

import pytest
from launch import CUDA_TOOLKIT, only_error
from mock_trace import last_step, trace

STUB_LIBRARY = 34
ILLEGAL_ADDRESS = 700


def test_a_failed_gpu_ends_the_job(run):
    log = run("bench", ranks=2, code=1, MOCK_EVENT_STATUS=ILLEGAL_ADDRESS).stderr
    assert "work on the GPU has failed" in only_error(log)


def test_nccl_may_not_return_before_it_has_queued_a_call(run):
    assert "NCCL_COMM_BLOCKING=0" in only_error(run("bench", ranks=2, code=2, NCCL_COMM_BLOCKING=0).stderr)


@pytest.mark.parametrize(
    ("launch", "words"), [("MOCK_ISOLATED", "--gpu-bind=none"), ("MOCK_SLICES", "MIG slices of one GPU")]
)
def test_gpus_that_nccl_cannot_join_are_refused_before_the_run_starts(run, tmp_path, launch, words):
    assert words in only_error(run("train", ranks=2, code=2, **{launch: 1}).stderr)
    assert not (tmp_path / "run").exists()


def test_pytorch_for_cuda_12_trains_on_driver_535(run, mock_driver, tmp_path):
    assert "build for CUDA 12" in only_error(run("train", code=2, MOCK_DRIVER=12020).stderr)

    # These folders imitate CUDA 12's wheels, with CUDA 13's NVRTC under CUDA 12's file name.
    runtime = tmp_path / "nvidia/cuda_runtime/lib"
    nvrtc = tmp_path / "nvidia/cuda_nvrtc/lib"
    runtime.mkdir(parents=True)
    nvrtc.mkdir(parents=True)
    (nvrtc / "libnvrtc.so.12").symlink_to(CUDA_TOOLKIT / "lib/libnvrtc.so.13")
    for library in CUDA_TOOLKIT.glob("lib/libnvrtc-builtins.so*"):
        (nvrtc / library.name).symlink_to(library)
    preload = shutil.copy(mock_driver["LD_PRELOAD"], runtime)
    run("train", "train.max_steps=2", MOCK_DRIVER=12020, MOCK_RUNTIME=12080, LD_PRELOAD=preload)
    assert any(line[0] == "gemm" for line in last_step(tmp_path))


def test_a_toolkit_on_the_library_path_is_not_taken_for_pytorchs_libraries(run, tmp_path):
    stubs = tmp_path / "stubs"
    stubs.mkdir()
    source = "".join(f"int {name}() {{ return {STUB_LIBRARY}; }}" for name in ("cuDriverGetVersion", "nvrtcVersion"))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", stubs / "libcuda.so"], input=source.encode(), check=True
    )
    for name in ("libnvrtc.so", "libnccl.so"):
        shutil.copy(stubs / "libcuda.so", stubs / name)
    run("bench", ranks=2, LD_LIBRARY_PATH=stubs)
    assert {"gemm", "all-reduce"} <= {line[0] for line in trace(tmp_path)}

    # Under the driver's own name, the stub hides the driver from PyTorch too.
    shutil.copy(stubs / "libcuda.so", stubs / "libcuda.so.1")
    settings = ["train.device=auto", "train.precision=fp32", "train.max_steps=1", "data.max_length=40"]
    log = run("train", *settings, rows=1, LD_LIBRARY_PATH=stubs, LD_PRELOAD="").stderr
    assert f"running on CPUs, as {stubs}/libcuda.so.1 is a CUDA toolkit's stub" in log


@pytest.mark.parametrize("network", ["Socket", "AWS Libfabric"])
def test_doctor_names_nccls_network(run, network):
    # It fails, as this GPU computes nothing.
    done = run("doctor", ranks=2, code=1, MOCK_NETWORK=network, NCCL_DEBUG="VERSION")
    assert re.search(rf"NCCL's network between nodes\n  {network}  on \S+\n\n", done.stdout), done.stdout
    assert ("plain TCP" in done.stderr) == (network == "Socket")
    assert done.stderr.count("NCCL says: no adapter") == 1


def test_doctor_keeps_nccls_warnings_when_connecting_fails(run):
    done = run("doctor", ranks=2, code=1, MOCK_NETWORK="Socket", MOCK_CONNECT_STATUS=2, NCCL_DEBUG="WARN")
    assert "connecting in the" in done.stderr and "NCCL says: no adapter" in done.stderr
