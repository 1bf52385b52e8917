"""A benchmark in transformers, with SDPA and fused AdamW, uncompiled. Takes it as JSON, and prints JSON.

Like meshtune, it computes in bf16 and keeps the trained weights and their moments in fp32.
"""

import contextlib
import gc
import json
import resource
import sys
import time
from typing import Any

Task = dict[str, Any]


def build(task: Task, recompute: bool) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(task["folder"], use_cache=False)
    rank = task["lora_rank"]
    dtype = torch.bfloat16 if rank else torch.float32
    with torch.device(task["device"]):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=dtype)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    return model.train()


def measure(task: Task, rows_per_pass: int, recompute: bool) -> dict[str, Any]:
    import torch
    import transformers

    model = build(task, recompute)
    device = task["device"]
    seconds = []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0.0, fused=True)
    for _ in range(task["steps"]):
        batch = torch.randint(task["model"]["vocab_size"], (task["rows"], task["length"]), device=device)
        started = time.perf_counter()
        for ids in batch.split(rows_per_pass):
            with torch.autocast(device, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            (loss * len(ids) / len(batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # Reading the value waits for the GPU.
        if not norm.isfinite().item():
            sys.exit("error: the gradient is not finite")
        seconds.append(time.perf_counter() - started)

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    method = f"{rows_per_pass * task['length']} tokens a pass"
    if recompute:
        method += ", recomputed"
    return {
        "tokens_per_s": task["rows"] * task["length"] * len(seconds[1:]) / sum(seconds[1:]),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else resident,
        "method": f"{method}, version {transformers.__version__}",
    }


def measure_what_fits(task: Task) -> dict[str, Any]:
    import torch

    rows = task["peer_rows_per_pass"]
    while rows:
        with contextlib.suppress(torch.OutOfMemoryError):
            return measure(task, rows, recompute=False)
        rows //= 2
        gc.collect()
        torch.cuda.empty_cache()
        if task["device"] == "cuda":
            torch.cuda.reset_peak_memory_stats()
    return measure(task, 1, recompute=True)


def main(task: Task) -> dict[str, Any]:
    packages = ["transformers", "torch"]
    if task["lora_rank"]:
        packages.append("peft")
    for name in packages:
        try:
            __import__(name)
        except ImportError as error:
            return {"unavailable": f"python3 cannot import {name}: {' '.join(str(error).split())[:200]}"}
    return measure_what_fits(task)


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
