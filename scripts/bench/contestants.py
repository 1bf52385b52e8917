"""Runs one contestant in a process of its own. Each takes the data file and an empty folder to work in."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import job
from .job import Result

Contestant = Callable[[Path, Path], Result]


def execute(argv: list[str | Path], folder: Path) -> Result:
    """Run a command, and measure its wall time and the peak memory of its largest process."""
    log, start = folder / "console.log", time.perf_counter()
    with log.open("w") as console:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{log.read_text()[-4000:]}\nbenchmark: {' '.join(map(str, argv))} exited {process.returncode}")
    return Result(time.perf_counter() - start, usage.ru_maxrss * 1024)


def meshtune_steps(data: Path, folder: Path, overrides: list[str], ranks: int = 1) -> list[dict[str, Any]]:
    # Open MPI's own binding would ignore the cores that the benchmark is confined to.
    launcher = ["mpirun", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []
    execute([*launcher, os.environ["MESHTUNE"], "train", job.write_config(data, folder), *overrides], folder)
    records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "loss" in record]


def meshtune_train(overrides: list[str], ranks: int, data: Path, folder: Path) -> Result:
    steps = meshtune_steps(data, folder, overrides, ranks)
    losses, tokens, seconds = ([step[key] for step in steps] for key in ("loss", "tokens", "seconds"))
    return job.timed_steps(losses, tokens, seconds, max(step["peak_memory_bytes"] for step in steps))


def meshtune_save(data: Path, folder: Path) -> Result:
    # The saves after steps 2 and 4 count, with the steps that they overlap. The one at the end overlaps nothing.
    steps = meshtune_steps(data, folder, ["checkpoint.every_steps=2", "train.max_steps=6"])[:5]
    held = [step["save_seconds"] for step in steps if "save_seconds" in step]
    if not held:
        sys.exit("benchmark: meshtune's metrics have no save_seconds")
    return Result(sum(held) / 2, max(step["peak_memory_bytes"] for step in steps))


def meshtune_prepare(data: Path, folder: Path) -> Result:
    result = execute([os.environ["MESHTUNE"], "prepare", job.write_config(data, folder), "--to", folder], folder)
    import h5py  # Late, since a child's peak memory starts from that of this process.

    with h5py.File(folder / "train.h5") as file:
        result.tokens = len(file["tokens"])
    return result


def peer(name: str, data: Path, folder: Path) -> Result:
    process = execute([sys.executable, "-m", "bench.peers", name, data, folder], folder)
    result = Result(**json.loads((folder / "result.json").read_text()))
    result.peak_memory_bytes = process.peak_memory_bytes
    return result


def peers(*names: str) -> dict[str, Contestant]:
    return {name: partial(peer, name) for name in names}


LORA = [f"lora.rank={job.LORA_RANK}", f"lora.alpha={job.LORA_ALPHA}"]

BENCHMARKS: dict[str, dict[str, Contestant]] = {
    "train": {
        "meshtune": partial(meshtune_train, [], 1),
        "meshtune-2": partial(meshtune_train, [], 2),
        **peers("plain", "plain-rows", "trl"),
    },
    "lora": {"meshtune": partial(meshtune_train, LORA, 1), **peers("peft", "peft-rows")},
    "prepare": {"meshtune": meshtune_prepare, **peers("datasets")},
    "save": {"meshtune": meshtune_save, **peers("torch-save")},
}
