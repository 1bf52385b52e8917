"""Starts programs on this node, logs their output, and enforces each part's time limit."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import TextIO

from .report import Failure

BIN = Path(__file__).resolve().parents[2] / "bin"
# With the time to end a stuck program, this is under 8 minutes.
PART_SECONDS = 450
# One check that hangs must leave time for the rest of its part.
CHECK_SECONDS = 120
GRACE_SECONDS = 10

Settings = dict[str, str | int | float | bool]
# The variables that each rank gets. With no ranks, meshtune starts without mpirun.
Ranks = Sequence[Mapping[str, str]]


@dataclass
class Finished:
    code: int | None  # None: it ran out of time.
    output: str
    errors: str

    def cause(self) -> str:
        lines = [line.strip() for line in self.errors.splitlines() if re.search(r"\w", line)]
        complaints = [line for line in lines if re.search(r"error\b", line, re.IGNORECASE)]
        if complaints:
            message = complaints[0]
        elif lines:
            message = lines[-1]
        else:
            message = "no message"
        message = re.sub(r"^\S+Z error: ", "", message)
        return f"{'out of time' if self.code is None else f'exit {self.code}'}: {message[:300]}"

    def expect(self, code: int = 0) -> str:
        if self.code != code:
            print(*(self.output + self.errors).splitlines()[-15:], sep="\n")
            raise Failure(self.cause())
        return self.output


class Node:
    def __init__(self, on_gpu: bool, scratch: Path, log: TextIO, gpus: Sequence[str] = ()) -> None:
        self.on_gpu = on_gpu
        self.scratch = scratch
        self.log = log
        # The entries of CUDA_VISIBLE_DEVICES that may be used. The node may have fewer GPUs.
        self.gpus = gpus
        self.device = "cuda" if on_gpu else "cpu"
        self.start_part()

    def start_part(self) -> None:
        self.deadline = time.monotonic() + PART_SECONDS

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))

    def run(self, argv: Sequence[str], seconds: float = CHECK_SECONDS) -> Finished:
        if self.seconds_left() <= 0:
            raise Failure(f"not run: the part's {PART_SECONDS} s were used up")
        print("$", shlex.join(argv), file=self.log, flush=True)
        started = time.monotonic()
        code = None
        # The output goes to files, because a stuck rank would hold a pipe open.
        with TemporaryFile("w+", errors="replace") as output, TemporaryFile("w+", errors="replace") as errors:
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, cwd=self.scratch)
            try:
                code = wait(process, min(seconds, self.seconds_left()))
            finally:
                # TERM comes first, so that mpirun ends its ranks.
                process.terminate()
                if wait(process, GRACE_SECONDS) is None:
                    process.kill()
            output.seek(0)
            errors.seek(0)
            finished = Finished(code, output.read(), errors.read())
        ending = f"(exit {code} after {time.monotonic() - started:.1f} s)\n"
        print(finished.errors + finished.output + ending, file=self.log, flush=True)
        return finished

    def meshtune(
        self, arguments: Sequence[str], settings: Settings, ranks: Ranks = (), seconds: float = CHECK_SECONDS
    ) -> Finished:
        """Runs on the device under test, unless the settings name another."""
        settings = {"train.device": self.device, "parallel.timeout": "60s"} | settings
        words = {key: str(value).lower() if isinstance(value, bool) else value for key, value in settings.items()}
        command = [str(BIN / "meshtune"), *arguments, *(f"{key}={word}" for key, word in words.items())]
        if not ranks:
            return self.run(command, seconds)
        argv = [str(BIN / "mpirun"), "--oversubscribe", "--bind-to", "none"]
        if os.geteuid() == 0:
            argv.append("--allow-run-as-root")
        for variables in ranks:
            argv += [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
            argv += ["-np", "1", *command, ":"]
        return self.run(argv[:-1], seconds)


def wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
