"""The mesh and the memory settings change no result beyond rounding, and a stop changes none at all."""

from dataclasses import dataclass, field

import pytest
from launch import Job, assert_identical, assert_same_within_rounding, write_rows
from tiny import GEMMA4_EXPERTS, save_inputs, token_rows

LORA = {"lora.rank": 3, "lora.alpha": 6}
# The first two begin alike, and rows with no prefix are mixed in.
PREFIXES = [range(50, 62), [*range(50, 56), *range(90, 99)], range(120, 130), ()]
ONE_KV_HEAD = {"num_attention_heads": 4, "num_key_value_heads": 1}


@dataclass
class MeshCase:
    family: str
    ranks: int
    # Overrides that must change no result. "zero=2" stands for "parallel.zero=2".
    layout: str
    # Changes to the model's config. Its usual three KV heads (in OPT, three heads) do not divide by two tensor ranks.
    config: dict = field(default_factory=dict)
    # Settings that affect results, which the run on one rank has too.
    settings: dict = field(default_factory=dict)
    has_shared_prefixes: bool = False
    # Also stops a run on this mesh, and resumes it.
    resumes: bool = False


# The one table of meshes. A new feature joins a row that it does not clash with, before it gets a row of its own.
MESHES = {
    "uneven-heads-three-data-ranks-zero2-sequence": MeshCase(
        "llama",
        ranks=6,
        layout="tensor=2 zero=2 keep_gradients=true sequence=true train.recompute=selective",
        config={"attention_bias": True, "mlp_bias": True, "pad_token_id": 7, "attention_dropout": 0.1},
        resumes=True,
    ),
    "replicated-kv-interleaved-tied-all-axes": MeshCase(
        "qwen3",
        ranks=8,
        layout="tensor=2 pipeline=2 schedule=interleaved",
        config=ONE_KV_HEAD | {"tie_word_embeddings": True, "attention_bias": True},
    ),
    "replicated-kv-lora-dropout-zero3": MeshCase(
        "qwen2",
        ranks=4,
        layout="tensor=2 zero=3 sequence=true train.recompute=full",
        config=ONE_KV_HEAD | {"attention_dropout": 0.2},
        settings=LORA | {"lora.dropout": 0.2},
    ),
    "dropout-zero-bubble-sequence": MeshCase(
        "opt",
        ranks=4,
        layout="tensor=2 pipeline=2 schedule=zero-bubble sequence=true train.recompute=full",
        config={"dropout": 0.2, "attention_dropout": 0.2, "word_embed_proj_dim": 10, "do_layer_norm_before": False},
    ),
    "tied-1f1b-zero0": MeshCase(
        "qwen2", ranks=4, layout="pipeline=2 zero=0", config={"tie_word_embeddings": True}, resumes=True
    ),
    "tied-zero-bubble-zero3-random-weights": MeshCase(
        "opt",
        ranks=4,
        layout="pipeline=2 zero=3 keep_gradients=true schedule=zero-bubble",
        settings={"model.init": "random"},
    ),
    # There are fewer rows than ranks, so one rank has nothing to compute.
    "zero-group-idle-rank-offload": MeshCase(
        "mistral",
        ranks=4,
        layout="zero=3 zero_group=2 optimizer.offload=true",
        config={"sliding_window": 6},
        settings={"train.global_batch_size": 3},
    ),
    "shared-prefixes-window-tensor": MeshCase(
        "mistral",
        ranks=4,
        layout="tensor=2 zero=1 sequence=true train.recompute=full train.micro_batch_tokens=110",
        config={"sliding_window": 9},
        settings={"train.global_batch_size": 24},
        has_shared_prefixes=True,
    ),
    "shared-prefixes-lora-pipeline": MeshCase(
        "mistral",
        ranks=4,
        layout="pipeline=2 zero=2 schedule=interleaved train.micro_batch_tokens=110",
        settings=LORA | {"train.global_batch_size": 24},
        has_shared_prefixes=True,
    ),
    "delta-rule-replicated-key-head-shared-prefixes": MeshCase(
        "qwen3_5_text",
        ranks=4,
        layout="tensor=2 pipeline=2 schedule=zero-bubble sequence=true train.micro_batch_tokens=110",
        config=ONE_KV_HEAD | {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "full_attention_interval": 3},
        settings={"train.global_batch_size": 24},
        has_shared_prefixes=True,
    ),
    "delta-rule-uneven-heads-lora-dropout": MeshCase(
        "qwen3_5_text",
        ranks=4,
        layout="tensor=2 zero=3 train.recompute=full",
        settings=LORA | {"lora.dropout": 0.2},
        resumes=True,
    ),
    # Each stage has one layer, so borrowed keys pass through stages that do not use them.
    "side-states-interleaved-sequence": MeshCase(
        "gemma4_text",
        ranks=8,
        layout="tensor=2 pipeline=2 zero=3 schedule=interleaved sequence=true train.recompute=selective",
        resumes=True,
    ),
    "norms-across-replicated-heads": MeshCase("olmo2", ranks=3, layout="tensor=3 sequence=true", config=ONE_KV_HEAD),
    "parallel-residual-dropout": MeshCase(
        "gpt_neox",
        ranks=4,
        layout="tensor=2 pipeline=2 schedule=zero-bubble sequence=true",
        config={"hidden_dropout": 0.2},
    ),
    "experts-sinks-balance-all-axes": MeshCase(
        "gpt_oss",
        ranks=8,
        layout="expert=2 tensor=2 pipeline=2 zero=2 schedule=zero-bubble sequence=true",
        settings={"train.balance_loss": 0.5},
        resumes=True,
    ),
    # One rank has no row, and still serves its experts to the others.
    "experts-lora-idle-rank-offload": MeshCase(
        "qwen3_5_moe_text",
        ranks=4,
        layout="expert=2 zero=3 optimizer.offload=true train.recompute=full",
        settings=LORA | {"train.global_batch_size": 3},
    ),
    "experts-balance-shared-prefixes-interleaved": MeshCase(
        "qwen3_moe",
        ranks=6,
        layout="expert=3 pipeline=2 schedule=interleaved train.recompute=selective train.micro_batch_tokens=110",
        config={"mlp_only_layers": [1]},
        settings={"train.global_batch_size": 24, "train.balance_loss": 0.5, "model.init": "random"},
        has_shared_prefixes=True,
    ),
    # The second tensor rank has two query heads for three context ranks.
    "context-uneven-heads-dropout-sequence": MeshCase(
        "qwen3",
        ranks=6,
        layout="tensor=2 context=3 zero=3 sequence=true train.recompute=offload",
        config={"attention_dropout": 0.2},
        settings=LORA | {"lora.dropout": 0.2},
        resumes=True,
    ),
    # Both ranks need the second key head.
    "context-delta-rule-shared-prefixes": MeshCase(
        "qwen3_5_text",
        ranks=4,
        layout="context=2 zero=2 train.micro_batch_tokens=110",
        settings={"train.global_batch_size": 24},
        has_shared_prefixes=True,
    ),
    "context-sinks-balance-shared-prefixes-interleaved": MeshCase(
        "gpt_oss",
        ranks=4,
        layout="context=2 expert=2 pipeline=2 schedule=interleaved train.micro_batch_tokens=110",
        settings={"train.global_batch_size": 24, "train.balance_loss": 0.5},
        has_shared_prefixes=True,
    ),
    "context-side-states-zero-bubble": MeshCase(
        "gemma4_text", ranks=4, layout="context=2 pipeline=2 schedule=zero-bubble train.recompute=offload"
    ),
    "experts-beside-a-dense-mlp-without-the-axis": MeshCase(
        "gemma4_text", ranks=4, layout="tensor=2 zero=3 sequence=true", config=GEMMA4_EXPERTS
    ),
}


def overrides(layout):
    return [word if "." in word.split("=")[0] else f"parallel.{word}" for word in layout.split()]


@pytest.mark.parametrize("case", MESHES.values(), ids=MESHES)
def test_mesh_matches_one_rank(tmp_path, case):
    save_inputs(tmp_path, case.family, token_rows(60, PREFIXES) if case.has_shared_prefixes else None, **case.config)
    write_rows(tmp_path / "held-out.jsonl", token_rows(3, seed=1))
    validation = {"data.validation": "held-out.jsonl", "train.validate_first": True, "train.validate_every_steps": 2}
    job = Job(tmp_path, validation | case.settings)
    layout = ["train.micro_batch_tokens=40", *overrides(case.layout)]

    alone = job.train("train.share_prefix=false", to="alone")
    spread = job.train(*layout, to="spread", ranks=case.ranks)
    assert_same_within_rounding(spread, alone)
    if case.has_shared_prefixes:
        assert sum(spread.curve("computed_tokens")) < 0.9 * sum(alone.curve("computed_tokens"))
    if case.resumes:
        assert job.train(*layout, "--stop-after", 2, ranks=case.ranks, code=75).steps() == [1, 2]
        resumed = job.train(*layout, ranks=case.ranks)
        # The first epoch ends at step 3.
        assert resumed.steps("val_loss") == [0, 2, 3, 4]
        assert_identical(resumed, spread)
