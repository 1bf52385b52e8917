"""Each family computes what transformers computes, with the settings and files that it is published with."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers
from launch import Job, only_error, read_weights
from test_against_transformers import BATCH, STEPS, load, train_both
from tiny import (
    FAMILIES,
    NOT_TRAINED,
    VOCAB_SIZE,
    edit_weights,
    make_config,
    randomize,
    save_inputs,
    token_rows,
)

FULL = "full_attention"
PREFIXES = [range(50, 62), range(120, 130), ()]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
# Changes to each family's usual tiny config.
CASES = {
    "gemma3-soft-cap": ("gemma3_text", {"final_logit_softcapping": 2.0}),
    "gemma4-borrowed-keys-as-values": ("gemma4_text", {"pad_token_id": 7, "attention_bias": True}),
    "gemma4-unified": ("gemma4_unified_text", {}),
    "gpt2-scaled-by-depth-untied": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "gpt-neox": ("gpt_neox", {}),
    "gpt-neox-sequential-tied": ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "ministral3-window": ("ministral3", {"sliding_window": 9}),
    "olmo2": ("olmo2", {}),
    "qwen3_5-last-layer-recurrent": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", FULL, *["linear_attention"] * 2]},
    ),
    "smollm3-windows": ("smollm3", {"use_sliding_window": True, "sliding_window": 5}),
}
# Each family's keys as transformers 4 wrote them, in place of those that it writes now.
OLDER_SPELLINGS = {
    "gemma3_text": {
        "rope_theta": 300.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
    },
    "gpt_neox": {"rotary_pct": 0.75, "rotary_emb_base": 50},
    "olmo3": {"rope_theta": 500_000, "rope_scaling": YARN | {"attention_factor": 1.3}},
    "qwen3_5_text": {"full_attention_interval": 2, "rope_theta": 50.0},
}


def assert_trains_as_transformers(folder, rows, settings=None):
    model = load(folder / "model")
    final = train_both(folder, model, rows, settings or {})
    torch.testing.assert_close(load(final).state_dict(), model.state_dict(), rtol=0, atol=5e-6)
    assert shapes_in(final) == shapes_in(folder / "model")


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in read_weights(folder).items()}


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize(("family", "config"), CASES.values(), ids=CASES)
def test_family_matches_transformers(tmp_path, family, config):
    rows = token_rows(STEPS * BATCH, PREFIXES)
    save_inputs(tmp_path, family, rows, **config)
    assert_trains_as_transformers(tmp_path, rows)


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_older_spellings_match_transformers_with_the_reference_kernels(tmp_path, family):
    rows = token_rows(STEPS * BATCH, PREFIXES)
    save_inputs(tmp_path, family, rows, **({"full_attention_interval": 2} if family == "qwen3_5_text" else {}))
    edit_config(tmp_path / "model", OLDER_SPELLINGS[family], without=["rope_parameters", "layer_types"])
    assert_trains_as_transformers(tmp_path, rows, {"train.kernels": "reference"})


def test_longrope_goes_by_each_rows_own_length(tmp_path):
    rng = random.Random(0)
    prefix = list(range(50, 62))
    # Every step has rows on both sides of the original length, and all have the same prefix.
    answers = [rng.choices(range(VOCAB_SIZE), k=length - len(prefix)) for length in [15, 20, 21, 30] * STEPS]
    rows = [{"input_ids": prefix + answer, "labels": [NOT_TRAINED] * len(prefix) + answer} for answer in answers]
    factors = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 4.0]}
    rope = {"rope_type": "longrope", "rope_theta": 30.0, "partial_rotary_factor": 0.75} | factors
    save_inputs(tmp_path, "phi3", rows, rope_parameters=rope, original_max_position_embeddings=20)
    assert_trains_as_transformers(tmp_path, rows)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3_5_text"])
def test_an_adapter_on_fused_projections_matches_peft_and_merges(tmp_path, family):
    rows = token_rows(STEPS * BATCH)
    save_inputs(tmp_path, family, rows)
    model = peft.get_peft_model(load(tmp_path / "model"), peft.LoraConfig(r=3, target_modules="all-linear"))
    randomize((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    final = train_both(tmp_path, model, rows, {"lora.init_from": "adapter"})
    expected = model.merge_and_unload().state_dict()
    exported = peft.PeftModel.from_pretrained(load(tmp_path / "model"), final).merge_and_unload()
    torch.testing.assert_close(exported.state_dict(), expected, rtol=0, atol=5e-6)
    Job(tmp_path).export("--merge", "--to", "merged")
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected, rtol=0, atol=5e-6)


@pytest.fixture
def wrapped(tmp_path):
    """A job on Gemma 3 with a vision tower, and with tensors that transformers does not know."""
    save_inputs(tmp_path, "gemma3_text")
    shutil.rmtree(tmp_path / "model")
    vision = TOWER | {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=make_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model.named_parameters())
    model.save_pretrained(tmp_path / "model")
    others = {
        "mtp.counts": torch.arange(3),
        "mtp.flags": torch.tensor([True, False, True]),
        "mtp.eight_bits": torch.ones(5).to(torch.float8_e4m3fn),
        "mtp.limit": torch.tensor(float("inf")),
    }
    edit_weights(tmp_path / "model", lambda weights: weights.update(others))
    (tmp_path / "model/processor_config.json").write_text('{"image_seq_length": 4}')
    return Job(tmp_path)


def assert_takes_the_rest_along(export, base):
    exported = read_weights(export)
    assert shapes_in(export) == shapes_in(base)
    for name, tensor in read_weights(base).items():
        if name.startswith("language_model."):
            assert exported[name].dtype == torch.bfloat16
        else:
            assert exported[name].dtype == tensor.dtype
            assert exported[name].reshape(-1).view(torch.uint8).equal(tensor.reshape(-1).view(torch.uint8)), name
    assert (export / "processor_config.json").read_text() == (base / "processor_config.json").read_text()


def test_a_multimodal_models_other_tensors_reach_the_export_as_the_same_bytes(wrapped):
    run = wrapped.train("output.dtype=bf16")
    assert_takes_the_rest_along(run.folder / "final", wrapped.folder / "model")

    moved = (wrapped.folder / "model").rename(wrapped.folder / "moved")
    assert "--base DIR" in only_error(wrapped.export("--to", "again", code=2).stderr)
    wrapped.export("--to", "again", "--base", "moved")
    assert_takes_the_rest_along(wrapped.folder / "again", moved)

    edit_weights(moved, lambda weights: weights.pop("mtp.counts"))
    error = only_error(wrapped.export("--to", "other", "--base", "moved", code=2).stderr)
    assert "is no longer the model that this run started from" in error


def test_a_tensor_that_the_base_keeps_in_fp32_stays_so(wrapped):
    def mostly_bf16(weights):
        weights.update({name: tensor.bfloat16() for name, tensor in weights.items() if tensor.dim() == 2})

    edit_weights(wrapped.folder / "model", mostly_bf16)
    (wrapped.folder / "model/processor_config.json").unlink()
    run = wrapped.train()
    base = read_weights(wrapped.folder / "model")
    assert all(tensor.dtype == base[name].dtype for name, tensor in run.weights().items())
    assert "the export will have no processor" in run.log


def test_an_adapter_for_the_text_model_alone_goes_on_inside_the_multimodal_one(wrapped):
    text_model = transformers.AutoModelForCausalLM.from_config(make_config("gemma3_text"))
    adapter = peft.get_peft_model(text_model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapter.save_pretrained(wrapped.folder / "adapter")
    run = wrapped.train("lora.init_from=adapter")

    base = transformers.AutoModelForImageTextToText.from_pretrained(wrapped.folder / "model")
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "final")
    factors = {name: factor for name, factor in adapted.named_parameters() if "lora_B" in name}
    assert len(factors) == 4 and all("language_model" in name and factor.any() for name, factor in factors.items())
    wrapped.export("--merge", "--to", "merged", "--dtype", "bf16")
    assert_takes_the_rest_along(wrapped.folder / "merged", wrapped.folder / "model")


def test_every_supported_text_model_has_a_tiny_config(job):
    edit_config(job.folder / "model", {"model_type": "unknown"})
    listed = only_error(job.command("train", code=2).stderr).partition("these are: ")[2].strip().split(", ")
    wrappers = {"gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"}
    assert set(listed) == set(FAMILIES) | wrappers
