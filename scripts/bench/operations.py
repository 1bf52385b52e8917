"""Counts the floating-point operations that meshtune really does in a step of a full fine-tune.

The model is a Llama, or one with a mixture of experts in the place of each MLP.
"""

import json
from typing import Any

from .job import Job
from .launch import Record


def of_step(config: dict[str, Any], rows: int, computed_tokens: int, label_tokens: int) -> int:
    """A lower bound: matrix products only, with nothing that is skipped, masked or computed again."""
    hidden = config["hidden_size"]
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries = heads * head_size
    keys = config.get("num_key_value_heads", heads) * head_size
    before_attention = hidden * (queries + 2 * keys)
    active_width = config["intermediate_size"] * config.get("num_experts_per_tok", 1)
    router_outputs = config.get("num_local_experts", 0)
    after_attention = hidden * (queries + 3 * active_width + router_outputs)
    # The last layer's output projection and MLP, and the head, see only the tokens that predict a label.
    products = computed_tokens * (layers * before_attention + (layers - 1) * after_attention)
    products += label_tokens * (after_attention + hidden * config["vocab_size"])
    # Causal attention has the fewest pairs when the rows are equally long. Each is a score and a weighted value.
    products += layers * (computed_tokens**2 // (2 * rows)) * 2 * queries
    # A product is a multiplication and an addition, and the backward pass has two for each of the forward pass.
    return int(6 * products)


def of_steps(job: Job, rows: int, steps: list[Record]) -> int:
    """Adds up the operations of these steps of a finished run."""
    config = json.loads((job.folder / "run" / "final" / "config.json").read_text())
    return sum(of_step(config, rows, step["computed_tokens"], step["label_tokens"]) for step in steps)
