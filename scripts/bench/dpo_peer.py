"""TRL's DPOTrainer: `python -m bench.dpo_peer OPTIONS` takes `main`'s arguments as JSON, and prints its result so."""

import json
import os
import sys
import time
from dataclasses import asdict

import datasets
import torch
import transformers
import trl

from . import loop
from .dpo import MAX_LENGTH, PAIRS_PER_STEP, TEMPLATE, VALIDATE_EVERY_STEPS
from .job import CLIP_NORM, Result


def read_pairs(path: str) -> datasets.Dataset:
    with open(path) as lines:
        return datasets.Dataset.from_list([json.loads(line) for line in lines])


def main(
    model: str, pairs: str, folder: str, learning_rate: float, pairs_per_pass: int, precompute: bool, test: str = ""
) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    config = trl.DPOConfig(
        f"{folder}/trl",
        beta=0.1,
        max_length=MAX_LENGTH,
        precompute_ref_log_probs=precompute,
        per_device_train_batch_size=pairs_per_pass,
        per_device_eval_batch_size=pairs_per_pass,
        gradient_accumulation_steps=PAIRS_PER_STEP // pairs_per_pass,
        gradient_checkpointing=False,
        num_train_epochs=1,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP_NORM,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        eval_strategy="steps" if test else "no",
        eval_steps=VALIDATE_EVERY_STEPS,
        eval_on_start=bool(test),
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    policy = loop.load(model, "sdpa")
    # To compute the scores ahead, TRL uses the model itself, and so holds no second one.
    reference = None if precompute else loop.load(model, "sdpa")
    train_set = read_pairs(pairs)
    test_set = read_pairs(test) if test else None
    start = time.perf_counter()
    trainer = trl.DPOTrainer(
        policy, reference, config, train_dataset=train_set, eval_dataset=test_set, processing_class=tokenizer
    )
    trainer.train()
    seconds = time.perf_counter() - start
    history = trainer.state.log_history
    steps = [record for record in history if "loss" in record]
    result = Result(seconds, 0, int(steps[-1]["num_tokens"]), [float(step["loss"]) for step in steps])
    fields = ("step", "eval_loss", "eval_rewards/accuracies")
    validations = [[record[field] for field in fields] for record in history if "eval_loss" in record]
    print(f"\n{json.dumps([asdict(result), validations])}")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
