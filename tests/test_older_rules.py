"""A run that began before the rules for reading rows were corrected.

The stored checkpoint was written under version 1 of the rules, and its manifest does not say so. A resume sees only a
fingerprint of the old rows, so to it an edited file is the same as one that is now read in another way.
"""

import json
import shutil

import pytest
import xxhash
from launch import ROOT, Run, meshtune, only_error, write_rows
from tiny import token_rows

CORRECTED = "the rules for reading rows were corrected"
OTHER_ROW = {"input_ids": [1, 2, 3]}
REFUSED_ROW = {"input_ids": "one, two"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / "old")


def train(folder, *arguments, **options):
    done = meshtune("train", "full/job.toml", "output.dir=full", *arguments, cwd=folder, **options)
    return Run(folder / "full", done.stderr)


def add_row(folder, row):
    with (folder / "rows.jsonl").open("a") as rows:
        rows.write(json.dumps(row) + "\n")


def test_stopped_run_with_other_rows_goes_on_once_that_is_accepted(folder):
    add_row(folder, OTHER_ROW)
    error = only_error(train(folder, code=2).log)
    assert CORRECTED in error and "--accept-changes" in error
    assert CORRECTED in train(folder, "--accept-changes", "--stop-after", 3, code=75).log
    assert train(folder, "--stop-after", 4, code=75).steps() == [3, 4]

    # From here on, the rules are no longer a possible cause.
    add_row(folder, OTHER_ROW)
    error = only_error(train(folder, code=2).log)
    assert "data.train" in error and CORRECTED not in error


def test_stopped_run_is_told_that_the_rules_may_be_why_a_row_is_refused(folder):
    add_row(folder, REFUSED_ROW)
    error = only_error(train(folder, code=2).log)
    assert "line 12" in error and CORRECTED in error
    (folder / "rows.jsonl").unlink()
    assert CORRECTED not in only_error(train(folder, code=2).log)


def test_finished_run_stays_finished(job):
    run = job.train("data.drop_last=true")
    rows = job.folder / "rows.jsonl"
    model = (run.folder / "final" / "model.safetensors").stat()
    usual_rows = token_rows()
    for path in run.folder.glob("checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        blank = "0" * 16
        assert manifest.pop("data_rules") > 1
        text = json.dumps(manifest | {"checksum": blank})
        path.write_text(text.replace(blank, xxhash.xxh3_64_hexdigest(text.encode()), 1))
    assert CORRECTED not in job.train("data.drop_last=true").log

    too_few_for_a_step = usual_rows[:2]
    for changed in ([*usual_rows, OTHER_ROW], [*usual_rows, REFUSED_ROW], too_few_for_a_step):
        write_rows(rows, changed)
        for flags in ([], ["--accept-changes"]):
            log = job.train("data.drop_last=true", *flags).log
            assert CORRECTED in log and "finished already" in log
        job.train("data.drop_last=true", "optimizer.lr=0.5", code=2)
    assert (run.folder / "final" / "model.safetensors").stat().st_mtime_ns == model.st_mtime_ns
