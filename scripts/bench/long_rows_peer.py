"""transformers with gradient checkpointing: `python -m bench.long_rows_peer MODEL ROWS` prints its result as JSON."""

import json
import os
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from . import loop
from .job import Result


def peak_memory_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(name: str, rows: str) -> None:
    """The time, the tokens and the added memory are those of the last row's step."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = loop.load(name, "sdpa")
    model.gradient_checkpointing_enable()
    optimizer = loop.make_optimizer(model)
    result = Result(0.0)
    for line in Path(rows).read_text().splitlines():
        ids = torch.tensor([json.loads(line)["input_ids"]])
        peak_before = peak_memory_bytes()
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        loop.update(model, optimizer)
        seconds = time.perf_counter() - start
        result = Result(seconds, peak_memory_bytes() - peak_before, ids.numel(), [*result.losses, loss.item()])
    print(f"\n{json.dumps(asdict(result))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
