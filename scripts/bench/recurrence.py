"""How the time and memory of delta-rule layers grow with the length of a row."""

import json
import random
from dataclasses import replace
from typing import Any

from . import launch, summary
from .job import GIB, Job, Result, write_rows
from .shapes import SHAPES

# Qwen3.5-0.8B's delta-rule heads, with so little around them that the rule and its convolution are most of a step.
MODEL: dict[str, Any] = SHAPES["qwen3.5"] | {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention"] * 2,
}
# The shortest gives the memory that does not depend on the length.
LENGTHS = (20, 2000, 20_000)
STEPS = 3


def one_step(job: Job, length: int) -> Result:
    """The mean step of one row, after the first."""
    (job.folder / "config.json").write_text(json.dumps(MODEL))
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(MODEL["vocab_size"]), k=length)} for _ in range(STEPS)]
    job = replace(job, model=str(job.folder), data=write_rows(job.folder / "rows.jsonl", rows), steps=STEPS)
    changes = {"data.prompt": None, "data.response": None, "data.max_length": length, "model.init": "random"}
    timed = launch.train(job, changes | {"train.global_batch_size": 1})[1:]
    return Result(sum(step["seconds"] for step in timed) / len(timed), timed[-1]["peak_memory_bytes"])


def run(job: Job, rounds: int) -> None:
    runs: dict[int, list[Result]] = {length: [] for length in LENGTHS}
    for number in range(1, rounds + 1):
        for length, results in runs.items():
            with launch.scratch(job) as own:
                result = one_step(own, length)
            results.append(result)
            print(f"round {number}, {length} tokens: {result.seconds:.3f} s, {result.peak_memory_bytes / GIB:.2f} GiB")
    fixed, short, long = runs.values()
    time = summary.seconds(long) / summary.seconds(short)
    memory = (summary.memory(long) - summary.memory(fixed)) / (summary.memory(short) - summary.memory(fixed))
    print(f"{LENGTHS[2] // LENGTHS[1]}x the length: {time:.2f}x the time, {memory:.2f}x the memory that the row takes")
