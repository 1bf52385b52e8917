"""Counts what one of 8 ranks sends and launches in a step of Llama 3 8B's shape, on the mock driver.

PYTHONPATH=tests:scripts python tests/mock_gpu/count_traffic.py BINARY [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from launch import Job, execute
from mock_build import build_mock_driver
from mock_trace import LAUNCHES, bytes_sent, collectives, last_step
from test_layouts import LLAMA_3_8B
from transformers import LlamaConfig, LlamaForCausalLM

RANKS, ROWS, ROW_TOKENS = 8, 16, 8192
JOB = {
    "data.max_length": ROW_TOKENS + 1,
    "train.device": "cuda",
    "train.precision": "bf16",
    "train.global_batch_size": ROWS,
    "train.micro_batch_tokens": ROW_TOKENS,
    "train.max_steps": 2,
}


def write_model_of_zeros(folder, config):
    """The weights are one hole in a sparse file, which is much faster to read than random ones are to draw."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        weights = LlamaForCausalLM(LlamaConfig(**config)).state_dict()
    entries, end = {}, 0
    for name, weight in weights.items():
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def count(folder, binary, settings):
    preload = [f"{name}={value}" for name, value in build_mock_driver(folder).items()]
    write_model_of_zeros(folder / "model", LLAMA_3_8B | {"max_position_embeddings": ROW_TOKENS + 1})
    Job(folder, JOB)
    (folder / "rows.jsonl").write_text(f"{json.dumps({'input_ids': [7] * (ROW_TOKENS + 1)})}\n" * ROWS)
    execute(["mpirun", "-np", RANKS, "env", *preload, binary, "bench", "job.toml", *settings], folder)
    step = last_step(folder)
    calls = list(collectives(step))
    return {
        "bytes for a token": bytes_sent(step, RANKS) / (ROWS * ROW_TOKENS),
        "bytes in reduce-scatters and sends": bytes_sent(step, RANKS, ["reduce-scatter", "send"]),
        "collectives": len(calls),
        "of which beside a product": sum(call.is_overlapped for call in calls),
        "launches": sum(line[0] in LAUNCHES for line in step),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(count(Path(scratch), Path(sys.argv[1]).resolve(), sys.argv[2:]), indent=1))
