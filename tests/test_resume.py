"""What the same command, or a changed one, does in a folder that has a run."""

import json
import shutil
import time

import pytest
import torch
import xxhash
from launch import assert_identical, only_error, write_rows
from tiny import CHATML_TOKENS, edit_weights, save_tokenizer, token_rows


def test_training_longer_needs_accept_changes(job):
    constant = "optimizer.schedule=constant"
    job.train(constant)
    assert "train.max_steps" in only_error(job.train(constant, "train.max_steps=7", code=2).log)
    longer = job.train(constant, "train.max_steps=7", "--accept-changes")
    assert "step 4/" not in longer.log and (longer.folder / "earlier-1-final" / "config.json").exists()
    assert_identical(longer, job.train(constant, "train.max_steps=7", to="in-one-go"))


def test_moved_inputs_are_no_change_but_edited_ones_are(job):
    undisturbed = job.train(to="undisturbed")
    job.train("--stop-after", 2, code=75)
    (job.folder / "rows.jsonl").rename(job.folder / "moved.jsonl")
    shutil.copytree(job.folder / "model", job.folder / "moved")

    write_rows(job.folder / "rows.jsonl", token_rows(seed=1))
    edit_weights(job.folder / "model", lambda weights: weights["model.layers.1.mlp.up_proj.weight"][5, 5].add_(1))
    error = only_error(job.train(code=2).log)
    assert "data.train" in error and "model.path" in error

    assert_identical(job.train("data.train=moved.jsonl", "model.path=moved"), undisturbed)


def test_finished_run_notices_edited_data_and_a_new_dtype(job):
    job.train()
    run = job.train("output.dtype=bf16")
    assert "step 4/" not in run.log and {tensor.dtype for tensor in run.weights().values()} == {torch.bfloat16}
    write_rows(job.folder / "rows.jsonl", token_rows(seed=1))
    assert "data.train" in only_error(job.train("output.dtype=bf16", code=2).log)
    shutil.rmtree(run.folder / "checkpoints")
    assert "finished already" in job.train("output.dtype=bf16").log


def test_stopped_run_without_its_checkpoints_is_not_restarted(job):
    run = job.train("--stop-after", 2, code=75)
    shutil.rmtree(run.folder / "checkpoints")
    assert "checkpoints are gone" in only_error(job.train(code=2).log)
    assert run.steps() == [1, 2]


def test_bad_side_file_is_refused_before_training(job):
    save_tokenizer(job.folder / "model", CHATML_TOKENS)
    write_rows(job.folder / "rows.jsonl", [{"prompt": "Well?", "response": "Yes."}])
    (job.folder / "model" / "generation_config.json").write_text("{")
    run = job.train(code=2)
    assert "generation_config.json" in only_error(run.log) and not run.folder.exists()


def test_failed_export_is_retried_without_training(job):
    beyond_fp16 = 1e6
    edit_weights(job.folder / "model", lambda weights: weights["model.embed_tokens.weight"][0].fill_(beyond_fp16))
    failed = job.train("output.dtype=fp16", code=1)
    assert "output.dtype" in only_error(failed.log)
    assert failed.state() == "failed" and not list(failed.folder.glob("*final*"))
    seconds = failed.curve("seconds")

    retried = job.train("output.dtype=bf16")
    assert (retried.state(), retried.steps(), retried.curve("seconds")) == ("finished", [1, 2, 3, 4], seconds)
    assert retried.weights()["model.embed_tokens.weight"].max() > 0.9 * beyond_fp16


def test_what_a_killed_job_left_half_written_is_cleared(job):
    run = job.train("--stop-after", 2, code=75)
    partial = run.folder / "checkpoints" / "partial-step-000003"
    partial.mkdir()
    (partial / "rank-00005.safetensors").write_text("cut short")
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "loss": 1.0}\n{"step": 4, "lo')
    run = job.train()
    assert partial.name in run.log
    assert (run.steps(), run.checkpoints()) == ([1, 2, 3, 4], ["step-000003", "step-000004"])
    assert [path.name for path in run.checkpoint(3).glob("rank-*")] == ["rank-00000.safetensors"]


def test_checkpoint_of_a_later_format_is_refused_and_not_passed_over(job):
    run = job.train("checkpoint.every_steps=1", "--stop-after", 2, code=75)
    path, blank = run.checkpoint(2) / "manifest.json", "0" * 16
    text = json.dumps({"version": 99, "checksum": blank, "something": "new"})
    path.write_text(text.replace(blank, xxhash.xxh3_64_hexdigest(text.encode())))
    assert "needs a newer meshtune" in only_error(job.train(code=2).log)
    assert (run.steps(), run.checkpoints()) == ([1, 2], ["step-000001", "step-000002"])


@pytest.mark.parametrize("told_by", ["variable", "squeue"])
def test_run_saves_before_its_allocation_ends(job, told_by):
    env = {"SLURM_JOB_ID": 12, "MESHTUNE_STOP_FILE": job.folder / "why"}
    if told_by == "variable":
        env["SLURM_JOB_END_TIME"] = int(time.time()) + 15
    else:
        squeue = job.folder / "squeue"
        squeue.write_text("#!/bin/sh\necho '13 4:00:00'; echo '12 0:15'\n")
        squeue.chmod(0o755)
        env["PATH"] = job.folder
    run = job.train(env=env, code=75)
    assert (run.state(), run.checkpoints()) == ("stopped", ["step-000001"])
    assert (job.folder / "why").read_text() == "cause=time-limit\nsteps_advanced=1\n"
