"""DPO's host waits and memory on a GPU."""

import json

import pytest
from launch import Run, write_rows
from mock_trace import COMPUTE_STREAM, last_step, waits_during
from tiny import token_pairs


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", ["dpo.loss=sigmoid", "train.deterministic=true"], 1),
        ("qwen3_5_text", ["dpo.loss=hinge", "parallel.context=2", "lora.rank=8", "model.quantize=nf4"], 2),
    ],
)
def test_a_step_of_pairs_waits_for_the_gpu_once(run, tmp_path, family, settings, ranks):
    write_rows(tmp_path / "pairs.jsonl", token_pairs(32, [range(10, 60)]))
    run("train", "data.train=pairs.jsonl", *settings, family=family, ranks=ranks)
    assert Run(tmp_path / "run").steps("reward_margin") == [1, 2, 3, 4]
    # The step's totals are the objective's eight sums and the gradient's norm.
    step_end = ["download", COMPUTE_STREAM, str(9 * 8)]
    assert waits_during(last_step(tmp_path, step_end), step_end) == ["pageable"]


def test_no_second_model_and_no_full_logits_are_held(run):
    def peak(*settings, rows):
        model = {"vocab_size": 150_000, "max_position_embeddings": 8192}
        done = run("bench", "data.max_length=8192", "train.max_steps=1", *settings, model=model, rows=rows)
        return json.loads(done.stdout)["peak_memory_bytes"]

    assert peak("dpo.beta=0.1", rows=1) < 1.02 * peak(rows=2)
