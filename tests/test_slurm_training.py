"""The real binary on a real Slurm, started by sbatch, by srun in an allocation, and as an array."""

import json
import time

import psutil
import pytest
import torch
from launch import BINARY, ROOT, Run, assert_identical, assert_same_within_rounding, meshtune, only_error

TRAIN = ROOT / "slurm" / "train.sh"
SWEEP = ROOT / "slurm" / "sweep.sh"
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1"]


@pytest.fixture
def site(tmp_path):
    """Where and how Slurm's commands are run. The nodes are one machine, so a rank must not take every core."""
    env = {"MESHTUNE": BINARY, "XDG_CACHE_HOME": tmp_path / "cache", "OMP_NUM_THREADS": 1}
    return {"cwd": tmp_path, "env": env | {"OMPI_MCA_mpi_yield_when_idle": 1}}


def preempt(submitted, run, after_step):
    metrics = run.folder / "metrics.jsonl"
    deadline = time.monotonic() + 120
    while not metrics.exists() or metrics.read_text().count("\n") < after_step:
        assert time.monotonic() < deadline, submitted.log()
        time.sleep(0.005)
    # The run is held while Slurm delivers the signal, or it could finish first.
    rank_0 = psutil.Process(json.loads((run.folder / "lock" / "owner.json").read_text())["process"])
    rank_0.suspend()
    try:
        submitted.signal("USR1")
    finally:
        rank_0.resume()
    submitted.restart()
    return run.steps()[-1]


def test_job_that_is_requeued_twice_ends_as_an_undisturbed_one(slurm, job, site):
    # The learning rate is constant, so that the last steps count as much as the first.
    arguments = ["job.toml", "train.max_steps=150", "optimizer.schedule=constant", "parallel.zero=3"]
    assert slurm.submit(*TWO_NODES, TRAIN, *arguments, "output.dir=undisturbed", **site).wait() == 0
    submitted = slurm.submit(*TWO_NODES, TRAIN, *arguments, **site)
    run = Run(job.folder / "run")
    first_stop = preempt(submitted, run, after_step=2)
    preempt(submitted, run, after_step=first_stop + 2)
    assert (submitted.wait(), submitted.restarts()) == (0, 2), submitted.log()
    assert submitted.log().count("resuming from") == 2
    assert_identical(run, Run(job.folder / "undisturbed"))


def test_job_saves_and_requeues_before_slurms_own_limit(slurm, job, site):
    # The first try idles in its fetch until under 20 of its 60 seconds are left. The second has the copy.
    idle = 'until [[ $(squeue -h -j "$SLURM_JOB_ID" -o %L) < 0:20 ]]; do sleep 1; done; cp rows.jsonl "$2"'
    fetch = json.dumps(["bash", "-c", idle, "bash", "{from}", "{to}"])
    arguments = ["job.toml", "data.train=slow://rows.jsonl", f"remote.fetch={fetch}"]
    # CONT takes the place of the script's warning signal, and asks for nothing.
    submitted = slurm.submit("--time=1", "--signal=CONT@1", *TWO_NODES, TRAIN, *arguments, **site)
    submitted.wait_for(lambda: "requeueing" in submitted.log())
    submitted.restart()
    assert (submitted.wait(), submitted.restarts()) == (0, 1), submitted.log()
    assert "stopped after step 1 (time-limit)" in submitted.log()
    assert Run(job.folder / "run").steps() == [1, 2, 3, 4]


def test_srun_in_an_allocation(slurm, job, site):
    def srun(mpi, code):
        train = [BINARY, "train", "job.toml", "parallel.tensor=2"]
        return slurm.run("salloc", *TWO_NODES, "srun", f"--mpi={mpi}", *train, code=code, **site).stderr

    run = Run(job.folder / "run")
    assert "srun --mpi" in only_error(srun("none", code=2))
    assert not run.folder.exists() and not (job.folder / "cache").exists()
    assert "tensor 2" in srun("pmix", code=0)
    assert_same_within_rounding(run, job.train(to="alone"))


def test_array_trains_each_line_from_one_cache(slurm, job, site):
    learning_rates = [0.01, 0.02, 0.03, 0.04]
    (job.folder / "rates.txt").write_text("".join(f"optimizer.lr={lr}\n" for lr in learning_rates))
    upload = json.dumps(["install", "-D", "{from}", "{to}"])
    common = ["output.dir=sweep", "remote.dir=copies", f"remote.upload={upload}"]
    array = slurm.submit("--array=1-4", SWEEP, "job.toml", "rates.txt", *common, **site)
    for number, lr in enumerate(learning_rates, 1):
        assert array.task(number).wait() == 0, array.task(number).log()
        run = Run(job.folder / "sweep" / f"task-{number}")
        assert (run.state(), run.curve("lr")[0]) == ("finished", lr)
        copy = Run(job.folder / "copies" / f"task-{number}")
        torch.testing.assert_close(copy.weights(), run.weights(), rtol=0, atol=0)
    table = meshtune("report", "sweep", cwd=job.folder).stdout
    assert [line.split()[0] for line in table.splitlines()[1:]] == [f"sweep/task-{n}" for n in (1, 2, 3, 4)]
    assert [path.suffix for path in (job.folder / "cache").rglob("*") if path.is_file()] == [".h5"]
