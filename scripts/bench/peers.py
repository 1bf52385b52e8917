"""The PyTorch contestants: `python -m bench.peers NAME MODEL DATA FOLDER STEPS` prints one's result as JSON.

The process that starts one measures its memory.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from . import compiled, loop
from .job import (
    ATTENTION_PROJECTIONS,
    CLIP_NORM,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    ROWS_PER_STEP,
    Job,
    Result,
    conversation,
    timed_steps,
)


def plain_loop(
    job: Job,
    *,
    rows_per_pass: int = ROWS_PER_STEP,
    is_padded: bool = False,
    lora_targets: str | list[str] | None = None,
    experts: str | None = None,
    in_nf4: bool = False,
) -> Result:
    model = loop.load(job.model, experts=experts, in_nf4=in_nf4)
    steps = loop.read_steps(job.model, job.data, job.steps)
    if lora_targets:
        import peft

        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=lora_targets)
        model = peft.get_peft_model(model, config).get_base_model()
    return loop.train(model, partial(loop.padded_loss if is_padded else loop.summed_loss, model), steps, rows_per_pass)


def sharded_loop(job: Job, *, rows_per_pass: int, holds_whole: bool = False) -> Result:
    from . import fsdp  # Imported here, so that its imports add to no other peer's memory.

    return fsdp.train(job, rows_per_pass, holds_whole)


def sft_trainer(job: Job) -> Result:
    import datasets
    import trl

    steps = loop.read_steps(job.model, job.data, job.steps)
    seconds: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    # TRL's defaults would spend time on padding and recomputation, so this takes one row a pass and recomputes nothing.
    settings = trl.SFTConfig(
        output_dir=str(job.folder),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ROWS_PER_STEP,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        train_sampling_strategy="sequential",
        max_steps=job.steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP_NORM,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        model=loop.load(job.model, "sdpa"),
        args=settings,
        train_dataset=datasets.Dataset.from_list([row for rows in steps for row in rows]),
        callbacks=[Stopwatch()],
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return timed_steps(losses, loop.token_counts(steps), seconds)


def torch_save(job: Job) -> Result:
    """The median of three, each with an fsync, without which the checkpoint would not survive a lost node."""
    model = loop.load(job.model)
    file = job.folder / "checkpoint.pt"
    seconds = []
    optimizer = loop.make_optimizer(model)
    loop.summed_loss(model, loop.read_rows(job.model, job.data, 1)).backward()
    loop.update(model, optimizer)
    for _ in range(3):
        start = time.perf_counter()
        with file.open("wb") as output:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, output)
            output.flush()
            os.fsync(output.fileno())
        seconds.append(time.perf_counter() - start)
        file.unlink()
    return Result(median(seconds))


def datasets_map(job: Job) -> Result:
    """Timed without Python's start and imports, and making no label masks; meshtune's time has their equivalents."""
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)

    def tokenize(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        chats = list(map(conversation, batch["question"], batch["answer"]))
        return {"input_ids": tokenizer.apply_chat_template(chats, return_dict=False)}

    start = time.perf_counter()
    rows = datasets.Dataset.from_json(str(job.data), cache_dir=str(job.folder))
    rows = rows.map(tokenize, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=rows.column_names)
    seconds = time.perf_counter() - start
    return Result(seconds, tokens=sum(len(chunk.flatten()) for chunk in rows.data.column("input_ids").chunks))


attention_lora = partial(plain_loop, lora_targets=ATTENTION_PROJECTIONS)
# Packing a step makes the largest matmuls; a row at a time fits the caches better. Which wins depends on the CPU.
PEERS: dict[str, Callable[[Job], Result]] = {
    "plain": plain_loop,
    "plain-rows": partial(plain_loop, rows_per_pass=1),
    "padded": partial(plain_loop, is_padded=True),
    "compiled-rows": compiled.train,
    "fsdp2": partial(sharded_loop, rows_per_pass=ROWS_PER_STEP),
    "fsdp2-rows": partial(sharded_loop, rows_per_pass=1),
    "fsdp2-held": partial(sharded_loop, rows_per_pass=1, holds_whole=True),
    "peft": partial(plain_loop, lora_targets="all-linear"),
    "peft-rows": partial(plain_loop, rows_per_pass=1, lora_targets="all-linear"),
    "bitsandbytes": partial(plain_loop, lora_targets="all-linear", in_nf4=True),
    "bitsandbytes-rows": partial(plain_loop, rows_per_pass=1, lora_targets="all-linear", in_nf4=True),
    "grouped": partial(attention_lora, experts="grouped_mm"),
    "grouped-rows": partial(attention_lora, experts="grouped_mm", rows_per_pass=1),
    "eager": partial(attention_lora, experts="eager"),
    "eager-rows": partial(attention_lora, experts="eager", rows_per_pass=1),
    "trl": sft_trainer,
    "torch-save": torch_save,
    "datasets": datasets_map,
}


def main(name: str, model: str, data: str, folder: str, steps: str) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    result = PEERS[name](Job(model, Path(data), Path(folder), int(steps)))
    print(f"\n{json.dumps(asdict(result))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
