"""Models as a config.json alone, and rows of token ids: all that a run with random weights needs."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Size:
    head_dim: int
    vocab_size: int
    longest_row: int


# Rows span several of flash attention's blocks. The vocabularies are odd, so that no mesh or vector divides them.
GPU_SIZE = Size(head_dim=64, vocab_size=1003, longest_row=400)
CPU_SIZE = Size(head_dim=8, vocab_size=101, longest_row=24)
ROWS_PER_STEP = 8
STEPS = 6


def families(size: Size) -> dict[str, Config]:
    hidden = 4 * size.head_dim
    # With this standard deviation, attention matters to the loss. At the usual 0.02 it would be almost uniform.
    std = hidden**-0.5
    shape = {"vocab_size": size.vocab_size, "hidden_size": hidden, "num_hidden_layers": 4, "num_attention_heads": 4}
    gated = shape | {"intermediate_size": 3 * hidden, "num_key_value_heads": 2, "initializer_range": std}
    opt = shape | {"model_type": "opt", "ffn_dim": 4 * hidden, "init_std": std, "dropout": 0.1}
    return {
        "llama": gated | {"model_type": "llama"},
        "mistral": gated | {"model_type": "mistral", "sliding_window": size.longest_row // 3},
        "qwen3": gated | {"model_type": "qwen3", "head_dim": 2 * size.head_dim, "tie_word_embeddings": True},
        "opt": opt,
        "opt with attention dropout": opt | {"attention_dropout": 0.1},
    }


def write_model(folder: Path, config: Config) -> Path:
    """Returns a meshtune config for the model with random weights."""
    (folder / "config.json").write_text(json.dumps(config))
    job = folder / "job.toml"
    job.write_text(f'[model]\npath = {json.dumps(str(folder), ensure_ascii=False)}\ninit = "random"\n')
    return job


def write_rows(file: Path, size: Size, count: int) -> Path:
    """Rows of uneven lengths that start with one of two unlabelled prefixes.

    The labels favour a few tokens, so that the loss falls within a few steps, and a missing update shows.
    """
    rng = random.Random(1)
    vocabulary = range(2, size.vocab_size)
    weights = [1 / token**2 for token in vocabulary]
    prefixes = [rng.choices(vocabulary, k=size.longest_row // divisor) for divisor in (2, 3)]
    with file.open("w") as lines:
        for _ in range(count):
            prefix = rng.choice(prefixes)
            answer = rng.choices(vocabulary, weights, k=rng.randint(2, size.longest_row - len(prefix)))
            print(json.dumps({"input_ids": prefix + answer, "labels": [-100] * len(prefix) + answer}), file=lines)
    return file
