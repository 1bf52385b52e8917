"""transformers' side of the loss curves: the plain loop, a row at a time, with transformers' attention and schedule."""

from functools import partial
from pathlib import Path

import torch
import transformers

from . import loop
from .job import Job


def train(job: Job, test: Path, test_rows: int, rate: float, warmup_steps: int) -> tuple[list[float], list[float]]:
    """Returns each step's loss, and the test loss before and after."""
    model, held_out = loop.load(job.model, "sdpa"), loop.read_rows(job.model, test, test_rows)
    optimizer, loss_of = loop.make_optimizer(model, rate), partial(loop.summed_loss, model)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup_steps, job.steps)

    def test_loss() -> float:
        model.eval()
        with torch.no_grad():
            loss = sum(float(loss_of([row])) for row in held_out) / loop.label_count(held_out)
        model.train()
        print(f"transformers, test loss {loss:.6f}", flush=True)
        return loss

    steps, before, losses = loop.read_steps(job.model, job.data, job.steps), test_loss(), []
    for number, rows in enumerate(steps, 1):
        losses.append(loop.accumulate(loss_of, rows, 1, loop.label_count(rows)))
        loop.update(model, optimizer)
        schedule.step()
        print(f"transformers, step {number}/{job.steps}: loss {losses[-1]:.6f}", flush=True)
    return losses, [before, test_loss()]
