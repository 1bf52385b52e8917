"""What a checkpoint costs a run in wall time, beside torch.save, and the memory of loading, resuming and exporting."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from . import launch
from .contestants import peer
from .job import GIB, ROWS_PER_STEP, Job, Result, read_problems, write_config, write_rows
from .launch import Record

# A save is written beside the next step and committed beside the one after, which leaves every third step undisturbed.
PERIOD = 3
STOPPED = 75


def wall_seconds(step: Record) -> float:
    """Adds up the parts, because `seconds` leaves out the time that a save took before the step began."""
    return sum(float(step[f"{part}_seconds"]) for part in ("compute", "communication", "optimizer", "data", "save"))


def extra_seconds(seconds: list[float]) -> list[float]:
    """For each save, the two steps that overlap it minus the two around them. A steady drift cancels out."""
    spans = (seconds[at : at + PERIOD + 1] for at in range(PERIOD - 1, len(seconds) - PERIOD, PERIOD))
    return [writing + committing - before - after for before, writing, committing, after in spans]


def late_commits(log: str) -> list[int]:
    """The saves that lasted into a step that should have been undisturbed. The last save has no such step."""
    late = []
    finished = 0
    for step, saved in re.findall(r" step (\d+)/\d+ | saved .*step-(\d+)$", log, re.MULTILINE):
        finished = int(step or finished)
        if saved and finished >= int(saved) + PERIOD - 1:
            late.append(int(saved))
    return late


@dataclass
class Sample:
    """A process's usage at the end of a step. Once training has begun, only a save's threads ever end."""

    ended_threads_seconds: float
    peak_memory_bytes: int


def watch(job: Job, samples: dict[int, Sample], pid: int) -> None:
    """Fills `samples`, by step. The metrics appear once the model is loaded, which is the end of step 0."""
    metrics = job.folder / "run" / "metrics.jsonl"
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        while process.is_running():
            time.sleep(0.05)
            if metrics.exists() and (step := metrics.read_text().count("\n")) not in samples:
                alive = sum(thread.user_time + thread.system_time for thread in process.threads())
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                if peak:
                    samples[step] = Sample(sum(process.cpu_times()[:2]) - alive, int(peak[1]) * 1024)
                    print(f"meshtune: step {step} is done" if step else "meshtune: loaded")


def train_until(job: Job, step: int, watcher: Callable[[int], None] | None = None) -> Result:
    config = write_config(job, {"checkpoint.every_steps": PERIOD, "checkpoint.keep": 1})
    command = launch.meshtune("train", config, *job.overrides, "--stop-after", str(step))
    return launch.execute(command, job.folder, STOPPED, watcher)


def torch_save(job: Job) -> float:
    with launch.scratch(job) as own:
        seconds = peer("torch-save", own).seconds
    print(f"torch.save: {seconds:.3f} s")
    return seconds


def spread(values: list[float]) -> str:
    return f"{median(values):.3f} s ({min(values):.3f} to {max(values):.3f})"


def time_saves(job: Job, last: int) -> dict[int, Sample]:
    samples: dict[int, Sample] = {}
    before = torch_save(job)
    train_until(job, last, partial(watch, job, samples))
    steps = launch.records(job)
    seconds = list(map(wall_seconds, steps))
    extra = extra_seconds(seconds)
    print("Steps' seconds:", *(f"{value:.2f}" for value in seconds))
    print("Extra wall time of each save:", *(f"{value:.3f}" for value in extra))
    if late := late_commits((job.folder / "errors.log").read_text()):
        print(f"The saves of steps {late} outlasted two steps, so their extra time is not to be trusted.")
    theirs = (before + torch_save(job)) / 2
    print(f"\nA save costs {spread(extra)} of wall time, {median(extra) / theirs:.2f}x torch.save's {theirs:.3f} s.")
    saves = range(PERIOD, last, PERIOD)
    print(
        f"Training stood still for {spread([sum(s['save_seconds'] for s in steps[at : at + PERIOD]) for at in saves])}."
    )
    # The steps' own noise can drown the difference in wall time, and hardly touches this figure.
    ended = {step: sample.ended_threads_seconds for step, sample in samples.items()}
    if busy := [ended[at + PERIOD] - ended[at] for at in saves if at in ended and at + PERIOD in ended]:
        print(f"The saving threads used {spread(busy)} of CPU time, on the cores that training uses.")
    return samples


def run(job: Job, saves: int) -> None:
    # Every step has the standard job's first rows, so that only a save tells them apart. The run stops a step short.
    last = PERIOD * (saves + 1)
    rows = write_rows(job.folder / "rows.jsonl", read_problems(job.data, ROWS_PER_STEP) * (last + 1))
    job = replace(job, data=rows, steps=last + 1)
    samples = time_saves(job, last)
    training = launch.records(job)[PERIOD - 1]["peak_memory_bytes"]
    print(f"\nPeak memory while training, before any save: {training / GIB:.2f} GiB")

    def show(work: str, peak: int) -> None:
        print(f"  while {work}: {peak / GIB:.2f} GiB, {peak / training:.2f}x")

    show("loading", samples[min(samples)].peak_memory_bytes)
    show("training and saving", launch.records(job)[-1]["peak_memory_bytes"])
    # A job that is told to stop where it resumes does everything except training.
    show("resuming", train_until(job, last).peak_memory_bytes)
    export = launch.meshtune("export", job.folder / "run", "--to", job.folder / "exported")
    show("exporting", launch.execute(export, job.folder).peak_memory_bytes)
