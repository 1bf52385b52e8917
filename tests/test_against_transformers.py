"""One rank computes what transformers, PEFT and PyTorch's AdamW compute."""

import random
from pathlib import Path

import peft
import pytest
import torch
import transformers
from launch import Job, write_rows
from tiny import NOT_TRAINED, VOCAB_SIZE, randomize, save_inputs, token_rows

PADDING = 7
STEPS = 5
BATCH = 4
WARMUP = 1
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
# The four frequencies of a head of 8 have wavelengths of 6, 20, 63 and 199 tokens. These settings keep those below 12,
# divide those above 32 by the factor, and interpolate between.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 48,
    "low_freq_factor": 1.5,
    "high_freq_factor": 4.0,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
CASES = {
    "llama-biases-linear-rope": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
        {"optimizer.min_lr": 0.02},
    ),
    "mistral-window-reference-kernels": ("mistral", {"sliding_window": 6}, {"train.kernels": "reference"}),
    "qwen2-windows-in-some-layers-tied": ("qwen2", WINDOWS | {"tie_word_embeddings": True}, {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}, {"optimizer.betas": [0.8, 0.9]}),
    "opt-post-norm-projected": (
        "opt",
        {"do_layer_norm_before": False, "word_embed_proj_dim": 10, "activation_function": "gelu"},
        {"train.kernels": "reference", "optimizer.clip_norm": 0.3},
    ),
}


def rows_with_padding_token():
    rows = token_rows(STEPS * BATCH)
    for row in rows[::2]:
        row["input_ids"][0] = PADDING
    return rows


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )


def mean_loss(model, rows):
    total = 0
    count = 0
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += (labels != NOT_TRAINED).sum()
    return total / count


def train_in_torch(model, rows, settings):
    """Trains `model` in place, and returns its curves."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # gpt-oss's experts have their biases in matrices.
    spared = {p for name, p in model.named_parameters() if p.dim() == 1 or name.endswith("bias")}
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in trained if p not in spared], "weight_decay": settings["optimizer.weight_decay"]},
            {"params": [p for p in trained if p in spared], "weight_decay": 0.0},
        ],
        lr=settings["optimizer.lr"],
        eps=settings["optimizer.eps"],
        betas=settings.get("optimizer.betas", (0.9, 0.999)),
    )
    min_lr = settings.get("optimizer.min_lr", 0.0)
    # With a minimum learning rate, transformers' cosine also starts its warm-up from zero.
    schedule = transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, WARMUP, STEPS, min_lr=min_lr
    )
    curves = {"loss": [], "grad_norm": [], "lr": []}
    for start in range(0, len(rows), BATCH):
        loss = mean_loss(model, rows[start : start + BATCH])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, settings.get("optimizer.clip_norm", 1.0))
        for field, value in zip(curves, (loss.item(), norm.item(), schedule.get_last_lr()[0]), strict=True):
            curves[field].append(value)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return curves


def train_both(folder, model, rows, settings):
    """Checks that the curves agree, and returns the folder of meshtune's export."""
    in_order = {"data.shuffle": False, "train.global_batch_size": BATCH, "train.max_steps": STEPS}
    validation = {"data.validation": write_rows(folder / "held-out.jsonl", rows[:3])}
    job = Job(folder, in_order | validation | {"optimizer.warmup_steps": WARMUP} | settings)
    # The other tests keep to one thread, so that they can run side by side.
    run = job.train(env={"OMP_NUM_THREADS": 2})
    for field, expected in train_in_torch(model, rows, job.settings).items():
        assert run.curve(field) == pytest.approx(expected, rel=2e-5), field
    assert run.curve("val_loss") == pytest.approx([mean_loss(model, rows[:3]).item()], rel=2e-5)
    return run.folder / "final"


@pytest.mark.parametrize(("family", "config", "settings"), CASES.values(), ids=CASES)
def test_family_matches_transformers(tmp_path, family, config, settings):
    rows = rows_with_padding_token()
    save_inputs(tmp_path, family, rows, pad_token_id=PADDING, **config)
    model = load(tmp_path / "model")
    exported = load(train_both(tmp_path, model, rows, settings))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=5e-6)


def test_llama3_rope_matches_transformers_in_all_three_frequency_bands(tmp_path: Path) -> None:
    rng = random.Random(0)
    # Every row is longer than the original context, so even the lowest frequency turns by a large angle.
    sequences = [rng.choices(range(VOCAB_SIZE), k=rng.randint(100, 200)) for _ in range(STEPS * BATCH)]
    rows = [{"input_ids": ids, "labels": ids} for ids in sequences]
    save_inputs(tmp_path, "llama", rows, rope_parameters=LLAMA3)
    model = load(tmp_path / "model")

    unscaled = LLAMA3["rope_theta"] ** -(torch.arange(4) / 4)
    kept, interpolated, *divided = (unscaled / model.model.rotary_emb.inv_freq).tolist()
    assert kept == pytest.approx(1) and 1.5 < interpolated < 6 and divided == pytest.approx([8, 8])

    exported = load(train_both(tmp_path, model, rows, {}))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=5e-6)


def test_rslora_adapter_on_one_layer_matches_peft(tmp_path):
    rows = rows_with_padding_token()
    save_inputs(tmp_path, "qwen2", rows)
    targets = {"target_modules": ["k_proj", "o_proj", "up_proj"], "layers_to_transform": [1]}
    model = peft.get_peft_model(
        load(tmp_path / "model"), peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, **targets)
    )
    randomize((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    final = train_both(tmp_path, model, rows, {"lora.init_from": "adapter"})
    exported = peft.PeftModel.from_pretrained(load(tmp_path / "model"), final)
    merged = [adapted.merge_and_unload().state_dict() for adapted in (exported, model)]
    torch.testing.assert_close(*merged, rtol=0, atol=5e-6)
