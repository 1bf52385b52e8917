"""How a step's time and memory grow with ten times the rows, and with rows ten times as long."""

import random
from dataclasses import dataclass, replace

from . import launch, operations, summary
from .job import GIB, Job, Result, write_rows

# This is the mean length of GSM8K's rows. Random tokens make the lengths exact, and leave no prefix to share.
LENGTH = 217
FACTOR = 10
USUAL = "usual"


@dataclass(frozen=True)
class Size:
    rows: int
    length: int
    steps: int


def one_step(job: Job, size: Size) -> Result:
    """The mean step after the first, or the first if it is the only one."""
    rng = random.Random(0)
    tokens = [{"ids": rng.choices(range(100, 1000), k=size.length)} for _ in range(size.rows * size.steps)]
    job = replace(job, data=write_rows(job.folder / "rows.jsonl", tokens), steps=size.steps)
    changes = {"data.prompt": None, "data.response": None, "data.tokens": "ids", "train.global_batch_size": size.rows}
    records = launch.train(job, changes | {"data.truncation": "error"})
    timed = records[1:] or records
    return Result(
        seconds=sum(step["seconds"] for step in timed) / len(timed),
        peak_memory_bytes=records[-1]["peak_memory_bytes"],
        operations=operations.of_steps(job, size.rows, timed) // len(timed),
    )


def run(job: Job, rows: int, rounds: int) -> None:
    # A large step takes minutes, so there is one, and its warm-up counts against it. The usual size runs between the
    # two large ones, to be near both in time.
    sizes = {
        f"{FACTOR}x the rows": Size(FACTOR * rows, LENGTH, steps=1),
        USUAL: Size(rows, LENGTH, steps=3),
        f"{FACTOR}x the length": Size(rows, FACTOR * LENGTH, steps=1),
    }
    runs: summary.Runs = {name: [] for name in sizes}
    for number in range(1, rounds + 1):
        for name, size in sizes.items():
            with launch.scratch(job) as own:
                result = one_step(own, size)
            runs[name].append(result)
            print(
                f"round {number}, {name} ({size.rows} rows of {size.length} tokens): {result.seconds:.2f} s a step, "
                f"{result.peak_memory_bytes / GIB:.2f} GiB, {result.operations / 1e12:.3f} TFLOP"
            )
    usual = runs.pop(USUAL)
    for name, results in runs.items():
        print(
            f"{name}: {results[0].operations / usual[0].operations:.2f}x the arithmetic, "
            f"{summary.seconds(results) / summary.seconds(usual):.2f}x the time, "
            f"{summary.memory(results) / summary.memory(usual):.2f}x the peak memory"
        )
