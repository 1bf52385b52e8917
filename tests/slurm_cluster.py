"""The `slurm` fixture: a real two-node cluster on loopback, shared by all tests. pyproject.toml loads it."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
LOCAL_SLURM = ROOT / "scripts" / "local-slurm"
UNAVAILABLE = 3
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}
SITE_VARIABLES = ("SLURM_", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SCANCEL_")


def wait_for(condition, explain=str, timeout=120):
    """Return the first true value of `condition()`, or fail with the text of `explain()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s\n{explain()}"
        time.sleep(0.1)
    return value


class Cluster:
    """Nodes n1 and n2, with 4 CPUs and 2 fake GPUs each."""

    def __init__(self, folder):
        self.folder = folder
        exports = (line.removeprefix("export ").split("=", 1) for line in (folder / "env").read_text().splitlines())
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(SITE_VARIABLES)}
        self.env |= dict(exports)

    def run(self, *argv, cwd=None, env=None, code=0):
        """Run a command, such as salloc or scancel, against the cluster. Returns the finished process."""
        done = subprocess.run(
            list(map(str, argv)),
            cwd=cwd,
            env=self.env | {key: str(value) for key, value in (env or {}).items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == code, f"{argv} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def submit(self, *argv, cwd, env=None):
        """`sbatch ARGV` in the folder `cwd`, where the job's log also goes."""
        return Job(self, self.run("sbatch", "--parsable", *argv, cwd=cwd, env=env).stdout.strip(), Path(cwd))

    def clear(self):
        self.run("scancel", "--me")
        wait_for(lambda: not self.run("squeue", "--noheader").stdout)


class Job:
    def __init__(self, cluster, name, folder):
        self.cluster = cluster
        self.id = name
        self.folder = folder

    def task(self, number):
        """One task of an array."""
        return Job(self.cluster, f"{self.id}_{number}", self.folder)

    def field(self, name):
        """A field of `squeue --Format`."""
        argv = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={self.id}", f"--Format={name}:"]
        return self.cluster.run(*argv).stdout.strip()

    def state(self):
        return self.field("State")

    def restarts(self):
        return int(self.field("RestartCnt"))

    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def wait_for(self, condition, timeout=120):
        return wait_for(condition, lambda: f"job {self.id} is {self.state()}:\n{self.log()}", timeout)

    def wait(self, timeout=120):
        """Wait for the job's end, and return its script's exit code."""
        self.wait_for(lambda: self.state() in ENDED, timeout)
        return os.waitstatus_to_exitcode(int(self.field("exit_code")))

    def signal(self, name, *options):
        """Signal the ranks; with "--batch", the script instead."""
        self.cluster.run("scancel", f"--signal={name}", *options, self.id)

    def cancel(self):
        self.cluster.run("scancel", self.id)

    def restart(self):
        """Wait until the job has been requeued, and start it without Slurm's two-minute pause."""
        self.wait_for(lambda: self.state() in {"PENDING", *ENDED})
        assert self.state() == "PENDING", f"job {self.id} was not requeued:\n{self.log()}"
        # Slurm revokes the old run's credentials up to the current second.
        time.sleep(1)
        self.cluster.run("scontrol", "update", f"job={self.id}", "starttime=now")
        self.wait_for(lambda: self.state() != "PENDING")


@pytest.fixture(scope="session")
def slurm_daemons():
    # pytest's own folders can be too long for a socket's path.
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    try:
        started = subprocess.run([LOCAL_SLURM, "start", folder], capture_output=True, text=True, timeout=180)
        if started.returncode == UNAVAILABLE and os.environ.get("CI") != "true":
            pytest.skip(started.stderr.strip())
        assert started.returncode == 0, started.stderr
        yield Cluster(folder)
    finally:
        subprocess.run([LOCAL_SLURM, "stop", folder], check=True, timeout=180)
        shutil.rmtree(folder)


@pytest.fixture
def slurm(slurm_daemons):
    """The cluster, with an empty queue. Jobs that a test leaves behind are cancelled."""
    yield slurm_daemons
    slurm_daemons.clear()
