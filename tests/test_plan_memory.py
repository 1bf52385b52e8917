"""The peak memory that `meshtune plan` predicts on CPUs is the one that `meshtune train` then measures."""

import json
import shutil
from pathlib import Path

import pytest
from launch import Job, write_rows

# docs/parallelism.md states this bound.
MAX_ERROR = 0.1
# A narrow model with a wide MLP takes much memory for little computation. In a full fine-tune on one rank, the training
# state and the activations take about 400 MiB each, and the process itself 140 MiB.
MODEL = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 8192,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
# Adam's moments take memory only once the first update has written them.
STEPS = 2
ROW_LENGTH = 256
ROWS_PER_MICRO_BATCH = 2
SETTINGS = {
    "model.init": "random",
    "train.max_steps": STEPS,
    "train.micro_batch_tokens": ROWS_PER_MICRO_BATCH * ROW_LENGTH,
}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, {}, id="full"),
        pytest.param(1, {"lora.rank": 8}, id="lora"),
        pytest.param(1, {"lora.rank": 8, "model.quantize": "nf4"}, id="qlora"),
        pytest.param(1, {"train.freeze": ["*.embed_tokens.*", "*.layers.[0-3].*"]}, id="half-frozen"),
        pytest.param(1, {"train.recompute": "full"}, id="full-recomputation"),
        pytest.param(2, {"parallel.zero": 3}, id="zero3"),
        pytest.param(2, {"parallel.tensor": 2, "train.recompute": "selective"}, id="tensor-selective-recomputation"),
        pytest.param(2, {"parallel.pipeline": 2}, id="pipeline"),
    ],
)
def test_predicted_peak_is_near_the_measured_one(tmp_path: Path, ranks: int, settings: dict[str, object]) -> None:
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(MODEL))
    # A step has a full micro-batch for each rank, because the prediction is for the fullest one.
    rows_per_step = ranks * ROWS_PER_MICRO_BATCH
    rows = [{"input_ids": list(range(first, first + ROW_LENGTH))} for first in range(STEPS * rows_per_step)]
    write_rows(tmp_path / "rows.jsonl", rows)
    job = Job(tmp_path, SETTINGS | settings | {"train.global_batch_size": rows_per_step})

    predicted = json.loads(job.command("plan", "--ranks", ranks, "--json").stdout)["peak_memory_bytes"]
    run = job.train(ranks=ranks)
    measured = max(run.curve("peak_memory_bytes"))
    # The checkpoint and the export take 400 MB, and pytest keeps the folders of its last three runs.
    shutil.rmtree(run.folder)
    assert predicted == pytest.approx(measured, rel=MAX_ERROR)
