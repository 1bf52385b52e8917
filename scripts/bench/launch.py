"""Runs commands in processes of their own, and reads what meshtune recorded."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from .job import Job, Result, write_config

Command = Sequence[str | Path]
Record = dict[str, Any]


@contextmanager
def scratch(job: Job) -> Iterator[Job]:
    """The same job in an empty folder, which is removed afterwards."""
    with TemporaryDirectory(dir=job.folder) as name:
        yield replace(job, folder=Path(name))


def execute(argv: Command, folder: Path, exit_code: int = 0, watch: Callable[[int], None] | None = None) -> Result:
    """Run a command, and measure its wall time and the peak memory of its largest process.

    That peak starts from this process's own, so this one never imports PyTorch or transformers.
    `watch` is given the process id, on a thread of its own.
    """
    output = folder / "output.log"
    log = folder / "errors.log"
    start = time.perf_counter()
    with output.open("w") as stdout, log.open("w") as stderr:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
    if watch:
        Thread(target=watch, args=(process.pid,), daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        sys.exit(f"{log.read_text()[-4000:]}\nbenchmark: {' '.join(map(str, argv))} exited {process.returncode}")
    return Result(time.perf_counter() - start, usage.ru_maxrss * 1024)


def printed(folder: Path) -> Any:
    """The JSON on the last line of the output of the last command that ran there."""
    return json.loads((folder / "output.log").read_text().splitlines()[-1])


def meshtune(*arguments: str | Path, ranks: int = 1) -> Command:
    # Open MPI's own binding would ignore the cores that the benchmark is confined to.
    launcher = ["mpirun", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, os.environ["MESHTUNE"], *arguments]


def records(job: Job, having: str = "loss") -> list[Record]:
    lines = (job.folder / "run" / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if having in record]


def train(job: Job, changes: dict[str, Any], ranks: int = 1) -> list[Record]:
    """Trains to the end, and returns the steps' records."""
    execute(meshtune("train", write_config(job, changes), *job.overrides, ranks=ranks), job.folder)
    return records(job)
