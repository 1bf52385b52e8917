"""CI with stand-ins for its tools, and the sample that CI takes of the acceptance suite."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import sampling
from slurm_cluster import ROOT, wait_for

STAGES = [
    "setup --tests",
    "cargo fmt --check",
    "shellcheck",
    "ruff check",
    "ruff format --check",
    "mypy",
    "cargo build",
    "cargo clippy",
    "cargo test --release --no-run",
    "pytest",
    "cargo test --release$",
    "acceptance --sample=",
]
NEEDED_BY_LATER_STAGES = ["setup --tests", "cargo build"]


def run_with_stand_ins(tmp_path, body, script=".ci/run", *arguments):
    """Each tool prints its command line, and then runs `body` with that line in $call."""
    folder = tmp_path / "checkout"
    for name in (".ci", "scripts/lib", "slurm", "tests", "target", "venv/bin"):
        (folder / name).mkdir(parents=True)
    for name in (".ci/run", "scripts/test", "scripts/lib/common.sh"):
        shutil.copy(ROOT / name, folder / name)
    (folder.parent / "shared/acceptance").mkdir(parents=True)
    tools = [f"venv/bin/{tool}" for tool in ("cargo", "shellcheck", "ruff", "mypy", "pytest", "git", "renice")]
    for name in ["scripts/setup", ".ci/acceptance", *tools]:
        (folder / name).write_text(f'#!/bin/bash\ncall="${{0##*/}}${{1:+ $*}}"\necho "ran $call"\n{body}\n')
        (folder / name).chmod(0o755)
    env = {"MESHTUNE_HOME": folder, "PATH": f"{folder}/venv/bin:/usr/bin:/bin", "HOME": folder}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([folder / script, *arguments], env=env, text=True, timeout=120, **streams)


def stages_left_out(done):
    return [stage for stage in STAGES if not re.search(f"^ran {stage}", done.stdout, re.MULTILINE)]


def test_every_stage_runs_and_is_shown(tmp_path):
    done = run_with_stand_ins(tmp_path, "")
    assert (done.returncode, stages_left_out(done)) == (0, []), done.stdout


def test_arguments_go_to_pytest(tmp_path):
    done = run_with_stand_ins(tmp_path, "", "scripts/test", "-k", "mine")
    assert re.search("^ran pytest .* -k mine$", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("stage", STAGES)
def test_a_failed_stage_fails_the_run_and_stops_only_what_needs_it(tmp_path, stage):
    failing = f"pattern='^{stage}'; ! [[ $call =~ $pattern ]] || {{ echo why >&2; exit 7; }}"
    done = run_with_stand_ins(tmp_path, failing)
    assert done.returncode != 0 and done.stdout.splitlines().count("why") == 1, done.stdout
    assert "pytest" in stages_left_out(done) if stage in NEEDED_BY_LATER_STAGES else stages_left_out(done) == []


def test_a_failed_build_ends_the_stage_beside_it(tmp_path):
    body = """case $call in
        mypy) echo $$ >~/partial; mv ~/partial ~/pid; exec sleep 600 ;;
        'cargo build'*) until [[ -e ~/pid ]]; do sleep 0.01; done; exit 7 ;;
    esac"""
    assert run_with_stand_ins(tmp_path, body).returncode == 7
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "checkout/pid").read_text())))


def test_samples_are_bounded_spread_over_the_files_and_reach_every_case():
    sizes = {"few.py": 2, "some.py": 20, "many.py": 200}
    cases = [f"{file}::test[{number}]" for file, size in sizes.items() for number in range(size)]
    samples = [sampling.draw(cases, 30, f"{commit:040x}") for commit in range(200)]
    for sample in samples:
        assert Counter(case.partition("::")[0] for case in sample) == {"few.py": 2, "some.py": 14, "many.py": 14}
    assert set().union(*samples) == set(cases)
    assert sampling.draw(reversed(cases), 30, f"{0:040x}") == samples[0]


def test_a_sample_has_one_hub_case_and_none_that_the_project_repeats(tmp_path):
    file, repeated = next(iter(sampling.REPEATED)).split("::")
    many = "@pytest.mark.parametrize('number', range(99))"
    tests = [f"{many}\ndef {repeated}", f"{many}\ndef test_plain", f"@pytest.mark.hub\n{many}\ndef test_hub"]
    (tmp_path / file).write_text("import pytest\n" + "".join(f"{test}(number): pass\n" for test in tests))

    def collected(*options):
        argv = [sys.executable, "-m", "pytest", "-p", "sampling", "--collect-only", "-q", *options]
        env = os.environ | {"PYTHONPATH": ROOT / ".ci", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        return Counter(re.findall(r"::(\w+)\[", subprocess.check_output(argv, cwd=tmp_path, env=env, text=True)))

    assert collected("--sample=abc") == {"test_hub": 1, "test_plain": sampling.MAX_CASES - 1}
    assert collected().total() == 3 * 99


def test_the_tests_that_stand_for_acceptance_cases_exist():
    sources = "".join(file.read_text() for file in ROOT.glob("tests/test_*.py"))
    assert [name for name in sampling.REPEATED.values() if f"\ndef {name}(" not in sources] == []
