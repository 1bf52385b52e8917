"""A sweep file's line is split as bash splits it, with nothing expanded, and a grid gives every combination."""

import itertools
import random
import shlex
import subprocess
from pathlib import Path

import pytest

SWEEP = Path(__file__).resolve().parent.parent / "slurm" / "sweep.sh"
FRAGMENTS = [
    *["a", "é", "=", "a#", " ", "  ", "\t", r"\ ", r"\'", r"\"", r"\\", r"\#", r"\n", "''", '""', "'#'", "'a \\'"],
    *["'\"'", '"it\'s"', r'"a \"b\""', r'"\\"', r'"\n"', r'"\$a \`"', r"$'a\nb\''", " # it's a comment"],
]


def run_line(folder, line, task=1):
    """Runs a task of the sweep with a train.sh that prints the task's own overrides."""
    (folder / "slurm").mkdir(exist_ok=True)
    (folder / "slurm" / "train.sh").write_text("printf '%s\\0' \"${@:3}\"")
    (folder / "sweep").write_text(line + "\n")
    argv = ["env", f"SLURM_ARRAY_TASK_ID={task}", f"MESHTUNE_ROOT={folder}", SWEEP, "job.toml", "sweep"]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


def test_words_are_bashs(tmp_path):
    rng = random.Random(1)
    for _ in range(60):
        line = "a" + "".join(rng.choices(FRAGMENTS, k=8))
        want = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True, check=True)
        assert run_line(tmp_path, line).stdout == want.stdout, line


def test_unicode_escapes_give_their_letters(tmp_path):
    assert run_line(tmp_path, r"a=$'caf\u00e9' é").stdout == "a=café\0é\0"


def test_nothing_is_expanded(tmp_path):
    words = ["$HOME", "~", "*", "{a,b}", "$(date)", "`date`", "a;b", ">c", "$"]
    assert run_line(tmp_path, " ".join(words) + ' "$HOME `date`"').stdout.split("\0")[:-1] == [*words, "$HOME `date`"]


@pytest.mark.parametrize(("line", "words"), [(r'a="b\"', "not closed"), ("a=$'b", "not closed"), ("a \\", "backslash")])
def test_an_unfinished_line_is_refused(tmp_path, line, words):
    done = run_line(tmp_path, line)
    assert done.returncode == 2 and words in done.stderr


def test_a_grid_has_each_combination_once_in_order(tmp_path):
    rng = random.Random(2)
    for _ in range(8):
        axes = [[f"{key}={value} *" for value in range(rng.randint(1, 3))] for key in ("a", "a.b", "*")]
        words = [word for group in itertools.zip_longest(*axes) for word in group if word]
        text = f"first=1\n grid {shlex.join(words)} # note\nlast=1"
        runs = [("first=1",), *itertools.product(*axes), ("last=1",)]
        assert [
            tuple(run_line(tmp_path, text, task).stdout.split("\0")[:-1]) for task in range(1, len(runs) + 1)
        ] == runs
        assert f"--array=1-{len(runs)}" in run_line(tmp_path, text, len(runs) + 1).stderr
