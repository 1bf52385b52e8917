"""The plain PyTorch loop around transformers' model. It shares nothing with meshtune but the job."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from .job import CLIP_NORM, LEARNING_RATE, ROWS_PER_STEP, Result, conversation, read_problems, timed_steps

IGNORED = -100
Row = dict[str, list[int]]
# The loss of some rows, summed over their labels.
Loss = Callable[[list[Row]], Any]


def read_rows(model: str, data: Path, count: int) -> list[Row]:
    """The labels run from the end of the assistant's header through its end-of-turn token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = []
    for problem in read_problems(data, count):
        chat = conversation(problem["question"], problem["answer"])
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        rows.append({"input_ids": ids, "labels": [IGNORED] * start + ids[start:end] + [IGNORED] * len(ids[end:])})
    return rows


def read_steps(model: str, data: Path, steps: int) -> list[list[Row]]:
    rows = read_rows(model, data, steps * ROWS_PER_STEP)
    return [rows[at : at + ROWS_PER_STEP] for at in range(0, len(rows), ROWS_PER_STEP)]


def token_counts(steps: list[list[Row]]) -> list[int]:
    return [sum(len(row["input_ids"]) for row in rows) for rows in steps]


def label_count(rows: list[Row]) -> int:
    return sum(label != IGNORED for row in rows for label in row["labels"])


def attend_within_rows(
    _module: Any,
    query: Any,
    key: Any,
    value: Any,
    _mask: None,
    *,
    scaling: float | None = None,
    row_lengths: list[int] | None = None,
    **_: Any,
) -> tuple[Any, None]:
    """Attention over packed rows, one at a time. transformers' own would score every pair and mask most away."""

    def attend(*row: Any) -> Any:
        return F.scaled_dot_product_attention(*row, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2)

    if row_lengths is None:
        return attend(query, key, value), None
    rows = zip(*(tensor.split(row_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([attend(*row) for row in rows], dim=1), None


def load(model: str, attention: str = "within_rows", experts: str | None = None, in_nf4: bool = False) -> Any:
    options = {}
    if in_nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AttentionInterface.register("within_rows", attend_within_rows)
    return transformers.AutoModelForCausalLM.from_pretrained(
        model,
        dtype=torch.float32,
        attn_implementation=attention,
        experts_implementation=experts,
        use_cache=False,
        **options,
    ).train()


def head_loss(head: Any, hidden: Any, targets: Any) -> Any:
    return F.cross_entropy(head(hidden), targets, reduction="sum")


def scaled_for_head(model: Any, hidden: Any) -> Any:
    """Granite divides its logits. Dividing the head's input gives the same for less work."""
    divisor = getattr(model.config, "logits_scaling", None)
    return hidden / divisor if divisor else hidden


def summed_loss(model: Any, rows: list[Row], score: Callable[[Any, Any, Any], Any] = head_loss) -> Any:
    """One forward pass over the packed rows, with the head only where the next token is a label."""
    lengths = [len(row["input_ids"]) for row in rows]
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    targets = torch.tensor([label for row in rows for label in [*row["labels"][1:], IGNORED]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packing = {"row_lengths": lengths} if len(rows) > 1 else {}
    hidden = model.model(input_ids=ids, position_ids=positions, **packing).last_hidden_state[0]
    trained = targets != IGNORED
    return score(model.lm_head, scaled_for_head(model, hidden[trained]), targets[trained])


def padded_loss(model: Any, rows: list[Row]) -> Any:
    """The same for a batch that is padded on the right, which needs no mask in a causal model."""
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = pad([torch.tensor(row["input_ids"]) for row in rows])
    targets = pad([torch.tensor([*row["labels"][1:], IGNORED]) for row in rows], padding_value=IGNORED)
    trained = targets != IGNORED
    hidden = model.model(input_ids=ids).last_hidden_state
    return head_loss(model.lm_head, scaled_for_head(model, hidden[trained]), targets[trained])


def make_optimizer(model: Any, learning_rate: float = LEARNING_RATE) -> Any:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, lr=learning_rate, weight_decay=0.0, fused=True)


def accumulate(loss_of: Loss, rows: list[Row], rows_per_pass: int, labels: float) -> float:
    """Adds up the gradients of these rows' part of a loss that is a mean over `labels`, and returns that part."""
    total = 0.0
    for at in range(0, len(rows), rows_per_pass):
        loss = loss_of(rows[at : at + rows_per_pass]) / labels
        loss.backward()
        total += loss.item()
    return total


def update(model: Any, optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def train(model: Any, loss_of: Loss, steps: list[list[Row]], rows_per_pass: int) -> Result:
    optimizer = make_optimizer(model)

    def step(rows: list[Row]) -> float:
        loss = accumulate(loss_of, rows, rows_per_pass, label_count(rows))
        update(model, optimizer)
        return loss

    return timed(step, steps)


def timed(step: Callable[[list[Row]], float], steps: list[list[Row]]) -> Result:
    losses = []
    seconds = []
    for rows in steps:
        start = time.perf_counter()
        losses.append(step(rows))
        seconds.append(time.perf_counter() - start)
    return timed_steps(losses, token_counts(steps), seconds)
