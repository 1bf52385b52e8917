"""Times `meshtune bench` and transformers on the same GPU, in alternating runs."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from . import models
from .node import PART_SECONDS, Node, Settings
from .report import Failure, Report, Status, Unavailable

# The first step is not timed.
STEPS = 3
GPU_ROUNDS = 2
CPU_ROUNDS = 1
# A GPU that has nothing queued for more of a step than this is waiting for the host.
MAX_IDLE_SHARE = 0.02
Result = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    name: str
    model: models.Config
    rows: int
    length: int
    lora_rank: int | None
    # transformers starts with this many rows a pass, and takes fewer if they do not fit.
    peer_rows_per_pass: int
    # These three are for an H100. The ratio is meshtune's speed over that of transformers.
    min_tokens_per_s: int | None = None
    target_tokens_per_s: int | None = None
    target_ratio: float | None = None


def qwen2(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, tied: bool) -> models.Config:
    return {
        "model_type": "qwen2",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
        "rope_theta": 1e6,
    }


FULL = Benchmark(
    name="Qwen2.5-1.5B",
    model=qwen2(vocab=151_936, hidden=1536, mlp=8960, layers=28, heads=12, kv_heads=2, tied=True),
    rows=512,
    length=1024,
    lora_rank=None,
    peer_rows_per_pass=8,
    min_tokens_per_s=50_000,
    target_tokens_per_s=55_000,
    target_ratio=1.3,
)
LORA = Benchmark(
    name="Qwen2.5-7B LoRA",
    model=qwen2(vocab=152_064, hidden=3584, mlp=18_944, layers=28, heads=28, kv_heads=4, tied=False),
    rows=32,
    length=4096,
    lora_rank=16,
    peer_rows_per_pass=1,
    min_tokens_per_s=15_000,
    target_tokens_per_s=17_000,
)
EXPERTS = Benchmark(
    name="Qwen3-30B-A3B, 4 layers",
    model=qwen2(vocab=151_936, hidden=2048, mlp=6144, layers=4, heads=32, kv_heads=4, tied=False)
    | {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    rows=64,
    length=4096,
    lora_rank=None,
    peer_rows_per_pass=2,
)


def shrunk(benchmark: Benchmark) -> Benchmark:
    model = qwen2(vocab=101, hidden=32, mlp=64, layers=2, heads=4, kv_heads=2, tied=benchmark.lora_rank is None)
    if "num_experts" in benchmark.model:
        model = benchmark.model | model | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 16}
    return replace(benchmark, name="tiny stand-in", model=model, rows=2 * benchmark.peer_rows_per_pass, length=16)


def time_meshtune(node: Node, benchmark: Benchmark, job: Path) -> Result:
    settings: Settings = {
        "train.precision": "bf16",
        "train.global_batch_size": benchmark.rows,
        "train.max_steps": STEPS,
        "data.max_length": benchmark.length,
    }
    if benchmark.lora_rank:
        settings |= {"lora.rank": benchmark.lora_rank, "lora.alpha": 2 * benchmark.lora_rank}
    result = json.loads(node.meshtune(["bench", str(job)], settings, seconds=PART_SECONDS / 2).expect())
    peak = f", {result['share_of_peak']:.0%} of peak" if result["share_of_peak"] else ""
    return dict(result, method=f"{result['micro_batch_tokens']} tokens a pass{peak}")


def host_keeps_up(results: list[Result]) -> str:
    idle = min(result["gpu_idle_share"] for result in results)
    found = f"the GPU waited for the host {idle:.1%} of the time (limit {MAX_IDLE_SHARE:.0%})"
    if idle > MAX_IDLE_SHARE:
        raise Failure(found)
    return found


def time_transformers(node: Node, benchmark: Benchmark, job: Path) -> Result:
    task = vars(benchmark) | {"folder": str(job.parent), "device": node.device, "steps": STEPS}
    output = node.run([sys.executable, "-B", "-m", "gpu_check.peer", json.dumps(task)], PART_SECONDS / 2).expect()
    result: Result = json.loads(output.splitlines()[-1])
    if "unavailable" in result:
        raise Unavailable(Status.NOT_MEASURED, result["unavailable"])
    return result


@dataclass
class Contestant:
    time_once: Callable[[Node, Benchmark, Path], Result]
    results: list[Result] = field(default_factory=list)
    problem: Exception | None = None

    def speed(self) -> float:
        if self.problem:
            raise self.problem
        speed: float = median(result["tokens_per_s"] for result in self.results)
        if not speed > 0:
            raise Failure(f"the speed was {speed}")
        return speed

    def summary(self) -> str:
        speed = self.speed()
        last = self.results[-1]
        runs = " ".join(f"{result['tokens_per_s']:,.0f}" for result in self.results)
        return f"{speed:,.0f} tokens/s (runs: {runs}), {last['peak_memory_bytes'] / 2**30:.1f} GiB, {last['method']}"


def run(report: Report, node: Node, benchmark: Benchmark) -> None:
    """A speed below its target is shown, and is no failure: the GPU may not be an H100."""
    benchmark = benchmark if node.on_gpu else shrunk(benchmark)
    job = models.write_model(node.new_folder(), benchmark.model)
    ours = Contestant(time_meshtune)
    theirs = Contestant(time_transformers)
    for _ in range(GPU_ROUNDS if node.on_gpu else CPU_ROUNDS):
        started = time.monotonic()
        for contestant in (ours, theirs):
            if contestant.problem:
                continue
            try:
                contestant.results.append(contestant.time_once(node, benchmark, job))
            except Exception as problem:  # Raised again in its line of the table.
                contestant.problem = problem
        if node.seconds_left() < 1.2 * (time.monotonic() - started):
            break

    def ratio() -> str:
        target = f"; H100 target {benchmark.target_ratio}" if benchmark.target_ratio else ""
        if ours.problem or theirs.problem:
            raise Unavailable(Status.NOT_MEASURED, f"needs both speeds{target}")
        return f"{ours.speed() / theirs.speed():.2f} times transformers{target}"

    targets = ""
    if benchmark.target_tokens_per_s:
        targets = f"; H100 target {benchmark.target_tokens_per_s:,}, floor {benchmark.min_tokens_per_s:,}"
    report.check(f"{benchmark.name}: meshtune", lambda: f"{ours.summary()}{targets}")
    if ours.results and ours.results[0].get("gpu_idle_share") is not None:
        report.check(f"{benchmark.name}: launch overhead", lambda: host_keeps_up(ours.results))
    report.check(f"{benchmark.name}: transformers", theirs.summary)
    report.check(f"{benchmark.name}: ratio", ratio)
