"""How `prepare` grows with ten times the compressed data, of which it also holds some rows out."""

import gzip
from dataclasses import replace

from . import launch, summary
from .job import GIB, Job, write_config

FACTOR = 10


def run(job: Job, copies: int, rounds: int) -> None:
    # A gzip file may have many members, so copies of one make a larger file.
    member = gzip.compress(job.data.read_bytes().rstrip() + b"\n")
    runs: summary.Runs = {}
    for _ in range(rounds):
        for count in (copies, FACTOR * copies):
            with launch.scratch(job) as own:
                data = own.folder / "rows.jsonl.gz"
                with data.open("wb") as file:
                    file.writelines([member] * count)
                config = write_config(replace(own, data=data), {"data.validation_split": 0.01})
                result = launch.execute(launch.meshtune("prepare", config, *job.overrides), own.folder)
            runs.setdefault(f"{count} copies", []).append(result)
            print(f"{count} copies: {result.seconds:.2f} s, {result.peak_memory_bytes / GIB:.3f} GiB")
    small, large = runs.values()
    print(
        f"{FACTOR}x the data: {summary.seconds(large) / summary.seconds(small):.2f}x the time, "
        f"{summary.memory(large) / summary.memory(small):.2f}x the peak memory"
    )
