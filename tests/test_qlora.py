"""A base in NF4 has the values that bitsandbytes gives it, whoever quantised it."""

import json
import shutil

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import transformers
from launch import Job, assert_same_within_rounding, meshtune, only_error, read_weights
from test_against_transformers import load
from test_families import edit_config, wrapped  # noqa: F401 - a fixture
from tiny import edit_weights, save_inputs

from bench.plan import LLAMA_3_70B

LORA = {"lora.rank": 3}
NOT_PROJECTIONS = ("embed", "wte", "wpe", "lm_head", "router", "mlp.gate.", "shared_expert_gate", "bias")


def through_nf4(matrix):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")).view_as(matrix)


def round_projections(weights):
    for name, tensor in weights.items():
        if tensor.dim() == 2 and not any(word in name for word in NOT_PROJECTIONS):
            is_transposed = ".c_" in name
            weights[name] = through_nf4(tensor.T).T.contiguous() if is_transposed else through_nf4(tensor)
        elif name.endswith("experts.down_proj"):
            weights[name] = torch.stack([through_nf4(expert.T).T for expert in tensor])
        elif name.endswith("experts.gate_up_proj"):
            for expert in tensor:
                for first in (0, 1):
                    expert[:, first::2] = through_nf4(expert[:, first::2].T).T


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("phi3", 3, ["parallel.tensor=3", "train.kernels=reference"]),
        ("gpt_neox", 4, ["parallel.tensor=2", "parallel.zero=3"]),
        ("gpt2", 2, ["parallel.pipeline=2", "parallel.schedule=zero-bubble"]),
        ("gpt_oss", 4, ["parallel.expert=2", "parallel.zero=3", "train.recompute=full"]),
        ("qwen3_5_moe_text", 2, ["parallel.tensor=2", "parallel.sequence=true"]),
    ],
)
def test_quantising_gives_bitsandbytes_values_and_a_merge_has_the_files(tmp_path, family, ranks, layout):
    save_inputs(tmp_path, family)
    edit_weights(shutil.copytree(tmp_path / "model", tmp_path / "rounded"), round_projections)
    job = Job(tmp_path, LORA)
    run = job.train("model.quantize=nf4", *layout, ranks=ranks)
    assert_same_within_rounding(run, job.train("model.path=rounded", to="plain"))

    job.export("--merge", "--to", "merged")
    expected = peft.PeftModel.from_pretrained(load(tmp_path / "model"), run.folder / "final").merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


def save_with_bitsandbytes(folder, **settings):
    """Saves model/ as saved/, and its unpacked values as unpacked/."""
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", quantization_config=four_bits)
    model.save_pretrained(folder / "saved")

    def unpack(weights):
        for name, packed in model.named_parameters():
            if hasattr(packed, "quant_state"):
                values = bnb.dequantize_4bit(packed.data, packed.quant_state)
                weights[name] = values.T.contiguous() if ".c_" in name else values

    edit_weights(shutil.copytree(folder / "model", folder / "unpacked"), unpack)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
        ("gpt2", {"bnb_4bit_quant_storage": "bfloat16"}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_a_base_that_bitsandbytes_saved_trains_as_it_is_and_merges_unpacked(tmp_path, family, settings):
    save_inputs(tmp_path, family)
    save_with_bitsandbytes(tmp_path, **settings)
    job = Job(tmp_path, LORA)
    run = job.train("model.path=saved", "parallel.zero=3", ranks=2)
    assert_same_within_rounding(run, job.train("model.path=unpacked", to="plain"))
    assert "warning" not in run.log.replace("warning: the first loss", "")

    for name in ("run", "plain"):
        meshtune("export", name, "--merge", "--to", f"{name}-merged", cwd=tmp_path)
    torch.testing.assert_close(read_weights(tmp_path / "run-merged"), read_weights(tmp_path / "plain-merged"))
    assert "quantization_config" not in json.loads((tmp_path / "run-merged/config.json").read_text())


def test_a_tower_that_bitsandbytes_saved_is_merged_unpacked(wrapped):  # noqa: F811
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    wrapper = transformers.AutoModelForImageTextToText
    model = wrapper.from_pretrained(wrapped.folder / "model", quantization_config=four_bits)
    model.save_pretrained(wrapped.folder / "saved")
    wrapped.train("model.path=saved", "lora.rank=2")
    wrapped.export("--merge", "--to", "merged")
    merged = wrapper.from_pretrained(wrapped.folder / "merged").state_dict()
    packed = {name: w for name, w in model.named_parameters() if "vision" in name and hasattr(w, "quant_state")}
    assert packed
    for name, weight in packed.items():
        torch.testing.assert_close(merged[name], bnb.dequantize_4bit(weight.data, weight.quant_state))


def test_what_cannot_be_trained_in_4_bits_is_refused_by_name(job):
    def refusal(*settings):
        return only_error(job.command("train", *settings, code=2).stderr)

    save_with_bitsandbytes(job.folder)
    assert "add a [lora] table" in refusal("model.path=saved")
    damaged = "model.layers.2.mlp.up_proj.weight.absmax"
    edit_weights(job.folder / "saved", lambda weights: weights.update({damaged: weights[damaged][:-1]}))
    assert damaged in refusal("model.path=saved", "lora.rank=2")
    for settings, words in [
        ({"quant_method": "awq"}, "weights in awq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "weights in fp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "is not in NF4"),
    ]:
        edit_config(job.folder / "model", {"quantization_config": settings})
        assert words in refusal("lora.rank=2")


def test_llama_3_70b_fits_one_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    (tmp_path / "job.toml").write_text('model.path = "."\nmodel.quantize = "nf4"\n[lora]\n')
    gpu = ["train.device=cuda", "data.max_length=4096", "--ranks=1", "--memory=80GiB", "--json"]
    layouts = json.loads(meshtune("plan", "job.toml", *gpu, cwd=tmp_path).stdout)["layouts"]
    assert 35e9 < layouts[0]["peak_memory_bytes"] < 80 * 2**30 and layouts[0]["micro_batch_tokens"] >= 4096
