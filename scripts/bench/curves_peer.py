"""transformers' side of the loss curves: the plain loop, a row at a time, with transformers' attention and schedule."""

from functools import partial
from pathlib import Path

import torch
import transformers

from . import loop
from .job import Job, Losses


def train(job: Job, test: Path, test_rows: int, learning_rate: float, warmup_steps: int) -> Losses:
    model = loop.load(job.model, "sdpa")
    held_out = loop.read_rows(job.model, test, test_rows)
    optimizer = loop.make_optimizer(model, learning_rate)
    loss_of = partial(loop.summed_loss, model)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup_steps, job.steps)

    def test_loss() -> float:
        model.eval()
        with torch.no_grad():
            loss = sum(float(loss_of([row])) for row in held_out) / loop.label_count(held_out)
        model.train()
        print(f"transformers, test loss {loss:.6f}", flush=True)
        return loss

    steps = loop.read_steps(job.model, job.data, job.steps)
    before = test_loss()
    losses = []
    for number, rows in enumerate(steps, 1):
        losses.append(loop.accumulate(loss_of, rows, 1, loop.label_count(rows)))
        loop.update(model, optimizer)
        schedule.step()
        print(f"transformers, step {number}/{job.steps}: loss {losses[-1]:.6f}", flush=True)
    return Losses(losses, test_before=before, test_after=test_loss())
