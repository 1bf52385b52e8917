"""The mesh and the memory settings change no number beyond rounding, and a stop changes none at all."""

import pytest
from launch import Job, assert_identical, assert_same_within_rounding, write_rows
from tiny import save_inputs, token_rows

LORA = {"lora.rank": 3, "lora.alpha": 6}
# The first two begin alike, and rows with no prefix are mixed in.
PREFIXES = [range(50, 62), [*range(50, 56), *range(90, 99)], range(120, 130), ()]
ONE_KV_HEAD = {"num_attention_heads": 4, "num_key_value_heads": 1}


def layout(text):
    """Overrides from short words: "zero=2" stands for "parallel.zero=2"."""
    return [word if "." in word.split("=")[0] else f"parallel.{word}" for word in text.split()]


def compare_with_one_rank(folder, settings, ranks, words):
    write_rows(folder / "held-out.jsonl", token_rows(3, seed=1))
    job = Job(folder, {"data.validation": "held-out.jsonl"} | settings)
    alone = job.train("train.share_prefix=false", to="alone")
    spread = job.train("train.micro_batch_tokens=40", *layout(words), ranks=ranks)
    assert_same_within_rounding(spread, alone)
    return spread, alone


# Each is a family, its config, the arithmetic, the ranks and their layout. The usual three KV heads (in OPT, three
# heads) do not divide by two tensor ranks.
MESHES = {
    "uneven-heads-zero2-sequence": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "pad_token_id": 7},
        {},
        4,
        "tensor=2 zero=2 sequence=true train.recompute=selective",
    ),
    "replicated-kv-interleaved-tied": (
        "qwen3",
        ONE_KV_HEAD | {"tie_word_embeddings": True, "attention_bias": True},
        {},
        4,
        "tensor=2 pipeline=2 schedule=interleaved",
    ),
    "replicated-kv-lora-dropout-zero3": (
        "qwen2",
        ONE_KV_HEAD | {"attention_dropout": 0.2},
        LORA | {"lora.dropout": 0.2},
        4,
        "tensor=2 zero=3 sequence=true train.recompute=full",
    ),
    "dropout-zero-bubble-sequence": (
        "opt",
        {"dropout": 0.2, "attention_dropout": 0.2, "word_embed_proj_dim": 10, "do_layer_norm_before": False},
        {},
        4,
        "tensor=2 pipeline=2 schedule=zero-bubble sequence=true train.recompute=full",
    ),
    "tied-1f1b-zero0": ("qwen2", {"tie_word_embeddings": True}, {}, 4, "pipeline=2 zero=0"),
    "tied-zero-bubble-zero3": ("opt", {}, {}, 4, "pipeline=2 zero=3 schedule=zero-bubble"),
    # Fewer rows than ranks, so one has nothing to compute.
    "zero-group-idle-rank-offload": (
        "mistral",
        {"sliding_window": 6},
        {"train.global_batch_size": 3},
        4,
        "zero=3 zero_group=2 optimizer.offload=true",
    ),
}


@pytest.mark.parametrize(("family", "config", "settings", "ranks", "words"), MESHES.values(), ids=MESHES)
def test_mesh_matches_one_rank(tmp_path, family, config, settings, ranks, words):
    save_inputs(tmp_path, family, **config)
    compare_with_one_rank(tmp_path, settings, ranks, words)


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({"sliding_window": 9}, {}, "tensor=2 zero=1 sequence=true train.recompute=full"),
        ({}, LORA, "pipeline=2 zero=2 schedule=interleaved"),
    ],
    ids=["window-tensor", "lora-pipeline"],
)
def test_several_shared_prefixes(tmp_path, config, settings, words):
    save_inputs(tmp_path, "mistral", token_rows(60, PREFIXES), **config)
    settings = settings | {"train.global_batch_size": 24}
    shared, plain = compare_with_one_rank(tmp_path, settings, 4, f"{words} train.micro_batch_tokens=110")
    assert sum(shared.curve("computed_tokens")) < 0.9 * sum(plain.curve("computed_tokens"))


def test_resume_is_exact_on_three_data_ranks_with_uneven_heads(tmp_path):
    save_inputs(tmp_path, attention_dropout=0.1)
    validation = {"data.validation": "rows.jsonl", "train.validate_first": True, "train.validate_every_steps": 2}
    job = Job(tmp_path, {"parallel.tensor": 2, "parallel.zero": 2, "train.max_steps": 5} | validation)
    assert job.train("--stop-after", 2, ranks=6, code=75).steps() == [1, 2]
    resumed = job.train(ranks=6)
    assert resumed.steps("val_loss") == [0, 2, 3, 4, 5]
    assert_identical(resumed, job.train(to="undisturbed", ranks=6))


def test_resume_keeps_a_lowered_loss_scale(job):
    first_scale = 2**22
    fp16 = ["train.precision=fp16", f"train.loss_scale={first_scale}", "parallel.zero=3"]
    stopped = job.train(*fp16, "--stop-after", 2, ranks=2, code=75)
    assert "step 1 overflowed" in stopped.log and stopped.curve("loss_scale")[-1] < first_scale
    resumed, undisturbed = job.train(*fp16, ranks=2), job.train(*fp16, to="undisturbed", ranks=2)
    assert_identical(resumed, undisturbed)
    # A forgotten scale would be found again, but only by overflowing again.
    assert (stopped.log + resumed.log).count("overflowed") == undisturbed.log.count("overflowed")
