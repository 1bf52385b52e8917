"""A sweep file's line is split as bash splits it, with nothing expanded."""

import random
import subprocess
from pathlib import Path

import pytest

SWEEP = Path(__file__).resolve().parent.parent / "slurm" / "sweep.sh"
FRAGMENTS = [
    *["a", "é", "=", "a#", " ", "  ", "\t", r"\ ", r"\'", r"\"", r"\\", r"\#", r"\n", "''", '""', "'#'", "'a \\'"],
    *["'\"'", '"it\'s"', r'"a \"b\""', r'"\\"', r'"\n"', r'"\$a \`"', r"$'a\nb\''", " # it's a comment"],
]


def run_line(folder, line):
    """Runs the sweep's one task with a train.sh that prints the task's own overrides."""
    (folder / "slurm").mkdir(exist_ok=True)
    (folder / "slurm" / "train.sh").write_text("printf '%s\\0' \"${@:3}\"")
    (folder / "sweep").write_text(line + "\n")
    argv = ["env", "SLURM_ARRAY_TASK_ID=1", f"MESHTUNE_ROOT={folder}", SWEEP, "job.toml", "sweep"]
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
