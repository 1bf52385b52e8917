"""Mixtures of experts compute what transformers and PEFT compute, however the router spreads the tokens."""

import json
import shutil

import peft
import pytest
import torch
from launch import Job, assert_same_within_rounding, meshtune, only_error, read_weights
from test_against_transformers import BATCH, STEPS, load, train_both
from test_families import PREFIXES, assert_trains_as_transformers, edit_config, shapes_in
from tiny import EXPERTS, GEMMA4_EXPERTS, edit_weights, randomize, save_inputs, token_rows
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

GIB = 2**30
GATE_UP = "experts.gate_up_proj"
DOWN = "experts.down_proj"
CASES = {
    "gemma4": ("gemma4_text", GEMMA4_EXPERTS, {}),
    "glm4-groups": ("glm4_moe", {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}, {}),
    "gpt-oss-tight-clamp": ("gpt_oss", {"swiglu_limit": 0.5}, {}),
    "gpt-oss-reference-kernels": ("gpt_oss", {}, {"train.kernels": "reference"}),
    "granite": ("granitemoe", {}, {}),
    "mixtral-one-choice": ("mixtral", {"num_experts_per_tok": 1}, {}),
    "olmoe-every-expert": ("olmoe", {"num_experts_per_tok": EXPERTS}, {}),
    "qwen3-every-other-layer": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}, {}),
    "qwen3_5": ("qwen3_5_moe_text", {}, {}),
}
ADAPTERS = {
    "gate-up-alone": ("qwen3_moe", {"target_parameters": [GATE_UP]}),
    "down-alone": ("gpt_oss", {"target_parameters": [DOWN]}),
    "router": ("olmoe", {"target_parameters": ["mlp.gate.weight"]}),
    "ranks-by-module": (
        "mixtral",
        {
            "target_parameters": [GATE_UP, DOWN],
            "rank_pattern": {GATE_UP: 2, r"layers\.1\..*q_proj": 5},
            "alpha_pattern": {DOWN: 1},
        },
    ),
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
GPT_OSS_120B = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}


@pytest.mark.parametrize(("family", "config", "settings"), CASES.values(), ids=CASES)
def test_family_matches_transformers(tmp_path, family, config, settings):
    rows = token_rows(STEPS * BATCH, PREFIXES)
    save_inputs(tmp_path, family, rows, **config)
    assert_trains_as_transformers(tmp_path, rows, settings)


@pytest.mark.parametrize(("family", "targets"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_matches_peft_and_merges(tmp_path, family, targets):
    rows = token_rows(STEPS * BATCH)
    save_inputs(tmp_path, family, rows)
    model = peft.get_peft_model(load(tmp_path / "model"), peft.LoraConfig(r=3, target_modules=["q_proj"], **targets))
    randomize((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    final = train_both(tmp_path, model, rows, {"lora.init_from": "adapter"})
    expected = model.merge_and_unload().state_dict()
    exported = peft.PeftModel.from_pretrained(load(tmp_path / "model"), final).merge_and_unload()
    torch.testing.assert_close(exported.state_dict(), expected, rtol=0, atol=5e-6)
    Job(tmp_path).export("--merge", "--to", "merged")
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected, rtol=0, atol=5e-6)
    assert shapes_in(tmp_path / "merged") == shapes_in(tmp_path / "model")


def test_the_balance_loss_counts_every_token_of_every_row(tmp_path):
    rows = token_rows(7, PREFIXES)
    for row in rows:
        # No label depends on these, so they would be skipped without the balance loss.
        row["input_ids"] += [9, 8, 7]
        row["labels"] += [-100] * 3
    save_inputs(tmp_path, "mixtral", rows)
    model = load(tmp_path / "model")
    total = 0
    for row in rows:
        layers = model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits
        by_layer = [load_balancing_loss_func((logits,), EXPERTS, 2).item() for logits in layers]
        total += len(row["input_ids"]) * sum(by_layer) / len(by_layer)
    tokens = sum(len(row["input_ids"]) for row in rows)

    (step,) = Job(tmp_path).train("train.balance_loss=0.1", "train.max_steps=1").records("loss")
    assert step["computed_tokens"] < tokens
    assert step["balance_loss"] == pytest.approx(total / tokens, rel=1e-5)


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 3}], ids=["full", "lora"])
def test_a_router_that_sends_every_token_to_one_rank_changes_no_result(tmp_path, settings):
    def favour_two_experts(weights):
        for name, tensor in weights.items():
            if name.endswith("router.bias"):
                tensor[:2] += 20

    save_inputs(tmp_path, "gpt_oss", num_local_experts=8)
    edit_weights(tmp_path / "model", favour_two_experts)
    job = Job(tmp_path, settings)
    alone = job.train(to="alone")
    spread = job.train("parallel.expert=4", "parallel.zero=2", "train.micro_batch_tokens=40", ranks=4)
    assert_same_within_rounding(spread, alone)
    assert spread.curve("expert_imbalance") == alone.curve("expert_imbalance") == [4] * 4


def test_mxfp4_experts_are_exported_unpacked_without_the_base(tmp_path):
    unpacked = {}

    def pack(weights):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in weights if name.endswith((GATE_UP, DOWN))]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
            weights.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    save_inputs(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=96)
    edit_weights(tmp_path / "model", pack)
    edit_config(tmp_path / "model", {"quantization_config": {"quant_method": "mxfp4"}})
    job = Job(tmp_path, {"optimizer.lr": 1e-30, "train.max_steps": 1})
    job.train("parallel.tensor=2", "parallel.expert=2", "parallel.zero=3", ranks=4)
    shutil.rmtree(tmp_path / "model")
    job.export("--to", "again")
    exported = read_weights(tmp_path / "again")
    torch.testing.assert_close({name: exported[name] for name in unpacked}, unpacked, rtol=0, atol=1e-20)
    assert "quantization_config" not in json.loads((tmp_path / "again/config.json").read_text())


@pytest.mark.parametrize(
    ("family", "config", "setting", "words"),
    [
        ("llama", {}, "parallel.expert=2", "parallel.expert: needs a mixture of experts"),
        ("llama", {}, "train.balance_loss=0.1", "train.balance_loss"),
        ("glm4_moe", {}, "train.balance_loss=0.1", "sigmoid"),
        ("mixtral", {}, "parallel.expert=3", "parallel.expert"),
        ("mixtral", {}, "lora.dropout=0.1", "lora.dropout"),
        ("qwen3_moe", {}, "lora.targets=['up_proj']", "name both"),
        ("mixtral", {"router_jitter_noise": 0.1}, "train.seed=1", "router_jitter_noise"),
        ("olmoe", {"clip_qkv": 8.0}, "train.seed=1", "clip_qkv"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, family, config, setting, words):
    save_inputs(tmp_path, family, **config)
    assert words in only_error(Job(tmp_path).command("train", setting, ranks=2, code=2).stderr)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "settings", "ranks", "billions", "active_billions"),
    [(QWEN3_30B_A3B, [], 16, 30.5, 3.3), (GPT_OSS_120B, ["lora.rank=16"], 8, 116.8, 5.7)],
    ids=["qwen3-30b-a3b", "gpt-oss-120b"],
)
def test_plan_finds_layouts_for_published_shapes(tmp_path, config, settings, ranks, billions, active_billions):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "job.toml").write_text('model.path = "model"\n')
    gpus = ["train.device=cuda", "train.precision=bf16", "data.max_length=4096", "train.global_batch_size=128"]
    output = meshtune("plan", "job.toml", *gpus, *settings, "--ranks", ranks, "--memory=80GiB", "--json", cwd=tmp_path)
    plan = json.loads(output.stdout)
    best = plan["layouts"][0]
    assert 2 * billions * 1e9 / ranks < best["peak_memory_bytes"] < 80 * GIB
    assert {1, 8} <= {layout["expert"] for layout in plan["layouts"]}
    assert plan["active_parameters"] == pytest.approx(active_billions * 1e9, rel=0.03)
