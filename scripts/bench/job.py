"""The standard job, which every contestant runs, and what a contestant reports."""

import json
from dataclasses import dataclass, field
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_STEP = 8
RATE = 1e-5
CLIP_NORM = 1.0
LORA_RANK, LORA_ALPHA = 16, 32
# On GSM8K's training file, in file order.
LOSSES = [1.2904, 1.2740, 1.1540, 1.1309, 1.0267]
STEPS = len(LOSSES)


@dataclass
class Result:
    """One run: `tokens` were handled in `seconds`. A benchmark of saving has no tokens."""

    seconds: float
    peak_memory_bytes: int = 0
    tokens: int = 0
    losses: list[float] = field(default_factory=list)


def timed_steps(losses: list[float], tokens: list[int], seconds: list[float], peak_memory_bytes: int = 0) -> Result:
    """The first step pays for allocation and warm-up, so it is left out of the speed."""
    return Result(sum(seconds[1:]), peak_memory_bytes, sum(tokens[1:]), losses)


def conversation(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_config(data: Path, folder: Path) -> Path:
    settings = {
        "model.path": MODEL,
        "data.train": str(data),
        "data.prompt": "{{ question }}",
        "data.response": "{{ answer }}",
        "data.shuffle": False,
        "data.cache_dir": str(folder / "cache"),
        "train.global_batch_size": ROWS_PER_STEP,
        "train.max_steps": STEPS,
        "train.device": "cpu",
        "train.precision": "fp32",
        "optimizer.lr": RATE,
        "optimizer.schedule": "constant",
        "optimizer.clip_norm": CLIP_NORM,
        "output.dir": str(folder / "run"),
    }
    config = folder / "job.toml"
    config.write_text("".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()))
    return config
