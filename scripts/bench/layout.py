"""Times the layout that `parallel.auto` takes on two ranks, beside every other that splits the job differently."""

import json
from dataclasses import replace
from statistics import median
from typing import Any

from . import launch
from .job import Job, write_config

RANKS = 2
LLAMA = {"model_type": "llama", "max_position_embeddings": 2048, "tie_word_embeddings": True}
# Each model, with the rows of a step and their length. In the second, a step has few tokens for so many weights.
JOBS: dict[str, tuple[dict[str, Any], int, int]] = {
    "deep and narrow": (
        LLAMA
        | {
            "hidden_size": 256,
            "intermediate_size": 768,
            "num_hidden_layers": 16,
            "num_attention_heads": 4,
            "vocab_size": 4096,
        },
        8,
        256,
    ),
    "shallow and wide": (
        LLAMA
        | {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 4,
            "num_attention_heads": 16,
            "vocab_size": 16_384,
        },
        2,
        128,
    ),
    "experts": (
        LLAMA
        | {
            "model_type": "mixtral",
            "hidden_size": 384,
            "intermediate_size": 512,
            "num_hidden_layers": 4,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "num_local_experts": 16,
            "vocab_size": 4096,
        },
        8,
        192,
    ),
}
KEYS = ("tensor", "pipeline", "expert", "zero", "sequence", "schedule")


def overrides(layout: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"parallel.{key}={json.dumps(layout[key])}" for key in KEYS)


def compare(job: Job, name: str, rounds: int) -> float:
    """Returns the automatic layout's time over the fastest one's."""
    model, rows, length = JOBS[name]
    (job.folder / "config.json").write_text(json.dumps(model))
    no_data = dict.fromkeys(("data.train", "data.prompt", "data.response"))
    sizes = {"data.max_length": length, "train.global_batch_size": rows, "model.init": "random", "parallel.auto": True}
    config = write_config(replace(job, model=str(job.folder)), no_data | sizes)
    launch.execute(launch.meshtune("plan", config, "--ranks", str(RANKS), "--json"), job.folder)
    # Recomputation only adds work, and all of these fit without it.
    layouts = [layout for layout in launch.printed(job.folder)["layouts"] if layout["recompute"] == "none"]
    seconds: dict[tuple[str, ...], list[float]] = {overrides(layout): [] for layout in layouts}
    automatic = overrides(layouts[0])
    for _ in range(rounds):
        for own, times in seconds.items():
            given = () if own == automatic else (*own, "train.recompute=none")
            launch.execute(launch.meshtune("bench", config, *given, *job.overrides, ranks=RANKS), job.folder)
            result = launch.printed(job.folder)
            if overrides(result["layout"]) != own:
                raise SystemExit(f"benchmark: bench ran {result['layout']}, and not {own}")
            times.append(result["seconds_per_step"])
    print(f"\n{name}: seconds a step, predicted and measured (range); the first is the automatic layout")
    for layout, (own, times) in zip(layouts, seconds.items(), strict=True):
        measured = f"{median(times):.3f} ({min(times):.3f} to {max(times):.3f})"
        print(f"  {layout['estimated_step_seconds']:.3f}  {measured}  {' '.join(own).replace('parallel.', '')}")
    return median(seconds[automatic]) / min(map(median, seconds.values()))


def run(job: Job, rounds: int) -> None:
    for name in JOBS:
        with launch.scratch(job) as own:
            print(f"The automatic layout takes {compare(own, name, rounds):.2f}x the time of the fastest.")
