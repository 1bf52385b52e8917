"""The plain loop under FSDP2, on two ranks that talk through gloo."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from . import loop
from .job import Job, Result
from .loop import Row

RANKS = 2


class SummedLoss(torch.nn.Module):  # type: ignore[misc]
    """FSDP gathers the embedding and the head when its root is called, so one call must cover both."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: list[Row]) -> Any:
        return loop.summed_loss(self.model, rows)


def rows_of_rank(rows: list[Row], rank: int) -> list[Row]:
    """Assigns the rows by length in zigzag order, so that ranks get equally many rows and similar token counts."""
    order = [*range(RANKS), *reversed(range(RANKS))]
    by_length = sorted(rows, key=lambda row: len(row["input_ids"]))
    return [row for index, row in enumerate(by_length) if order[index % len(order)] == rank]


def run_rank(rank: int, job: Job, rows_per_pass: int, holds_whole: bool, results: Any) -> None:
    """With `holds_whole`, weights and gradients stay unsharded through a step, so each is communicated only once."""
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // RANKS, 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(job.folder / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    root = SummedLoss(loop.load(job.model))
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in [*root.model.model.layers, root]:
        fully_shard(module, mesh=mesh, reshard_after_forward=module is not root and not holds_whole)
    optimizer = loop.make_optimizer(root)

    def step(rows: list[Row]) -> float:
        # FSDP averages the ranks' gradients, so each rank divides by an even share of the labels.
        labels = loop.label_count(rows) / RANKS
        own = rows_of_rank(rows, rank)
        loss = torch.tensor(0.0)
        for part, is_last in ((own[:-rows_per_pass], False), (own[-rows_per_pass:], True)):
            root.set_requires_gradient_sync(is_last or not holds_whole)
            root.set_reshard_after_backward(is_last or not holds_whole)
            loss += loop.accumulate(root, part, rows_per_pass, labels)
        loop.update(root, optimizer)
        dist.all_reduce(loss)
        return float(loss) / RANKS

    result = loop.timed(step, loop.read_steps(job.model, job.data, job.steps))
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def train(job: Job, rows_per_pass: int, holds_whole: bool) -> Result:
    # Forking spares each rank the imports, and is safe since this process has computed nothing.
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(
        run_rank, (job, rows_per_pass, holds_whole, results), RANKS, start_method="fork"
    )
    result: Result = results.get()
    return result
