"""What the same command, or a changed one, does in a folder that has a run."""

import json
import re
import shutil
import time

import pytest
import torch
import xxhash
from launch import BINARY, Run, assert_identical, assert_same_within_rounding, execute, only_error, write_rows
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


def test_new_export_leaves_alone_what_final_links_to(job):
    final = job.train().folder / "final"
    final.symlink_to(moved := final.rename(job.folder / "moved"))
    (moved / "notes.txt").write_text("mine")
    assert {tensor.dtype for tensor in job.train("output.dtype=bf16").weights().values()} == {torch.bfloat16}
    assert (moved / "notes.txt").read_text() == "mine"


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


def test_resuming_rank_reads_its_slices_once_and_needs_no_more_memory(job):
    config = job.folder / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 12_000}))

    def max_bytes_read(last_step):
        # The kernel adds a child's counts to those of the shell that waited for it.
        counted = ["sh", "-c", '"$@"; [ $? = 75 ] && cat /proc/$$/io', "sh"]
        train = [BINARY, "train", "job.toml", "model.init=random", "data.max_length=4", "--stop-after", last_step]
        counts = re.findall(r"rchar: (\d+)", execute(["mpirun", "-np", 2, *counted, *train], job.folder).stdout)
        assert len(counts) == 2
        return max(map(int, counts))

    run = Run(job.folder / "run")
    fresh = max_bytes_read(1)
    resumed = max_bytes_read(2)
    shard = max(path.stat().st_size for path in run.checkpoint(1).glob("rank-*"))
    assert resumed - fresh == pytest.approx(shard, rel=0.1)
    first_peak, resumed_peak = run.curve("peak_memory_bytes")
    assert resumed_peak < first_peak + shard / 4


def corrupt_slice(checkpoint, tensor):
    """Flip a bit in the first moment of the tensor's largest stored slice."""

    def elements(stored):
        return (stored["rows"]["end"] - stored["rows"]["start"]) * (
            stored["columns"]["end"] - stored["columns"]["start"]
        )

    stored = max(json.loads((checkpoint / "manifest.json").read_text())["tensors"][tensor]["boxes"], key=elements)
    shard = checkpoint / f"rank-{stored['rank']:05}.safetensors"
    data = bytearray(shard.read_bytes())
    data[stored["offset"] + 4 * elements(stored)] ^= 1
    shard.write_bytes(data)


@pytest.mark.parametrize("mesh", ["parallel.zero=1", "parallel.tensor=2"], ids=["slice-read-whole", "slice-cut-in-two"])
def test_damaged_checkpoints_are_named_and_passed_over_on_any_mesh(job, mesh):
    tensor = "model.layers.2.mlp.down_proj.weight"
    run = job.train("checkpoint.every_steps=1", "checkpoint.keep=0", "--stop-after", 3, ranks=2, code=75)
    corrupt_slice(run.checkpoint(3), tensor)
    (run.checkpoint(2) / "rank-00001.safetensors").unlink()
    run = job.train(mesh, ranks=2)
    assert re.findall(r"passing over .*/(step-\d+)/", run.log) == ["step-000003", "step-000002"]
    assert tensor in run.log and re.findall(r"resuming from .*/(step-\d+)", run.log) == ["step-000001"]
    assert run.checkpoints()[:2] == ["damaged-1-step-000002", "damaged-1-step-000003"]
    assert_same_within_rounding(run, job.train(to="undisturbed"))


def test_damaged_checkpoint_is_named_when_the_one_before_is_refused(job):
    job.train("--stop-after", 1, code=75)
    run = job.train("optimizer.lr=0.01", "--accept-changes", "--stop-after", 2, code=75)
    corrupt_slice(run.checkpoint(2), "model.norm.weight")
    log = job.train("optimizer.lr=0.01", code=2).log
    assert re.search(r"passing over .*/step-000002/", log) and "optimizer.lr" in only_error(log)


def test_checkpoint_of_a_later_format_is_refused_and_not_passed_over(job):
    run = job.train("checkpoint.every_steps=1", "--stop-after", 2, code=75)
    path = run.checkpoint(2) / "manifest.json"
    blank = "0" * 16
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
        squeue.write_text("#!/bin/sh\necho '13 4:00:00'; [ -n \"$SQUEUE_PARTITION\" ] || echo '12 0:15'\n")
        squeue.chmod(0o755)
        env |= {"PATH": job.folder, "SQUEUE_PARTITION": "another"}
    run = job.train(env=env, code=75)
    assert (run.state(), run.checkpoints()) == ("stopped", ["step-000001"])
    assert (job.folder / "why").read_text() == "cause=time-limit\nsteps_advanced=1\n"
