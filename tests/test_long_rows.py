"""Context parallelism, tiles and offload, on rows that are very long or shorter than the axis."""

import json
import random

import pytest
import torch
import transformers
from launch import Job, assert_same_within_rounding, meshtune, only_error, write_config, write_rows
from tiny import GEMMA4_EXPERTS, NOT_TRAINED, VOCAB_SIZE, save_inputs

from gpu_check.long_rows import QWEN3_8B

GIB = 2**30
LORA = {"lora.rank": 3, "lora.alpha": 6, "lora.dropout": 0.2}
WINDOWS_ONLY = {"sliding_window": 5, "layer_types": ["sliding_attention"] * 2, "num_hidden_layers": 2}


def rows_of(lengths, unlabelled=lambda length: length // 3):
    rng = random.Random(0)
    rows = [rng.choices(range(3, VOCAB_SIZE), k=length) for length in lengths]
    starts = [max(1, unlabelled(length)) for length in lengths]
    return [
        {"input_ids": ids, "labels": [NOT_TRAINED] * start + ids[start:]}
        for ids, start in zip(rows, starts, strict=True)
    ]


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("opt", {"dropout": 0.2, "word_embed_proj_dim": 10}, {}),
        ("olmo2", {}, LORA | {"model.quantize": "nf4"}),
        ("gemma4_text", GEMMA4_EXPERTS, {}),
        ("qwen3_5_moe_text", {}, {"train.balance_loss": 0.5}),
    ],
)
def test_a_rank_may_have_no_labels_or_no_tokens(tmp_path, family, config, settings):
    save_inputs(tmp_path, family, rows_of([2, 3, 6, 2], lambda length: length - 1), **config)
    job = Job(tmp_path, settings | {"train.global_batch_size": 1, "data.validation": "rows.jsonl"})
    spread = job.train("parallel.context=3", "parallel.zero=3", ranks=3)
    alone = job.train(to="alone")
    assert_same_within_rounding(spread, alone)
    assert spread.curve("computed_tokens") == alone.curve("computed_tokens")


@pytest.mark.parametrize(
    ("family", "config", "settings", "lengths", "layout"),
    [
        # An odd length leaves the second tensor rank a token short.
        ("gpt_neox", {"hidden_dropout": 0.2}, {}, [3302, 40], ["tensor=2", "sequence=true"]),
        ("gemma4_text", {}, LORA, [3300, 1500], ["pipeline=2", "schedule=zero-bubble"]),
        # The ranks have three tiles and one, and the balance loss spans a row's tiles.
        ("gpt_oss", WINDOWS_ONLY, {"train.balance_loss": 0.5}, [8500, 30], ["expert=2"]),
        ("qwen3_5_text", {}, {}, [4500, 30], ["context=2", "zero=3"]),
    ],
)
def test_tiles_change_no_result(tmp_path, family, config, settings, lengths, layout):
    save_inputs(tmp_path, family, rows_of(lengths), max_position_embeddings=9000, **config)
    job = Job(tmp_path, settings | {"data.max_length": 9000, "train.max_steps": 2, "data.validation": "rows.jsonl"})
    in_tiles = job.train("train.recompute=offload", *(f"parallel.{setting}" for setting in layout), ranks=2)
    whole = job.train(to="whole")
    assert_same_within_rounding(in_tiles, whole)
    assert in_tiles.curve("balance_loss") == pytest.approx(whole.curve("balance_loss"), rel=1e-5)


def test_a_row_of_four_million_tokens_gives_the_loss_of_transformers(tmp_path):
    length, labels = 4_200_000, 20
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    (row,) = rows_of([length], lambda length: length - labels)
    config = sizes | {"sliding_window": 5, "num_hidden_layers": 1, "max_position_embeddings": length}
    save_inputs(tmp_path, "mistral", [row], **config)
    job = Job(tmp_path, {"data.max_length": length, "train.max_steps": 1, "train.recompute": "offload"})
    (step,) = job.train("parallel.context=2", ranks=2).records("loss")

    # The labels see only the row's end.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    end = {key: torch.tensor([values[-2 * labels :]]) for key, values in row.items()}
    loss = model(**end, position_ids=torch.arange(length - 2 * labels, length)[None]).loss
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert step["tokens"] == length
    assert "larger than the limit of 16 MiB" in only_error(job.command("prepare", "data.max_length=99", code=2).stderr)


def plan(folder, ranks, length, *settings):
    (folder / "config.json").write_text(json.dumps(QWEN3_8B))
    write_config(folder / "job.toml", {"model.path": ".", "data.max_length": length, "train.global_batch_size": 1})
    arguments = ["--ranks", ranks, "--gpu", "h100", "--json", *settings]
    return json.loads(meshtune("plan", "job.toml", *arguments, cwd=folder).stdout)


def test_the_plan_fits_a_million_tokens_on_a_node(tmp_path):
    written = plan(tmp_path, 8, 2**20, "parallel.context=8", "parallel.zero=3", "train.recompute=offload")
    assert written["fits"] and written["peak_memory_bytes"] <= 50 * GIB and written["advice"] is None
    # All layers but the last keep a gibibyte each on the host.
    assert written["host_memory_bytes"] > 35 * GIB
    chosen = plan(tmp_path, 8, 2**20, "parallel.auto=true")
    assert chosen["fits"] and chosen["layouts"][0]["context"] > 1


def test_the_plan_fits_half_a_million_tokens_on_one_gpu_with_qlora(tmp_path):
    qlora = ["lora.rank=16", "model.quantize=nf4", "train.recompute=offload", "--memory", "80GiB"]
    assert plan(tmp_path, 1, 500_000, *qlora, "--host-memory", "256GiB")["fits"]
    assert "of host memory on a node" in plan(tmp_path, 1, 500_000, *qlora, "--host-memory", "64GiB")["advice"]


def test_what_is_advised_for_a_long_row_fits(tmp_path):
    def remedies(ranks):
        found = plan(tmp_path, ranks, 2**20, *written)
        assert not found["fits"] and "The longest row, of 1048576 tokens, does not fit" in found["advice"]
        return found["advice"].split("What would fit: ")[1].removesuffix(".").split("; or ")

    written = ["parallel.zero=3", "train.recompute=full"]
    overrides, shorter = remedies(8)
    assert plan(tmp_path, 8, 2**20, *written, *overrides.split())["fits"]
    assert plan(tmp_path, 8, 2**20, *written, shorter.split()[0])["fits"]
    # On two ranks, not even the weights and the optimizer's state fit.
    (layout,) = remedies(2)
    overrides, more_ranks = layout.split(" on ")[:2]
    more = plan(tmp_path, int(more_ranks.split()[0]), 2**20, *written, *overrides.split(), "--host-memory", "9TiB")
    assert more["fits"]


def test_a_row_that_fits_is_not_blamed_for_a_large_micro_batch(tmp_path):
    found = plan(tmp_path, 8, 2048, "train.global_batch_size=512", "train.micro_batch_tokens=65536", "parallel.zero=3")
    assert not found["fits"] and found["advice"] is None


def test_the_automatic_layout_shares_a_row_that_outweighs_its_step(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [7] * length} for length in [50_000] + [500] * 255])
    settings = [f"data.train={rows}", f"data.cache_dir={tmp_path}", "train.global_batch_size=256", "parallel.auto=true"]
    first = plan(tmp_path, 8, 65536, *settings)["layouts"][0]
    assert first["context"] * first["tensor"] >= 4
