"""The PyTorch contestants: `python -m bench.peers NAME DATA FOLDER` writes FOLDER/result.json.

The process that starts one measures its memory.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from . import job
from .job import Result

IGNORED = -100
Row = dict[str, list[int]]


def read_steps(data: Path) -> list[list[Row]]:
    """Each step's rows. The labels run from the end of the assistant's header through its end-of-turn token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.MODEL)
    rows = []
    with data.open() as file:
        for problem in map(json.loads, islice(file, job.STEPS * job.ROWS_PER_STEP)):
            chat = job.conversation(problem["question"], problem["answer"])
            ids = tokenizer.apply_chat_template(chat, return_dict=False)
            start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
            end = ids.index(tokenizer.eos_token_id, start) + 1
            rows.append({"input_ids": ids, "labels": [IGNORED] * start + ids[start:end] + [IGNORED] * len(ids[end:])})
    return [rows[at : at + job.ROWS_PER_STEP] for at in range(0, len(rows), job.ROWS_PER_STEP)]


def token_counts(steps: list[list[Row]]) -> list[int]:
    return [sum(len(row["input_ids"]) for row in rows) for rows in steps]


def attend_within_rows(
    _module: Any, query: Any, key: Any, value: Any, _mask: None, *, row_lengths: list[int], **_: Any
) -> tuple[Any, None]:
    """Attention over packed rows, one at a time. transformers' own would score every pair and mask most away."""
    rows = zip(*(tensor.split(row_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [F.scaled_dot_product_attention(*row, is_causal=True, enable_gqa=True).transpose(1, 2) for row in rows]
    return torch.cat(outputs, dim=1), None


def load(attention: str) -> Any:
    transformers.AttentionInterface.register("within_rows", attend_within_rows)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.MODEL, dtype=torch.float32, attn_implementation=attention, use_cache=False
    )
    return model.train()


def summed_loss(model: Any, rows: list[Row]) -> Any:
    """One forward pass over the rows laid end to end, with the head only where the next token is a label."""
    lengths = [len(row["input_ids"]) for row in rows]
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    targets = torch.tensor([label for row in rows for label in [*row["labels"][1:], IGNORED]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    hidden = model.model(input_ids=ids, position_ids=positions, row_lengths=lengths).last_hidden_state[0]
    trained = targets != IGNORED
    return F.cross_entropy(model.lm_head(hidden[trained]), targets[trained], reduction="sum")


def make_optimizer(model: Any) -> Any:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, lr=job.RATE, weight_decay=0.0, fused=True)


def train_step(model: Any, optimizer: Any, rows: list[Row], rows_per_pass: int) -> float:
    labels = sum(label != IGNORED for row in rows for label in row["labels"])
    total = 0.0
    for at in range(0, len(rows), rows_per_pass):
        loss = summed_loss(model, rows[at : at + rows_per_pass]) / labels
        loss.backward()
        total += loss.item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), job.CLIP_NORM, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return total


def plain_loop(data: Path, _folder: Path, *, rows_per_pass: int, lora: bool = False) -> Result:
    model, steps = load("within_rows"), read_steps(data)
    if lora:
        import peft

        config = peft.LoraConfig(r=job.LORA_RANK, lora_alpha=job.LORA_ALPHA, target_modules="all-linear")
        model = peft.get_peft_model(model, config).get_base_model()
    optimizer, losses, seconds = make_optimizer(model), [], []
    for rows in steps:
        start = time.perf_counter()
        losses.append(train_step(model, optimizer, rows, rows_per_pass))
        seconds.append(time.perf_counter() - start)
    return job.timed_steps(losses, token_counts(steps), seconds)


def sft_trainer(data: Path, folder: Path) -> Result:
    import datasets
    import trl

    steps = read_steps(data)
    seconds: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    # One row a pass and no recomputation, unlike TRL's defaults, which would spend time on padding and redone layers.
    settings = trl.SFTConfig(
        output_dir=str(folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=job.ROWS_PER_STEP,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        train_sampling_strategy="sequential",
        max_steps=job.STEPS,
        learning_rate=job.RATE,
        lr_scheduler_type="constant",
        max_grad_norm=job.CLIP_NORM,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        model=load("sdpa"),
        args=settings,
        train_dataset=datasets.Dataset.from_list([row for rows in steps for row in rows]),
        callbacks=[Stopwatch()],
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return job.timed_steps(losses, token_counts(steps), seconds)


def torch_save(data: Path, folder: Path) -> Result:
    """Into the page cache, with no fsync: the least that a PyTorch loop waits for."""
    model = load("within_rows")
    optimizer = make_optimizer(model)
    train_step(model, optimizer, read_steps(data)[0][:1], 1)
    start = time.perf_counter()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
    return Result(time.perf_counter() - start)


def datasets_map(data: Path, folder: Path) -> Result:
    """Timed without Python's start and imports, and making no label masks; meshtune's time has their equivalents."""
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.MODEL)

    def tokenize(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        chats = list(map(job.conversation, batch["question"], batch["answer"]))
        return {"input_ids": tokenizer.apply_chat_template(chats, return_dict=False)}

    start = time.perf_counter()
    rows = datasets.Dataset.from_json(str(data), cache_dir=str(folder))
    rows = rows.map(tokenize, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=rows.column_names)
    seconds = time.perf_counter() - start
    return Result(seconds, tokens=sum(len(chunk.flatten()) for chunk in rows.data.column("input_ids").chunks))


# Packing a step makes the largest matmuls; a row at a time fits the caches better. Which wins depends on the CPU.
PEERS: dict[str, Callable[[Path, Path], Result]] = {
    "plain": partial(plain_loop, rows_per_pass=job.ROWS_PER_STEP),
    "plain-rows": partial(plain_loop, rows_per_pass=1),
    "peft": partial(plain_loop, rows_per_pass=job.ROWS_PER_STEP, lora=True),
    "peft-rows": partial(plain_loop, rows_per_pass=1, lora=True),
    "trl": sft_trainer,
    "torch-save": torch_save,
    "datasets": datasets_map,
}


def main(name: str, data: str, folder: str) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    result = PEERS[name](Path(data), Path(folder))
    Path(folder, "result.json").write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    main(*sys.argv[1:])
