"""scripts/bundle, and scripts/gpu-check from the bundle, on a node without a network, MPI or HDF5."""

import importlib.util
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from launch import require
from test_scripts import ROOT, Machine

from gpu_check import models, node, parts, training
from gpu_check.report import Failure, Report, Status

TORCH = Path(importlib.util.find_spec("torch").origin).parent
SYSTEM_FILES = [
    *(f"lib*/{folder}{name}*" for folder in ("", "*/") for name in ("libmpi", "libopen-", "libpmix", "libhdf5")),
    *(f"lib*/{folder}{name}" for folder in ("", "*/") for name in ("openmpi", "pmix*", "hdf5")),
    *("share/openmpi", "../etc/openmpi", "bin/orte*", "bin/mpi*", "bin/ssh"),
]
FROM_THE_NODE = re.compile(r"ld-linux|libnss_|lib(c|m|dl|rt|util|pthread|resolv|stdc\+\+|gcc_s)\.so")
LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
NAMESPACES = ["unshare", "--map-root-user", "--mount", "--net"]


def run(argv, code=0, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    require(shutil.which("orterun") and shutil.which("patchelf"), "a bundle needs Open MPI 4 and patchelf")
    file = tmp_path_factory.mktemp("checkout") / "dist/meshtune.tar.gz"
    assert re.search(r"glibc 2\.\d+ or later", run([ROOT / "scripts/bundle", file]))
    return file


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node") / "my tools"
    folder.mkdir()
    run(["tar", "-C", folder, "-xzf", archive])
    return folder / "meshtune"


def on_bare_node(folder, argv, code=0, **variables):
    """Runs with only a loopback, with this system's MPI, HDF5 and ssh covered up, and with Python's packages moved."""
    require(subprocess.run([*NAMESPACES, "true"]).returncode == 0, "this host allows no private namespaces")
    python = Path(sys.executable).resolve()
    moved = folder / "packages"
    for name in ("packages", "bin"):
        (folder / name).mkdir(parents=True)
    (folder / "bin/python3").symlink_to(python)
    hidden = {path.resolve() for pattern in SYSTEM_FILES for path in Path("/usr").glob(pattern) if path.exists()}
    commands = [[python, "-c", LOOPBACK_UP], ["mount", "--bind", TORCH.parent, moved]]
    commands += [["mount", "--bind", "/dev/null", path] for path in hidden if path.is_file()]
    folders = sorted((path for path in {*hidden, TORCH.parent} if path.is_dir()), reverse=True)
    commands += [["mount", "-t", "tmpfs", "none", path] for path in folders]
    commands += [["exec", "env", *(f"{name}={value}" for name, value in variables.items()), *argv]]
    script = "\n".join(shlex.join(map(str, command)) for command in commands)
    env = {"PATH": f"{folder}/bin:/usr/bin:/bin", "HOME": folder, "PYTHONPATH": moved}
    return run([*NAMESPACES, "sh", "-ec", script], code, cwd=folder, env=env)


def table(output):
    """The rows of gpu-check's table, which must be the last thing but its verdict."""
    *_, rows, verdict = output.strip().split("\n\n")
    assert rows.startswith("part ") and "checks failed" in verdict
    return [re.split(r" {2,}", row, maxsplit=3) for row in rows.splitlines()[1:]]


def test_archive_is_small_and_stripped(archive, bundle):
    assert archive.stat().st_size <= 50e6
    headers = run(["readelf", "--sections", "--dynamic", bundle / "libexec/meshtune"])
    assert ".symtab" not in headers
    assert not [file for file in (bundle / "lib").iterdir() if FROM_THE_NODE.match(file.name)]


def test_bare_node_is_bare(tmp_path):
    binary = shutil.which(os.environ.get("MESHTUNE", ROOT / "target/release/meshtune"))
    output = on_bare_node(tmp_path, ["sh", "-c", '"$0" --version; mpirun --version; ls "$1"', binary, TORCH], code=2)
    assert "error while loading shared libraries" in output and "Open MPI" not in output


def test_bundle_trains_on_two_ranks_with_its_own_libraries(bundle, tmp_path):
    job = models.write_model(tmp_path, models.families(models.CPU_SIZE)["llama"])
    rows = models.write_rows(tmp_path / "rows.jsonl", models.CPU_SIZE, 48)
    argv = [bundle / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2, bundle / "bin/meshtune"]
    argv += ["train", job, f"data.train={rows}", "train.global_batch_size=8", "optimizer.lr=5e-3", "output.dir=run"]
    on_bare_node(tmp_path, [*argv, "train.device=cpu"], LD_DEBUG="libs", LD_DEBUG_OUTPUT=tmp_path / "loader")

    losses = training.Run(tmp_path / "run").losses()
    assert len(losses) == 6 and losses[-1] < 0.9 * losses[0]
    assert list(tmp_path.glob("run/checkpoints/*/rank-00001.safetensors")) and list(tmp_path.rglob("*.h5"))
    programs = []
    libraries = set()
    for log in tmp_path.glob("loader.*"):
        # A log starts with the wrapper's shell. The program that it execs loads libraries both before and after
        # the loader transfers control to it.
        *earlier, last = log.read_text().split("transferring control: ")
        if earlier and (program := last.split("\n")[0]) in ("mpirun", f"{bundle}/libexec/meshtune"):
            programs.append(Path(program).name)
            libraries |= {Path(file) for file in re.findall(r"calling init: (.+)", earlier[-1] + last)}
    assert sorted(programs) == ["meshtune", "meshtune", "mpirun"]
    for name in ("libmpi.", "libhdf5", "mca_pml_ob1", "libtorch_cpu"):
        assert any(file.name.startswith(name) for file in libraries), name
    foreign = [file for file in libraries if not {bundle, tmp_path / "packages"} & set(file.parents)]
    assert [file for file in foreign if not FROM_THE_NODE.match(file.name)] == []


def test_mpirun_starts_the_bundles_daemon_on_other_nodes(bundle, tmp_path):
    login = tmp_path / "login"
    login.write_text('#!/bin/sh\nshift\nexec env -i PATH="$PATH" ON_OTHER_NODE=yes sh -c "$*"\n')
    login.chmod(0o755)
    # Open MPI passes its folders to the other node's shell unquoted, so they can have no spaces.
    mpirun = shutil.copytree(bundle, tmp_path / "meshtune") / "bin/mpirun"
    argv = [mpirun, "--allow-run-as-root", "--host", "other", "printenv", "ON_OTHER_NODE", "PMIX_PKGLIBDIR"]
    assert f"yes\n{tmp_path}/meshtune/lib/pmix\n" in on_bare_node(tmp_path, argv, OMPI_MCA_plm_rsh_agent=login)


def test_libtorch_wins_over_python_and_nccl_is_pytorchs(bundle, tmp_path):
    argv = [bundle / "bin/meshtune", "doctor", "train.device=cpu"]
    torch = tmp_path / "packages/torch"
    output = on_bare_node(tmp_path, argv, LIBTORCH=torch, PYTHONPATH="", OMP_NUM_THREADS=1)
    assert re.search(rf"NCCL +2\.\S+ \({torch}/", output) and re.search(rf"NVRTC +13\.\S+ \({torch}/", output)


def test_a_wrong_or_missing_pytorch_is_named(bundle, tmp_path):
    machine = Machine(tmp_path)
    old = machine.torch("site/torch", 9)
    argv = [bundle / "bin/meshtune"]
    env = {"PATH": f"{machine.bin}:/usr/bin:/bin"}
    assert f"python3's PyTorch in {old} is 2.9.0. This bundle needs PyTorch 2.11" in run(argv, 2, env=env)
    assert f"LIBTORCH is {old}, whose PyTorch is 2.9.0" in run(argv, 2, env=env | {"LIBTORCH": old})
    assert "whose PyTorch is missing" in run(argv, 2, env=env | {"LIBTORCH": "/nowhere"})
    machine.program("bin/python3", "exit 1")
    assert "python3 has no PyTorch" in run(argv, 2, env=env)


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [(["a.zip"], {}, ".tar.gz"), (["--help"], {}, "usage"), ([], {"MESHTUNE": __file__}, "not a built binary")],
)
def test_bundle_refuses(tmp_path, arguments, env, words):
    assert words in Machine(tmp_path).run("bundle", *arguments, code=1, **env)


@pytest.mark.parametrize(
    ("option", "present", "wanted"),
    [
        ([], [], []),
        (["--bundle"], [], ["patchelf"]),
        (["--bundle"], ["patchelf"], []),
        (["--tests"], [], ["patchelf", "rclone"]),
        (["--tests"], ["patchelf", "rclone"], []),
    ],
)
def test_setup_installs_tools_only_when_needed(tmp_path, option, present, wanted):
    machine = Machine(tmp_path)
    machine.program("bin/id", "echo 0")
    machine.program("bin/apt-get", '[ "$1" = update ] || cp ~/bin/sbatch ~/bin/"$4"')
    for name in ["venv/bin/python", "venv/bin/pip", *(f"bin/{tool}" for tool in ["sbatch", *present])]:
        machine.program(name)
    machine.run("setup", *option, MESHTUNE_HOME=str(tmp_path))
    assert re.findall(r"apt-get install .* (\S+)", machine.calls()) == wanted


def test_every_part_of_gpu_check_passes_on_cpus(bundle, tmp_path):
    def check(names):
        return on_bare_node(tmp_path / names[0], [bundle / "scripts/gpu-check", "--cpu", *names])

    halves = [
        ["doctor", "launch", "precision", "features", "mpi", "long-rows", "bench-experts"],
        ["dpo", "repeat", "families", "experts", "nccl", "bench-full", "bench-lora"],
    ]
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(check, halves))
    rows = [row for output in outputs for row in table(output)]
    assert {part for part, *_ in rows} == {"start", *parts.PARTS}
    assert {result for _, _, result, _ in rows} == {"ok"}
    assert all("No GPU was checked" in output for output in outputs)
    assert all(target in outputs[1] for target in ("50,000", "15,000", "target 1.3"))


def test_gpu_check_in_a_checkout_fails_without_a_gpu(archive, tmp_path):
    (archive.parent.parent / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/gpu-check", archive.parent.parent / "scripts")
    ((_, name, result, detail),) = table(on_bare_node(tmp_path, [script], code=1, CUDA_VISIBLE_DEVICES=""))
    assert (name, result) == ("a usable GPU", "FAILED") and "has no GPU" in detail
    assert "run scripts/bundle" in Machine(tmp_path / "other").run("gpu-check", code=2)


def check_with_stand_in(bundle, folder, body, *arguments, code):
    """gpu-check with the bundle's mpirun, no transformers, and a shell script for meshtune."""
    shutil.copytree(bundle / "scripts", folder / "scripts")
    (folder / "libexec").symlink_to(bundle / "libexec")
    (folder / "transformers.py").write_text("raise ImportError('none here')")
    (folder / "bin").mkdir()
    (folder / "bin/mpirun").symlink_to(bundle / "bin/mpirun")
    speed = dict(device="gpu", tokens_per_s=7, peak_memory_bytes=1, share_of_peak=0.5, micro_batch_tokens=1)
    (folder / "bin/meshtune").write_text(f"#!/bin/sh\n[ $1 != bench ] || exec echo '{json.dumps(speed)}'\n{body}\n")
    (folder / "bin/meshtune").chmod(0o755)
    env = os.environ | {"PYTHONPATH": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    return table(run([folder / "scripts/gpu-check", *arguments], code, cwd=folder, env=env))[1:]


def test_gpu_check_goes_on_after_failures(bundle, tmp_path):
    body = "[ $1 = train ] || { echo 'error: a kernel is wrong' >&2; exit 1; }"
    rows = check_with_stand_in(bundle, tmp_path, body, "doctor", "repeat", "bench-full", code=1)
    assert [result for _, _, result, _ in rows] == [*["FAILED"] * 4, "ok", "not measured", "not measured"]
    assert "a kernel is wrong" in rows[0][3] and "7 tokens/s (runs: 7 7)" in rows[4][3]
    assert "cannot import transformers" in rows[5][3]


@pytest.mark.parametrize(
    ("call", "results"), [("connecting", ["cannot share"]), ("all-reduce", ["FAILED"] * (1 + len(parts.MESHES)))]
)
def test_only_nccls_refusal_to_connect_is_excused(bundle, tmp_path, call, results):
    body = f"""[ $1 = doctor ] || exit 1
        echo "$NCCL_HOSTID $NCCL_SOCKET_IFNAME" >>{tmp_path}/hosts
        until [ "$(wc -l <{tmp_path}/hosts)" = 2 ]; do sleep 0.1; done
        echo 'error: {call} in the pipeline group failed: NCCL reports invalid usage' >&2; exit 1"""
    rows = check_with_stand_in(bundle, tmp_path, body, "nccl", code=int("FAILED" in results))
    assert [result for _, _, result, _ in rows] == results
    assert sorted((tmp_path / "hosts").read_text().splitlines()) == ["rank-0 lo", "rank-1 lo"]


@pytest.mark.parametrize(
    ("buses", "network", "results"),
    [
        (["1B", "2B"], "IB", ["ok"] * 5),
        (["1B"], "IB", [*["ok"] * 3, *["not measured"] * 2]),
        (["3B", "2B"], "unknown: no log", ["ok", "FAILED", "ok", "FAILED", "FAILED"]),
    ],
)
def test_the_launch_checks_follow_doctors_output(bundle, tmp_path, buses, network, results):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo 00000000:{bus}:00.0\n" for bus in buses))
    (tmp_path / "nvidia-smi").chmod(0o755)
    # Only the check of a shared GPU shows both of its ranks GPU 0.
    body = f"""
        if [ "$OMPI_COMM_WORLD_RANK $CUDA_VISIBLE_DEVICES" = '1 0' ]; then echo would share one GPU >&2; exit 2; fi
        printf '  %s\\n' 'CUDA 12.8' 'NCCL 2.28' 'NVRTC 12.8' 0000:1B:00.0 'all-reduce ok 9 GB/s' 'All checks passed'
        printf "NCCL's network between nodes\\n  {network}  on node\\n" """
    rows = check_with_stand_in(bundle, tmp_path, body, "launch", code=int("FAILED" in results))
    assert [result for _, _, result, _ in rows] == results


def test_a_part_keeps_to_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "PART_SECONDS", 0.5)
    here = node.Node(False, tmp_path, io.StringIO())
    report = Report()
    started = time.monotonic()
    for name in ("hangs", "comes too late"):
        assert report.check(name, lambda: here.run(["sleep", "60"]).expect()) is Status.FAILED
    assert time.monotonic() - started < 30
    assert "out of time" in report.table() and "not run" in report.table()


@pytest.mark.parametrize(
    ("precision", "change"),
    [
        ("fp32", {"loss": 2.001}),
        ("fp32", {"loss": float("nan")}),
        ("fp32", {"grad_norm": 1.01}),
        ("fp32", {"label_tokens": 8}),
        ("bf16", {"loss": 2.1, "grad_norm": 1.01}),
        ("bf16", {}),
    ],
)
def test_a_run_that_strays_from_the_cpus_fails(tmp_path, precision, change):
    def recorded(name, last):
        step = {"loss": 2.0, "grad_norm": 1.0, "label_tokens": 9}
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, [step | {"loss": 4.0}, step | last])))
        return training.Run(tmp_path / name)

    reference = recorded("cpu", {})
    assert "off by 0.0e+00" in training.compare(reference, reference, "fp32")
    with pytest.raises(Failure):
        training.compare(recorded("gpu", change), reference, precision)
