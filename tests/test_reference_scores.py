"""The reference model's scores are computed once, survive stops, and never come from trained weights."""

import re
import shutil
import signal
import subprocess

import pytest
from launch import BINARY, Job, assert_identical, assert_same_within_rounding, only_error, write_rows
from tiny import CHATML_TOKENS, edit_weights, save_inputs, save_model, save_tokenizer, token_pairs

DPO = {"dpo.beta": 0.2, "optimizer.lr": 0.02, "optimizer.eps": 0.5, "data.cache_dir": "cache"}


@pytest.fixture
def job(tmp_path):
    save_inputs(tmp_path, rows=token_pairs(40))
    return Job(tmp_path, DPO)


def scored(run):
    return sum(map(int, re.findall(r"scoring (\d+) pairs", run.log)))


def forget_scores(job):
    shutil.rmtree(job.folder / "cache")
    shutil.rmtree(job.folder / "run/reference-scores")


def test_a_sweep_scores_each_pair_that_it_uses_once_for_each_reference(job):
    assert scored(job.train(to="first")) == 28
    assert scored(job.train("dpo.beta=0.5", "dpo.loss=ipo", "lora.rank=2", "dpo.reference=model", to="lora")) == 0
    assert scored(job.train("train.max_steps=9", to="longer", ranks=2)) == 12
    for number, other in enumerate(
        [["lora.init_from=lora/final"], ["lora.rank=2", "model.quantize=nf4"], ["train.precision=bf16"]]
    ):
        assert scored(job.train("train.max_steps=1", *other, to=f"other-{number}")) == 7


def test_a_stop_while_scoring_keeps_what_was_scored(job):
    write_rows(job.folder / "rows.jsonl", token_pairs(700))
    job = Job(job.folder, DPO | {"data.validation": "rows.jsonl", "train.global_batch_size": 2, "train.max_steps": 2})
    argv = ["env", "MESHTUNE_STOP_FILE=stop", "XDG_CACHE_HOME=" + str(job.folder), BINARY, "train", "job.toml"]
    with subprocess.Popen(argv, cwd=job.folder, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if re.search(r"scored 2/704 pairs", line))
        process.send_signal(signal.SIGUSR1)
        assert "stopped while scoring (signal)" in process.stderr.read()
    assert process.returncode == 75 and "scored 2/704 pairs" in (job.folder / "run/train.log").read_text()
    batches = int(re.search(r"steps_advanced=(\d+)", (job.folder / "stop").read_text())[1])
    run = job.train()
    assert 0 < batches < 350 and scored(run) <= 704 - 2 * batches
    assert_identical(run, job.train("data.cache_dir=other", to="undisturbed"))


def test_a_resume_needs_neither_the_cache_nor_the_adapter_that_it_started_from(job):
    job.train("lora.rank=2", to="start")
    settings = ["lora.init_from=start/final"]
    undisturbed = job.train(*settings, to="undisturbed")
    job.train(*settings, "--stop-after=1", code=75)
    forget_scores(job)
    assert scored(job.train(*settings, "--stop-after=2", code=75, ranks=2)) == 21

    shutil.rmtree(job.folder / "cache")
    (job.folder / "start").rename(job.folder / "moved")
    assert scored(job.train(*settings, "--stop-after=3", code=75)) == 0
    forget_scores(job)
    assert "dpo.reference" in job.train(*settings, code=2).log
    assert_same_within_rounding(job.train(*settings, "dpo.reference=moved/final"), undisturbed)


def test_trained_weights_never_take_the_references_place(job):
    undisturbed = job.train("train.max_steps=5", "optimizer.schedule=constant", to="undisturbed")
    job.train("optimizer.schedule=constant")
    longer = ["optimizer.schedule=constant", "train.max_steps=5", "--accept-changes"]
    forget_scores(job)
    shutil.copytree(job.folder / "run/final", job.folder / "trained")
    assert "has changed since" in only_error(job.train(*longer, "model.path=trained", code=2).log)
    job.command("train", "optimizer.schedule=constant", "dpo.reference=trained", code=2)
    assert_same_within_rounding(job.train(*longer, "model.path=trained", "dpo.reference=model"), undisturbed)


def test_a_named_reference_that_was_overwritten_is_refused_once_it_is_needed(job):
    shutil.copytree(job.folder / "model", job.folder / "reference")
    job.train("dpo.reference=reference", "--stop-after=1", code=75)
    edit_weights(job.folder / "reference", lambda weights: weights["model.norm.weight"].mul_(2))
    job.train("dpo.reference=reference", "--stop-after=2", code=75)
    forget_scores(job)
    assert "has changed since" in only_error(job.train("dpo.reference=reference", code=2).log)


def test_what_cannot_be_a_reference_is_refused(job):
    save_tokenizer(job.folder / "model", CHATML_TOKENS)
    save_tokenizer(save_model(job.folder / "other"), CHATML_TOKENS[::-1])
    assert "vocabulary" in only_error(job.train("dpo.reference=other", code=2).log)
    assert "dpo.reference" in job.train("dpo.reference=./nowhere", code=2).log
    assert "dpo.reference" in only_error(job.command("eval", "data.validation=rows.jsonl", code=2).stderr)

    write_rows(job.folder / "plain.jsonl", [{"input_ids": [4, 5, 6]}] * 9)
    Job(job.folder, {"data.train": "plain.jsonl"}).train("--stop-after=1", code=75)
    assert "began without it" in only_error(Job(job.folder, DPO).train("--accept-changes", code=2).log)


@pytest.mark.parametrize(
    "settings",
    [
        ["model.add_tokens=<tool>", "dpo.reference=./model"],
        ["model.quantize=nf4", "lora.targets=q_proj", "lora.modules_to_save=down_proj"],
    ],
)
def test_the_reference_starts_out_as_the_model_does(tmp_path, settings):
    tokenizer = save_tokenizer(tmp_path / "model", CHATML_TOKENS)
    save_model(tmp_path / "model", vocab_size=len(tokenizer), intermediate_size=64)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "chosen": "<tool>", "rejected": "No."} for n in range(7)])
    run = Job(tmp_path, DPO).train(*settings)
    assert run.curve("reward_margin")[0] == pytest.approx(0, abs=1e-5) and run.curve("reward_margin")[-1] > 0.01


def test_another_loss_starts_the_patience_anew(job):
    settings = ["data.validation=rows.jsonl", "train.validate_every_steps=1", "train.patience=2", "train.max_steps=6"]
    job.train(*settings, "--stop-after=2", code=75)
    assert job.train(*settings, "dpo.loss=ipo", "--accept-changes").steps() == [1, 2, 3, 4, 5, 6]
