"""Starting the binary as a user does, and reading what a run leaves behind."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from side_by_side import MPI_ENV

ROOT = Path(__file__).resolve().parent.parent
GIVEN_BINARY = os.environ.get("MESHTUNE") or ROOT / "target" / "release" / "meshtune"
# The path must be absolute, since each test runs the binary in a folder of its own.
BINARY = os.path.abspath(shutil.which(GIVEN_BINARY) or GIVEN_BINARY)
# The CUDA headers and libraries that come with PyTorch.
CUDA_TOOLKIT = Path(torch.__file__).parents[1] / "nvidia/cu13"
# Only a job that hangs takes this long, even on a loaded machine.
TIMEOUT = 300
# With an epsilon above the gradients, Adam's update is smooth in them: a wrong gradient shows in the weights, and
# rounding does not.
SMOOTH_ADAM = {"optimizer.lr": 0.05, "optimizer.eps": 0.05, "optimizer.weight_decay": 0.1}


def execute(argv, cwd, code=0, env=None, stderr=subprocess.PIPE):
    """Run a command to its end in `cwd`, which also gets the cache, and check its exit code."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}
    env = inherited | MPI_ENV | {"XDG_CACHE_HOME": Path(cwd) / "cache", "HF_HUB_OFFLINE": 1} | (env or {})
    argv = list(map(str, argv))
    env = {key: str(value) for key, value in env.items()}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(argv, cwd=cwd, env=env, text=True, **streams) as process:
        try:
            out, err = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            # mpirun gives each rank a process group of its own.
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            pytest.fail(f"{argv} hung:\n{process.communicate()[1]}")
    assert process.returncode == code, f"{argv} exited {process.returncode}, not {code}:\n{out}{err}"
    return subprocess.CompletedProcess(argv, code, out, err)


def meshtune(*arguments, ranks=1, **options):
    return execute([*(["mpirun", "-np", ranks] if ranks > 1 else []), BINARY, *arguments], **options)


def require(condition, reason):
    """Skips a test that this machine cannot run, except in CI."""
    if not condition:
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)


def with_mount(mount_arguments, argv):
    """Wraps `argv` so that it runs with this bind mount, which no other process sees."""
    private = ["unshare", "--map-root-user", "--mount"]
    require(subprocess.run([*private, "true"], capture_output=True).returncode == 0, "no private mounts are allowed")
    return [*private, "sh", "-c", f'mount --bind {mount_arguments} && exec "$@"', "sh", *argv]


def write_config(path, settings):
    path.write_text("".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items()))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def only_error(log):
    """The text of the one error in a job's log. Its time stamp tells it from the launcher's errors."""
    errors = re.split(r"\d\dZ error: ", log)[1:]
    assert len(errors) == 1, log
    return errors[0]


@dataclass
class Run:
    """An output folder, with what its last job printed."""

    folder: Path
    log: str = ""

    def records(self, field):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if field in record]

    def curve(self, field):
        return [record[field] for record in self.records(field)]

    def steps(self, field="loss"):
        return [record["step"] for record in self.records(field)]

    def state(self):
        return json.loads((self.folder / "run.json").read_text())["state"]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def checkpoint(self, step):
        return self.folder / "checkpoints" / f"step-{step:06}"

    def weights(self):
        return read_weights(self.folder / "final")


def read_weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


class Job:
    """A job.toml for four short steps on the folder's model/ and rows.jsonl."""

    def __init__(self, folder, settings=None):
        usual = {
            "model.path": "model",
            "data.train": "rows.jsonl",
            "train.global_batch_size": 7,
            "train.max_steps": 4,
            "train.device": "cpu",
            "train.precision": "fp32",
            "output.dir": "run",
        }
        self.folder = folder
        self.settings = usual | SMOOTH_ADAM | (settings or {})
        write_config(folder / "job.toml", self.settings)

    def command(self, name, *arguments, **options):
        return meshtune(name, "job.toml", *arguments, cwd=self.folder, **options)

    def export(self, *arguments, **options):
        return meshtune("export", self.settings["output.dir"], *arguments, cwd=self.folder, **options)

    def train(self, *arguments, to="run", **options):
        return Run(self.folder / to, self.command("train", f"output.dir={to}", *arguments, **options).stderr)


def assert_same_within_rounding(run, other):
    assert run.steps() == other.steps()
    for field in ("loss", "grad_norm", "val_loss"):
        assert run.curve(field) == pytest.approx(other.curve(field), rel=2e-5), field
    assert run.curve("label_tokens") == other.curve("label_tokens")
    torch.testing.assert_close(run.weights(), other.weights(), rtol=0, atol=5e-6)


def assert_identical(run, other):
    for field in ("step", "loss", "grad_norm", "lr", "loss_scale", "val_loss"):
        assert run.curve(field) == other.curve(field), field
    torch.testing.assert_close(run.weights(), other.weights(), rtol=0, atol=0)
