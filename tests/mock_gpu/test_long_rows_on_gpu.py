"""What long rows hold on a GPU and on its host, and what their copies overlap."""

import json

import pytest
from launch import Run, write_rows
from mock_models import LAYERS, SIZES
from mock_trace import collectives, last_step, trace, waits_during

QLORA = ["lora.rank=8", "model.quantize=nf4"]
CONTEXT = ["parallel.context=2", "parallel.zero=3"]


@pytest.mark.parametrize(
    ("family", "length", "ranks", "settings"),
    [
        ("qwen3", 500_000, 1, QLORA),
        ("qwen3", 4_200_000, 2, CONTEXT),
        ("qwen3_5_text", 500_000, 1, []),
        ("qwen3_5_text", 500_000, 2, CONTEXT),
        ("gemma4_text", 300_000, 2, CONTEXT),
        ("gpt_oss", 500_000, 2, [*CONTEXT, "parallel.expert=2", "train.balance_loss=0.1"]),
    ],
)
def test_the_plan_holds_for_a_long_row(run, tmp_path, family, length, ranks, settings):
    settings = [*settings, f"data.max_length={length}", "train.recompute=offload", "train.max_steps=1"]
    sizes = {"family": family, "model": {"max_position_embeddings": length}, "rows": 1}
    measured = json.loads(run("bench", *settings, ranks=ranks, **sizes).stdout)["peak_memory_bytes"]
    rows = write_long_row(tmp_path, length)
    planned = json.loads(run("plan", *settings, rows, "--ranks", ranks, "--json", **sizes).stdout)["peak_memory_bytes"]
    assert measured <= planned < 1.3 * measured


def test_heads_of_512_take_rows_up_to_the_kernels_offsets_and_no_longer(run):
    def bench(length, **options):
        model = {"max_position_embeddings": length, "head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
        settings = [f"data.max_length={length}", "train.recompute=offload", "train.max_steps=1"]
        return run("bench", *settings, family="qwen3", model=model, rows=1, **options)

    bench(2_100_000)
    assert "takes at most 4194304" in bench(4_194_305, code=2).stderr


def write_long_row(folder, length):
    return f"data.train={write_rows(folder / 'long.jsonl', [{'input_ids': [7] * length}])}"


def test_under_offload_a_gpus_memory_grows_with_neither_the_layers_nor_the_mlp(run):
    def peak(**model):
        settings = ["data.max_length=1000000", "train.recompute=offload", "train.max_steps=1"]
        done = run("bench", *settings, model={"max_position_embeddings": 2**20} | model, rows=1)
        return json.loads(done.stdout)["peak_memory_bytes"]

    assert peak(num_hidden_layers=24, intermediate_size=2048) < 1.15 * peak()


def test_offloaded_inputs_travel_beside_the_computation(run, tmp_path):
    length = 40_001
    settings = [write_long_row(tmp_path, length), f"data.max_length={length}", "train.max_steps=3"]
    run("train", *settings, "train.recompute=offload", model={"max_position_embeddings": length}, rows=1)
    assert Run(tmp_path / "run").steps() == [1, 2, 3]
    step = last_step(tmp_path)
    assert waits_during(step) == ["pageable"]
    for verb in ("offload", "fetch"):
        copies = list(collectives(step, [verb]))
        assert sum(copy.elements for copy in copies) == (LAYERS - 1) * (length - 1) * SIZES["hidden_size"] * 2
        assert all(copy.is_overlapped for copy in copies)
    # The first step pins all the memory that is needed.
    lines = trace(tmp_path)
    first_fetch = next(index for index, line in enumerate(lines) if line[0] == "fetch")
    chunk = max(copy.elements for copy in copies)
    assert ["pin", "-1", str(chunk)] in lines[:first_fetch] and ["pin", "-1", str(chunk)] not in step


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_moe_text", "gpt_oss", "opt"])
def test_a_context_rank_may_have_no_tokens(run, tmp_path, family):
    write_rows(tmp_path / "short.jsonl", [{"input_ids": [5, 6]}] * 2)
    run("train", "data.train=short.jsonl", "train.max_steps=2", *CONTEXT, family=family, rows=1, ranks=2)
    assert Run(tmp_path / "run").steps() == [1, 2]
