"""slurm/train.sh and slurm/sweep.sh on a real Slurm, with tests/stand_in.sh for the binary."""

import shutil
import subprocess
from typing import NamedTuple

import psutil
import pytest
from slurm_cluster import LOCAL_SLURM, ROOT

TRAIN = ROOT / "slurm" / "train.sh"
SWEEP = ROOT / "slurm" / "sweep.sh"
STAND_IN = ROOT / "tests" / "stand_in.sh"


@pytest.fixture
def submit(slurm, tmp_path):
    def submit(*argv, **behaviour):
        env = {f"STAND_IN_{key.upper()}": value for key, value in behaviour.items()}
        return slurm.submit(*argv, cwd=tmp_path, env=env | {"MESHTUNE": STAND_IN, "SLURM_WAIT": 5})

    return submit


class StartedRank(NamedTuple):
    node: str
    # The CPUs that the job step has on that node.
    cpus: int
    argv: list[str]


def started(job, ranks=2, task=0, restart=0):
    """Wait for the ranks to start, and return what each one recorded."""
    paths = [job.folder / f"started-{task}-{restart}-{rank}" for rank in range(ranks)]
    job.wait_for(lambda: all(path.exists() for path in paths))
    records = [path.read_text().split("\0") for path in paths]
    return [StartedRank(node, int(cpus), argv) for node, cpus, *argv, _ in records]


def saved(job, restart=0):
    return len(list(job.folder.glob(f"saved-*-{restart}-*")))


def launch_at_site(folder, config, env, mpi_types="pmix", mpi_library="libmpich.so.12"):
    """The arguments and the variables that train.sh gives to a stand-in for srun, at a site with these settings."""
    programs = {
        "ldd": f"echo {mpi_library}",
        "scontrol": "\n".join(f"echo '{key:24}= {value}'" for key, value in config.items()),
        "srun": f'if [ "$1" = --mpi=list ]; then echo {mpi_types} >&2; else echo "$@"; env; fi',
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    env = env | {"PATH": f"{folder}:/usr/bin:/bin", "SLURM_JOB_ID": "1", "MESHTUNE": STAND_IN}
    arguments, *variables = subprocess.check_output([TRAIN, "job.toml"], env=env, text=True).splitlines()
    return arguments.split(), dict(line.split("=", 1) for line in variables)


def test_daemons_listen_on_loopback_only(slurm):
    daemons = [psutil.Process(int((slurm.folder / f"{name}.pid").read_text())) for name in ("slurmctld", "n1", "n2")]
    addresses = [c.laddr.ip for daemon in daemons for c in daemon.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(addresses) == 3 and all(address.startswith("127.") for address in addresses)


def test_second_start_leaves_the_cluster_alone(slurm):
    assert "already running" in slurm.run(LOCAL_SLURM, "start", slurm.folder, code=2).stderr
    assert slurm.run("sinfo", "--noheader", "--format=%t %N").stdout == "idle n[1-2]\n"


def test_arguments_reach_both_nodes_intact(submit):
    arguments = ["my job.toml", "data.prompt={{ q }}  'a' \"b\" $(touch ran) *", "data.system="]
    job = submit("--nodes=2", "--cpus-per-task=2", TRAIN, *arguments, exit=0)
    assert job.wait() == 0, job.log()
    assert started(job, 4) == [(node, 4, ["train", *arguments]) for node in ("n1", "n1", "n2", "n2")]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["--gpus-per-task=1"], ["0,1", "0,1"]),
        (["--gres=gpu:1"], ["0", "0"]),
        (["--gpus-per-task=1", "--gpu-bind=map_gpu:1,0"], ["1", "0"]),
    ],
)
def test_ranks_see_just_their_jobs_gpus_unless_a_binding_is_asked_for(submit, options, shown):
    job = submit("--ntasks=2", *options, TRAIN, "job.toml", exit=0)
    assert job.wait() == 0, job.log()
    assert [(job.folder / f"gpus-0-0-{rank}").read_text().strip() for rank in range(2)] == shown


@pytest.mark.parametrize(
    ("options", "cpus"), [([], 2), (["--exclusive"], 4), (["--exclusive", "--cpus-per-task=3"], 3)]
)
def test_a_rank_has_two_cpus_or_all_that_the_job_got(submit, options, cpus):
    job = submit("--ntasks-per-node=1", *options, TRAIN, "job.toml", exit=0)
    assert started(job, 1)[0].cpus == cpus


@pytest.mark.parametrize(
    ("site", "available", "own", "used"),
    [
        ("cray_shasta", "pmix", "", ""),
        ("none", "pmix", "", "pmix"),
        ("(null)", "pmix", "", "pmix"),
        ("none", "pmi2", "", ""),
        ("pmi2", "pmix", "", ""),
        ("pmi2", "pmix", "pmix_v4", "pmix_v4"),
    ],
)
def test_pmix_is_chosen_only_where_nobody_chose(tmp_path, site, available, own, used):
    _, variables = launch_at_site(tmp_path, {"MpiDefault": site}, {"SLURM_MPI_TYPE": own}, mpi_types=available)
    assert variables["SLURM_MPI_TYPE"] == used


def test_open_mpi_gets_pmix_at_a_site_that_names_pmi2(tmp_path):
    _, variables = launch_at_site(tmp_path, {"MpiDefault": "pmi2"}, {}, mpi_library="libmpi.so.40")
    assert variables["SLURM_MPI_TYPE"] == "pmix"


@pytest.mark.parametrize(
    ("plugin", "constrains", "binding", "unbound"),
    [
        ("task/cgroup,task/affinity", "yes", "gres/gpu:per_task:1", True),
        ("task/cgroup", "yes", "gres/gpu:closest", False),
        ("task/cgroup", "no", "gres/gpu:per_task:1", False),
        ("task/affinity", "yes", "gres/gpu:per_task:1", False),
    ],
)
def test_gpus_are_unbound_where_a_cgroup_guards_other_jobs(tmp_path, plugin, constrains, binding, unbound):
    config = {"TaskPlugin": plugin, "ConstrainDevices": constrains}
    # Newer releases of Slurm pass --gpus-per-task on in these.
    given = {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1", "SLURM_TRES_BIND": binding}
    arguments, variables = launch_at_site(tmp_path, config, given)
    assert ("--gpu-bind=none" in arguments) == unbound and "SLURM_TRES_PER_TASK" not in variables
    assert variables.get("SLURM_TRES_BIND") == (binding if "closest" in binding else None)


@pytest.mark.parametrize("overrides", [[], ["train.max_steps=2"]])
def test_spool_copy_finds_its_checkout_and_the_quickstart(slurm, tmp_path, overrides):
    checkout = tmp_path / "my checkout"
    shutil.copytree(ROOT / "slurm", checkout / "slurm")
    (checkout / "target" / "release").mkdir(parents=True)
    shutil.copy(STAND_IN, checkout / "target" / "release" / "meshtune")
    job = slurm.submit("my checkout/slurm/train.sh", *overrides, cwd=tmp_path, env={"MESHTUNE": "", "STAND_IN_EXIT": 0})
    assert job.wait() == 0, job.log()
    config = "configs/quickstart.toml"
    data = "examples/sbatch.jsonl"
    assert started(job)[0].argv == ["train", f"{checkout}/{config}", f"data.train={checkout}/{data}", *overrides]
    assert (ROOT / config).is_file() and (ROOT / data).is_file()


def test_missing_binary_is_named(slurm, tmp_path):
    job = slurm.submit(TRAIN, cwd=tmp_path, env={"MESHTUNE": tmp_path / "absent"})
    assert job.wait() == 2
    assert f"{tmp_path}/absent is missing" in job.log()


def test_every_way_to_signal_saves_and_requeues(submit):
    job = submit("--nodes=2", TRAIN, "job.toml")
    ways = [("USR1",), ("TERM",), ("USR1", "--full"), ("TERM", "--batch")]
    for restart, way in enumerate(ways):
        started(job, 4, restart=restart)
        job.signal(*way)
        job.restart()
        assert saved(job, restart) == 4, job.log()
    (job.folder / "finish").touch()
    assert (job.wait(), job.restarts()) == (0, len(ways))
    assert job.log().count("requeueing job") == len(ways)


def test_own_time_limit_requeues(submit):
    job = submit(TRAIN, "job.toml", exit=75, cause="time-limit", steps=10)
    job.wait_for(lambda: job.restarts() == 1)
    assert "requeueing job" in job.log()


def test_site_defaults_for_squeue_and_export_do_not_stop_a_requeue(slurm, tmp_path):
    behaviour = {"STAND_IN_EXIT": 75, "STAND_IN_CAUSE": "signal"}
    # The second is what sbatch --export=NAMES leaves for srun.
    defaults = {"SQUEUE_PARTITION": "another", "SLURM_EXPORT_ENV": ",".join(["PATH", *behaviour])}
    job = slurm.submit(TRAIN, "job.toml", cwd=tmp_path, env={"MESHTUNE": STAND_IN} | behaviour | defaults)
    job.wait_for(lambda: "requeueing" in job.log())
    assert "requeueing job" in job.log()


def test_cancelled_job_saves_and_stays_cancelled(submit):
    job = submit(TRAIN, "job.toml")
    started(job)
    job.cancel()
    job.wait()
    assert (job.state(), job.restarts(), saved(job)) == ("CANCELLED", 0, 2), job.log()
    assert "not requeueing" in job.log()


def test_job_that_slurm_requeues_saves_and_restarts_once(slurm, submit):
    job = submit(TRAIN, "job.toml")
    started(job)
    slurm.run("scontrol", "requeue", job.id)
    job.restart()
    (job.folder / "finish").touch()
    assert (job.wait(), job.restarts(), saved(job)) == (0, 1, 2), job.log()


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        ({"exit": 75, "cause": "stop-after"}, "--stop-after"),
        ({"exit": 75, "cause": "signal", "steps": 0}, "no step was trained"),
        ({"exit": 2}, "exit code 2"),
        ({"exit": 1}, "exit code 1"),
    ],
    ids=["stop-after", "no-progress", "bad-config", "crash"],
)
def test_no_requeue(submit, behaviour, words):
    job = submit(TRAIN, "job.toml", **behaviour)
    assert (job.wait(), job.restarts()) == (behaviour["exit"], 0)
    assert words in job.log()


def test_dead_rank_ends_the_job(submit):
    job = submit(TRAIN, "job.toml", killed=1)
    assert job.wait() not in (0, 75)
    assert job.restarts() == 0


def test_interactive_allocation(slurm, tmp_path):
    env = {"MESHTUNE": STAND_IN, "STAND_IN_EXIT": 75, "STAND_IN_CAUSE": "signal"}
    done = slurm.run("salloc", "--nodes=2", "--ntasks=2", TRAIN, "job.toml", cwd=tmp_path, env=env, code=75)
    assert "interactive allocation" in done.stderr
    assert sorted(path.read_text()[:2] for path in tmp_path.glob("started-*")) == ["n1", "n2"]


def test_sweep_gives_each_task_its_line_and_folder(submit, tmp_path):
    lines = [
        "\ufeff# rates",
        "optimizer.lr=1e-4 # the default",
        "",
        "  optimizer.lr=2e-4\t'data.prompt=Q: {{ q }}'",
        'data.system="$(touch ran) *"',
        "output.dir=elsewhere",
    ]
    (tmp_path / "my rates.txt").write_text("\r\n".join(lines))
    job = submit("--array=1-4", SWEEP, "job.toml", "my rates.txt", "train.seed=1", exit=0)
    own = [["optimizer.lr=1e-4"], ["optimizer.lr=2e-4", "data.prompt=Q: {{ q }}"], ["data.system=$(touch ran) *"]]
    for task, words in enumerate([*own, ["output.dir=elsewhere"]], 1):
        assert job.task(task).wait() == 0, job.task(task).log()
        folder = f"output.dir=runs/my rates/task-{task}"
        assert started(job.task(task), 1, task)[0].argv == ["train", "job.toml", "train.seed=1", folder, *words]


def test_sweep_requeues_one_task_into_the_same_folder(submit, tmp_path):
    (tmp_path / "seeds").write_text("train.seed=1\ntrain.seed=2\n")
    job = submit("--array=1-2", SWEEP, "job.toml", "seeds", "output.dir=all")
    first = job.task(1)
    last = job.task(2)
    started(first, 1, task=1)
    before = started(last, 1, task=2)[0].argv
    last.signal("USR1")
    last.restart()
    after = started(last, 1, task=2, restart=1)[0].argv
    assert before == after == ["train", "job.toml", "output.dir=all/task-2", "train.seed=2"]
    (tmp_path / "finish").touch()
    assert [(task.wait(), task.restarts()) for task in (first, last)] == [(0, 0), (0, 1)]


@pytest.mark.parametrize(
    ("task", "file", "words"),
    [(0, "sweep", "--array=1-2"), (3, "sweep", "--array=1-2"), (2, "sweep", "quote"), (1, "absent", "absent")],
)
def test_sweep_refuses(tmp_path, task, file, words):
    (tmp_path / "sweep").write_text("train.seed=1\ndata.system='open\n")
    argv = ["env", f"SLURM_ARRAY_TASK_ID={task}", SWEEP, "job.toml", file]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and words in done.stderr
