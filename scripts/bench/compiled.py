"""The plain loop under torch.compile, a row at a time."""

from functools import partial

import torch

from . import loop
from .job import Job, Result


def train(job: Job) -> Result:
    """Compiles each layer, and the head with the loss. The layers share one graph, so that takes one layer's time.

    PyTorch keeps the compiled code in its own cache, TORCHINDUCTOR_CACHE_DIR, for later rounds and runs.
    """
    model = loop.load(job.model)
    steps = loop.read_steps(job.model, job.data, job.steps)
    for layer in model.model.layers:
        layer.compile(dynamic=True, fullgraph=True)
    loss_of = partial(loop.summed_loss, model, score=torch.compile(loop.head_loss, dynamic=True, fullgraph=True))

    def graphs() -> int:
        return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    # A graph may hold for only a range of lengths, so the ends of the range come first.
    rows = sorted((row for rows in steps for row in rows), key=lambda row: len(row["input_ids"]))
    loop.accumulate(loss_of, [rows[0], rows[-1]], 1, 1)
    model.zero_grad()
    before = graphs()
    result = loop.train(model, loss_of, steps, 1)
    if graphs() == before:
        return result
    # Some row needed a graph of its own, which spoilt the timing. By now every row has one.
    model.load_state_dict(loop.load(job.model).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        return loop.train(model, loss_of, steps, 1)
