"""The standard job, which every contestant runs, and what a contestant reports."""

import json
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROWS_PER_STEP = 8
LEARNING_RATE = 1e-5
CLIP_NORM = 1.0
LORA_RANK = 16
LORA_ALPHA = 32
ATTENTION_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj"]
# The first steps' losses of MODEL on GSM8K's training file, in file order.
LOSSES = [1.2904, 1.2740, 1.1540, 1.1309, 1.0267]
STEPS = len(LOSSES)
GIB = 2**30

Problem = dict[str, str]


@dataclass(frozen=True)
class Job:
    """`folder` is the one to work in. `overrides` go to every meshtune command, after the benchmark's own."""

    model: str
    data: Path
    folder: Path
    steps: int = STEPS
    overrides: tuple[str, ...] = ()
    # Another build of meshtune, which takes its turn after each of this one's runs.
    earlier_binary: Path | None = None


@dataclass
class Result:
    """One run: `tokens` were handled in `seconds`, with `operations` floating-point operations if they were counted."""

    seconds: float
    peak_memory_bytes: int = 0
    tokens: int = 0
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    operations: int = 0
    # The speed of a large matrix product, averaged over measurements just before and after the run.
    matmul_flops_per_s: float = 0.0


@dataclass
class Losses:
    """The training loss of each step, and the test loss before and after training."""

    training: list[float]
    test_before: float
    test_after: float


def timed_steps(losses: list[float], tokens: list[int], seconds: list[float], peak_memory_bytes: int = 0) -> Result:
    """The first step pays for allocation and warm-up, so it is left out of the speed."""
    return Result(sum(seconds[1:]), peak_memory_bytes, sum(tokens[1:]), losses)


def conversation(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def read_problems(data: Path, count: int) -> list[Problem]:
    with data.open() as file:
        problems = list(map(json.loads, islice(file, count)))
    if len(problems) < count:
        raise SystemExit(f"benchmark: {data} has {len(problems)} rows, and {count} are needed")
    return problems


def write_rows(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_config(job: Job, changes: dict[str, Any] | None = None) -> Path:
    """The standard job's config. A change to None removes a key."""
    settings = {
        "model.path": job.model,
        "data.train": str(job.data),
        "data.prompt": "{{ question }}",
        "data.response": "{{ answer }}",
        "data.shuffle": False,
        "data.cache_dir": str(job.folder / "cache"),
        "train.global_batch_size": ROWS_PER_STEP,
        "train.max_steps": job.steps,
        "train.device": "cpu",
        "train.precision": "fp32",
        "optimizer.lr": LEARNING_RATE,
        "optimizer.schedule": "constant",
        "optimizer.clip_norm": CLIP_NORM,
        "output.dir": str(job.folder / "run"),
    } | (changes or {})
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items() if value is not None
    ]
    config = job.folder / "job.toml"
    config.write_text("".join(lines))
    return config
