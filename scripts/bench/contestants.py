"""The contestants of each benchmark that is run in rounds. A contestant takes a job with an empty folder."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from . import launch, operations
from .job import ATTENTION_PROJECTIONS, LORA_ALPHA, LORA_RANK, ROWS_PER_STEP, Job, Result, write_config
from .launch import Record

Contestant = Callable[[Job], Result]

LORA = {"lora.rank": LORA_RANK, "lora.alpha": LORA_ALPHA}
QLORA = LORA | {"model.quantize": "nf4"}
# The sentence is ten of SmolLM2's tokens.
LONG_PROMPT = {
    "data.system": " ".join(["Work through each problem in small and careful steps."] * 100),
    "train.micro_batch_tokens": 4096,
}


def result_of(steps: list[Record], timed: list[Record]) -> Result:
    return Result(
        seconds=sum(step["seconds"] for step in timed),
        peak_memory_bytes=max(step["peak_memory_bytes"] for step in steps),
        tokens=sum(step["tokens"] for step in timed),
        losses=[step["loss"] for step in steps],
        grad_norms=[step["grad_norm"] for step in steps],
    )


def meshtune_train(changes: dict[str, Any], ranks: int, job: Job) -> Result:
    steps = launch.train(job, changes, ranks)
    result = result_of(steps, steps[1:])
    result.operations = operations.of_steps(job, ROWS_PER_STEP, steps[1:])
    return result


def meshtune_steps(changes: dict[str, Any], job: Job) -> Result:
    steps = launch.train(job, changes)
    return result_of(steps, steps[1:])


def meshtune_prefix(share: bool, job: Job) -> Result:
    """These steps are long, so the first is timed too. Its warm-up weighs most on the run that shares."""
    steps = launch.train(job, LONG_PROMPT | {"train.share_prefix": share})
    return result_of(steps, steps)


def meshtune_save(job: Job) -> Result:
    # The saves after steps 2 and 4 count, with the steps that they overlap. The one at the end overlaps nothing.
    steps = launch.train(job, {"checkpoint.every_steps": 2, "train.max_steps": 6})[:5]
    return Result(sum(step["save_seconds"] for step in steps) / 2, max(step["peak_memory_bytes"] for step in steps))


def meshtune_prepare(job: Job) -> Result:
    result = launch.execute(
        launch.meshtune("prepare", write_config(job), *job.overrides, "--to", job.folder), job.folder
    )
    # Imported only after the measurement, since a child's peak memory starts from that of this process.
    import h5py

    with h5py.File(job.folder / "train.h5") as file:
        result.tokens = len(file["tokens"])
    return result


def peer(name: str, job: Job) -> Result:
    command: launch.Command = [
        sys.executable,
        "-m",
        "bench.peers",
        name,
        job.model,
        job.data,
        job.folder,
        str(job.steps),
    ]
    process = launch.execute(command, job.folder)
    return Result(**launch.printed(job.folder) | {"peak_memory_bytes": process.peak_memory_bytes})


def peers(*names: str) -> dict[str, Contestant]:
    return {name: partial(peer, name) for name in names}


BENCHMARKS: dict[str, dict[str, Contestant]] = {
    "train": {
        "meshtune": partial(meshtune_train, {}, 1),
        "meshtune-2": partial(meshtune_train, {}, 2),
        "meshtune-zero3": partial(meshtune_train, {"parallel.zero": 3}, 2),
        "meshtune-tensor2": partial(meshtune_train, {"parallel.tensor": 2}, 2),
        "meshtune-lora": partial(meshtune_steps, LORA),
        **peers("compiled-rows", "plain", "plain-rows", "fsdp2", "fsdp2-rows", "fsdp2-held", "trl"),
    },
    "lora": {"meshtune": partial(meshtune_steps, LORA), **peers("peft", "peft-rows")},
    "qlora": {
        "meshtune": partial(meshtune_steps, QLORA),
        "unquantised": partial(meshtune_steps, LORA),
        **peers("bitsandbytes", "bitsandbytes-rows"),
    },
    # transformers lets a delta-rule layer's state leak from one packed row into the next, so those are padded instead.
    "qwen3.5": {"meshtune": partial(meshtune_steps, {}), **peers("plain-rows", "padded")},
    "gemma3": {"meshtune": partial(meshtune_steps, {}), **peers("plain-rows", "plain")},
    "experts": {"meshtune": partial(meshtune_train, {}, 1), **peers("plain")},
    "experts-lora": {
        "meshtune": partial(meshtune_steps, LORA | {"lora.targets": ATTENTION_PROJECTIONS}),
        **peers("grouped", "grouped-rows", "eager", "eager-rows"),
    },
    "prefix": {"meshtune": partial(meshtune_prefix, True), "unshared": partial(meshtune_prefix, False)},
    "prepare": {"meshtune": meshtune_prepare, **peers("datasets")},
    "save": {"meshtune": meshtune_save, **peers("torch-save")},
}
