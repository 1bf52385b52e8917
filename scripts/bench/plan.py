"""Compares `meshtune plan`'s memory with real runs, and times it on a job far larger than any that can run here."""

import json
from dataclasses import replace
from statistics import median
from typing import Any

from . import launch
from .contestants import LORA, QLORA
from .job import GIB, Job, read_problems, write_config, write_rows

# Adam's moments exist only after the first step.
STEPS = 2
# Four rows give each of two ranks or stages more than one.
ROWS = 4
LAYOUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "1 rank": (1, {}),
    "1 rank, LoRA, selective recomputation": (1, LORA | {"train.recompute": "selective"}),
    "1 rank, QLoRA": (1, QLORA),
    "2 ranks, ZeRO 1": (2, {}),
    "2 ranks, ZeRO 3, full recomputation": (2, {"parallel.zero": 3, "train.recompute": "full"}),
    "tensor 2": (2, {"parallel.tensor": 2}),
    "pipeline 2": (2, {"parallel.pipeline": 2, "train.micro_batch_tokens": 320}),
}
LLAMA_3_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
LARGE_JOB = {
    "model.init": "random",
    "data.train": None,
    "data.prompt": None,
    "data.response": None,
    "data.max_length": 4096,
    "train.global_batch_size": 1024,
    "train.device": "cuda",
    "train.precision": "bf16",
}


def predicted_and_measured(job: Job, ranks: int, changes: dict[str, Any]) -> tuple[int, int]:
    """The measured peak is of the whole run, with its loading, its save and its export."""
    config = write_config(job, changes | {"train.global_batch_size": ROWS})
    launch.execute(launch.meshtune("plan", config, *job.overrides, "--ranks", str(ranks), "--json"), job.folder)
    predicted = launch.printed(job.folder)["peak_memory_bytes"]
    run = launch.execute(launch.meshtune("train", config, *job.overrides, ranks=ranks), job.folder)
    return predicted, run.peak_memory_bytes


def time_large_job(job: Job) -> None:
    (job.folder / "config.json").write_text(json.dumps(LLAMA_3_70B))
    config = write_config(replace(job, model=str(job.folder)), LARGE_JOB)
    command = launch.meshtune("plan", config, *job.overrides, "--ranks", "512", "--memory", "80GiB", "--json")
    seconds = [launch.execute(command, job.folder).seconds for _ in range(3)]
    layouts = launch.printed(job.folder)["layouts"]
    print(
        f"Llama 3 70B's shape on 512 GPUs of 80 GiB, {LARGE_JOB['train.global_batch_size']} rows of "
        f"{LARGE_JOB['data.max_length']} tokens a step: planned in {median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}); {len(layouts)} layouts fit, first:",
        *map(json.dumps, layouts[:3]),
        sep="\n  ",
    )


def run(job: Job) -> None:
    with launch.scratch(job) as own:
        time_large_job(own)
    # The plan is for the rows of the whole file, so the file holds only those that are trained on.
    data = write_rows(job.folder / "rows.jsonl", read_problems(job.data, STEPS * ROWS))
    print(f"\n{'peak GiB of a rank':<40}{'predicted':>10}{'measured':>10}{'error':>8}")
    errors = []
    for name, (ranks, changes) in LAYOUTS.items():
        with launch.scratch(replace(job, data=data, steps=STEPS)) as own:
            predicted, measured = predicted_and_measured(own, ranks, changes)
        errors.append(predicted / measured - 1)
        print(f"{name:<40}{predicted / GIB:>10.2f}{measured / GIB:>10.2f}{errors[-1]:>+8.1%}")
    print(f"The largest error is {max(errors, key=abs):+.1%}.")
