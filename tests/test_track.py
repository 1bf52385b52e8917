"""`meshtune track`, with MLflow's real local store and W&B's real client in offline mode."""

import json
import os
import shutil
import subprocess
import sys
import time

import mlflow
import pytest
from launch import BINARY, TIMEOUT, Job, meshtune, only_error
from tiny import save_inputs
from wandb.proto import wandb_internal_pb2

SETTINGS = {"train.max_steps": 6, "data.validation": "rows.jsonl", "checkpoint.keep": 0}


@pytest.fixture
def job(tmp_path):
    save_inputs(tmp_path)
    return Job(tmp_path, SETTINGS)


def environment(folder):
    own = {name: str(folder) for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    return own | quiet | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/store.db"}


def track(job, *arguments, **options):
    env = environment(job.folder)
    return meshtune("track", *arguments, "--python", sys.executable, cwd=job.folder, env=env, **options).stderr


def mlflow_runs(folder):
    """Each run's config, status and points of the two losses, in the order of their starts."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    store = mlflow.MlflowClient(environment(folder)["MLFLOW_TRACKING_URI"])
    found = []
    for run in reversed(store.search_runs([store.get_experiment_by_name("tests").experiment_id])):
        points = {name: store.get_metric_history(run.info.run_id, name) for name in ("loss", "val_loss")}
        curves = {name: sorted((point.step, point.value) for point in points[name]) for name in points}
        found.append({"config": run.data.params, "tags": run.data.tags, "status": run.info.status} | curves)
    return found


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes before each piece of a record."""
    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) < 7:
            at += room
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(pieces)
            pieces = b""


def wandb_runs(folder):
    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    found = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        run = found.setdefault(file.stem, {"config": {}, "loss": [], "val_loss": []})
        for record in wandb_records(file):
            run["config"] |= {key: str(value) for key, value in values(record.config.update).items()}
            row = values(record.history.item)
            for name in row.keys() & {"loss", "val_loss"}:
                run[name].append((row["step"], row[name]))
    return list(found.values())


def assert_has_each_point_once(sent, run):
    for name in ("loss", "val_loss"):
        assert sent[name] == list(zip(run.steps(name), run.curve(name), strict=True))


def go_back(job, step):
    """Leaves the run as a kill would have before the checkpoint of `step` was committed."""
    shutil.rmtree(job.folder / f"run/checkpoints/step-{step:06}")


@pytest.mark.parametrize(
    ("flag", "read"), [("--mlflow", mlflow_runs), ("--wandb", wandb_runs)], ids=["mlflow", "wandb"]
)
def test_a_run_that_went_back_has_each_point_once(job, flag, read):
    job.train("--stop-after", 5, code=75)
    assert "sent 6 new" in track(job, ".", flag, "tests")
    go_back(job, 5)
    run = job.train("train.recompute=full")
    assert "sent 2 new" in track(job, "run", flag, "tests")
    (sent,) = read(job.folder)
    assert_has_each_point_once(sent, run)
    assert sent["config"]["optimizer.lr"] == "0.05"
    if flag == "--mlflow":
        assert (sent["status"], sent["tags"]["train.recompute"]) == ("FINISHED", "full")


def test_following_waits_for_a_run_and_sends_another_course_as_a_new_run(job):
    log = job.folder / "track.log"

    def wait_for(words):
        deadline = time.monotonic() + TIMEOUT
        while words not in log.read_text():
            assert follower.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)

    argv = [BINARY, "track", "run", "--mlflow", "tests", "--follow", "--python", sys.executable]
    with log.open("w") as stderr:
        follower = subprocess.Popen(argv, cwd=job.folder, env=os.environ | environment(job.folder), stderr=stderr)
    try:
        wait_for("waiting for a run")
        job.train("--stop-after", 5, code=75)
        wait_for("is stopped")
        assert "another `meshtune track`" in track(job, "run", "--mlflow", "tests", code=2)
        go_back(job, 5)
        run = job.train("optimizer.lr=5", "--accept-changes")
        assert follower.wait(TIMEOUT) == 0
    finally:
        follower.kill()
    first, second = mlflow_runs(job.folder)
    assert len(first["loss"]) == 5 and first["status"] == "KILLED"
    assert_has_each_point_once(second, run)


def test_a_run_that_finishes_before_the_last_step_sent_is_sent_anew(job):
    job.train("--stop-after", 5, code=75)
    track(job, "run", "--wandb", "tests")
    go_back(job, 5)
    run = job.train("train.max_steps=4", "--accept-changes")
    assert "another course" in track(job, "run", "--wandb", "tests")
    assert_has_each_point_once(wandb_runs(job.folder)[1], run)


def test_what_is_missing_is_named(job):
    job.train()
    error = only_error(meshtune("track", "run", "--wandb", "p", "--python", "absent", cwd=job.folder, code=2).stderr)
    assert "--python" in error
    bare = job.folder / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    assert (
        "pip install mlflow"
        in meshtune("track", "run", "--mlflow", "p", "--python", bare, cwd=job.folder, code=2).stderr
    )
