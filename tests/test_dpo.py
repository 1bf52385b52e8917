"""Preference training: the loss against transformers, on any mesh, and what users see of it."""

import json
import re
import shutil
import tomllib

import h5py
import pytest
import torch
import transformers
from launch import Job, assert_identical, assert_same_within_rounding, meshtune, only_error, write_rows
from tiny import CHATML_TOKENS, edit_weights, save_inputs, save_model, save_tokenizer, token_pairs

BETA = 0.2
DPO = {"dpo.beta": BETA, "optimizer.lr": 0.02, "optimizer.eps": 0.5}
SYSTEM_PROMPTS = [range(10, 40), range(50, 62), ()]
REWARDS = ["reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward"]


@torch.no_grad()
def log_probs(folder, pairs):
    """`[pairs, 2]`, with each row computed alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def score(prompt, answer):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.double().log_softmax(1)[range(len(answer)), answer].sum()

    return torch.tensor([[score(p["prompt_ids"], p[side]) for side in ("chosen_ids", "rejected_ids")] for p in pairs])


def expected_metrics(policy, reference, pairs, sft_weight):
    own = log_probs(policy, pairs)
    chosen, rejected = (BETA * (own - log_probs(reference, pairs))).T
    next_token = -own[:, 0].sum() / sum(len(pair["chosen_ids"]) for pair in pairs)
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean() + sft_weight * next_token
    values = [loss, (chosen - rejected).mean(), (chosen > rejected).double().mean(), chosen.mean(), rejected.mean()]
    return dict(zip(["loss", *REWARDS], map(float, values), strict=True))


def test_steps_validations_and_eval_match_transformers_for_each_source(tmp_path):
    first, second = token_pairs(4, SYSTEM_PROMPTS), token_pairs(3, SYSTEM_PROMPTS, seed=1)
    save_inputs(tmp_path, rows=first)
    write_rows(tmp_path / "more.jsonl", second)
    reference = save_model(tmp_path / "other", "qwen3")
    job = Job(tmp_path, DPO | {"dpo.reference": "other", "dpo.sft_weight": 0.3})
    files = {"a": "rows.jsonl", "b": "more.jsonl"}
    sources = ", ".join(f"{{name='{name}', train='{file}', validation='{file}'}}" for name, file in files.items())
    config = tmp_path / "job.toml"
    config.write_text(config.read_text().replace('data.train = "rows.jsonl"', f"data.sources = [{sources}]"))
    run = job.train("parallel.context=2", ranks=2)

    evaluated = json.loads(job.command("eval", "model.path=run/final").stdout)
    for policy, record, prefix in [
        ("model", run.records("loss")[0], ""),
        ("run/final", run.records("val_loss")[-1], "val_"),
        ("run/final", evaluated, "val_"),
    ]:
        wanted = expected_metrics(tmp_path / policy, reference, first + second, 0.3)
        wanted["loss/b"] = expected_metrics(tmp_path / policy, reference, second, 0.3)["loss"]
        assert {name: record[prefix + name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    meshtune("report", "run", "--to", "report.html", cwd=tmp_path)
    assert "Reward accuracy in validation" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("family", "shared", "layout", "ranks"),
    [
        ("qwen3_5_text", [], ["parallel.context=2", "parallel.zero=3", "train.recompute=full"], 4),
        ("phi3", [], ["parallel.pipeline=2", "parallel.schedule=zero-bubble", "train.micro_batch_tokens=8"], 2),
        ("gpt_oss", ["train.balance_loss=0.1", "dpo.loss=apo_zero"], ["parallel.expert=2"], 2),
        ("mistral", ["lora.rank=4", "model.quantize=nf4"], ["parallel.tensor=2", "parallel.sequence=true"], 2),
        ("gemma4_text", ["dpo.loss=sigmoid_norm"], ["train.kernels=reference"], 1),
    ],
)
def test_a_mesh_that_shares_prompts_matches_one_rank_that_does_not(tmp_path, family, shared, layout, ranks):
    save_inputs(tmp_path, family, token_pairs(prefixes=SYSTEM_PROMPTS))
    job = Job(tmp_path, DPO | {"data.validation_split": 4})
    alone = job.train(*shared, "train.share_prefix=false", "data.cache_dir=own", to="alone")
    run = job.train(*shared, *layout, ranks=ranks)
    assert_same_within_rounding(run, alone)
    for field in REWARDS:
        assert run.curve(field) == pytest.approx(alone.curve(field), abs=2e-5), field
    assert alone.curve("reward_accuracy")[0] == 0
    assert sum(run.curve("computed_tokens")) < 0.8 * sum(alone.curve("computed_tokens"))


def test_prepare_shows_and_counts_pairs_and_its_file_trains_alike(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"), CHATML_TOKENS)
    good = [{"prompt": f"Twice {n}?", "chosen": f"It is {2 * n}.", "rejected": "No."} for n in range(7)]
    bad = [
        ("Same?", "Yes.", "Yes."),
        ("Empty?", "Yes.", ""),
        ("Long" * 30, "Yes.", "No."),
        ("Late?", "a" * 90, "a" * 99),
    ]
    write_rows(tmp_path / "rows.jsonl", good + [dict(zip(good[0], row, strict=True)) for row in bad])
    job = Job(tmp_path, DPO | {"data.max_length": 60})
    shown = job.command("prepare", "--to", "prepared").stdout
    assert "pairs: 7 of 11 read" in shown and "2 whose chosen and rejected sides are equal" in shown
    assert "1 with nothing to train on one side" in shown and "1 with no label on one side within" in shown
    assert re.search(r"pair 1, chosen .*⟦It is 0.<\|im_end\|>⟧.*pair 1, rejected .*⟦No.<\|im_end\|>⟧", shown, re.DOTALL)
    with h5py.File(tmp_path / "prepared/train.h5") as file:
        assert (file.attrs["meshtune_format"], file.attrs["rows_per_example"], len(file["offsets"])) == (2, 2, 15)
    assert_identical(job.train("data.train=prepared/train.h5", to="from-file"), job.train())
    refused = Job(tmp_path, {"data.train": "prepared/train.h5"}).train(to="supervised", code=2)
    assert "[dpo]" in only_error(refused.log)


def test_init_writes_a_dpo_config_for_transcripts(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"))
    start = "\n\nHuman: Twice {}?\n\nAssistant: "
    rows = [{"chosen": start.format(n) + str(2 * n), "rejected": start.format(n) + "No."} for n in range(8)]
    write_rows(tmp_path / "rows.jsonl", rows)
    config = meshtune("init", "model", "rows.jsonl", cwd=tmp_path).stdout
    assert "[dpo]" in config and "raw = true" in config
    (tmp_path / "job.toml").write_text(config)
    log = meshtune("train", "job.toml", "train.device=cpu", cwd=tmp_path).stderr
    assert "reward margin" in log and "learning rate" not in log

    write_rows(
        tmp_path / "rows.jsonl", [{"task": f"Twice {n}?", "chosen": str(2 * n), "rejected": "No."} for n in range(8)]
    )
    config = meshtune("init", "model", "rows.jsonl", cwd=tmp_path).stdout
    assert "task" in tomllib.loads(config)["data"]["prompt"] and "raw" not in config


def test_transcripts_of_one_prompt_are_held_out_together(tmp_path):
    save_tokenizer(save_model(tmp_path / "model"))
    answers = [("I do.", "I do not."), ("Yes.", "No."), ("It is so.", "It is not.")]
    start = "\n\nHuman: Is it {}?\n\nAssistant: "
    rows = [{"chosen": start.format(n) + a, "rejected": start.format(n) + b} for n in range(9) for a, b in answers]
    write_rows(tmp_path / "rows.jsonl", rows)
    shown = Job(tmp_path, DPO | {"data.raw": True, "data.validation_split": 1}).command("prepare").stdout
    assert "pairs: 3 of 3 read" in shown and len(set(re.findall(r"Is it \d", shown.split("data.validation")[1]))) == 1


def test_the_log_warns_of_a_high_rate_and_of_falling_rewards(tmp_path):
    save_inputs(tmp_path, rows=token_pairs(7))
    job = Job(tmp_path, DPO | {"train.max_steps": 6})
    assert "falling" not in job.train(to="sound").log
    # A model that is too sure of itself gives both answers far less than its reference does.
    shutil.copytree(tmp_path / "model", tmp_path / "reference")
    edit_weights(tmp_path / "model", lambda weights: weights["model.norm.weight"].mul_(9))
    log = job.train("dpo.reference=reference", "optimizer.lr=1e-4").log
    assert "is a learning rate for supervised training" in log
    assert log.count("both rewards are falling together") == 1
