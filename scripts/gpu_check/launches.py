"""Checks that meshtune takes the correct libraries and GPUs, however it is launched."""

import os
import re
import shutil
from functools import partial

from .doctor import run_doctor
from .node import BIN, Node, Settings
from .report import Failure, Report, Status, Unavailable

NCCL: Settings = {"parallel.backend": "nccl"}


def ignores_a_toolkit(node: Node) -> str:
    """Puts a library with none of NVIDIA's functions on the library path, under the names that a toolkit has."""
    decoys = node.new_folder()
    for name in ("libcuda.so", "libnvrtc.so", "libnccl.so"):
        (decoys / name).symlink_to(BIN.parent / "lib/libmpi.so.40")
    path = ":".join(filter(None, [str(decoys), os.environ.get("LD_LIBRARY_PATH")]))
    output = node.meshtune(["doctor"], {}, [{"LD_LIBRARY_PATH": path}]).expect()
    versions = re.findall(r"^ +(CUDA|NCCL|NVRTC) +(\d\S+)", output, re.MULTILINE)
    if len(versions) != 3:
        raise Failure("doctor does not find all of PyTorch's CUDA, NCCL and NVRTC")
    return ", ".join(map(" ".join, versions))


def bus_ids(node: Node) -> list[str]:
    """Returns the bus ids of all the GPUs that nvidia-smi lists, in the driver's format."""
    if not shutil.which("nvidia-smi"):
        raise Unavailable(Status.NOT_MEASURED, "there is no nvidia-smi")
    listed = node.run(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"]).expect()
    return [bus_id.lower()[-len("0000:00:00.0") :] for bus_id in listed.split()]


def knows_the_bus_id(node: Node) -> str:
    listed = bus_ids(node)
    output = node.meshtune(["doctor"], {}).output.lower()
    for bus_id in listed:
        if bus_id in output:
            return f"{bus_id}, as nvidia-smi has it"
    raise Failure(f"doctor shows none of nvidia-smi's bus ids, {', '.join(listed)}")


def refuses_a_shared_gpu(node: Node) -> str:
    finished = node.meshtune(["doctor"], NCCL, [{}, {}])
    if finished.code != 2 or "would share one GPU" not in finished.errors:
        raise Failure(f"it was not refused; {finished.cause()}")
    return "refused before NCCL connects"


def joins_two_gpus(node: Node, see_each_other: bool) -> str:
    if len(node.gpus) < 2 or len(bus_ids(node)) < 2:
        raise Unavailable(Status.NOT_MEASURED, "it takes two GPUs")
    pair = node.gpus[:2]
    shown = [",".join(pair)] * 2 if see_each_other else pair
    return run_doctor(node, NCCL, [{"CUDA_VISIBLE_DEVICES": gpus} for gpus in shown])


def run(report: Report, node: Node) -> None:
    report.check("a toolkit on the library path", partial(ignores_a_toolkit, node))
    if node.on_gpu:
        report.check("the bus id", partial(knows_the_bus_id, node))
        report.check("2 ranks on one GPU", partial(refuses_a_shared_gpu, node))
        report.check("2 GPUs, both visible", partial(joins_two_gpus, node, see_each_other=True))
        report.check("2 GPUs, one visible to each", partial(joins_two_gpus, node, see_each_other=False))
