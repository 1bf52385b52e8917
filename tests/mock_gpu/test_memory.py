"""How much GPU memory a run holds, and whether the plan and the choice of micro-batches allow for it."""

import json
import re

import pytest
from launch import BINARY, Run, execute, with_mount, write_rows
from mock_trace import (
    trace,
)


def test_heads_of_512_never_hold_a_whole_score_matrix(run):
    def peak(length):
        settings = [f"data.max_length={length}", f"train.micro_batch_tokens={length}", "train.max_steps=1"]
        return json.loads(run("bench", *settings, family="gemma4_text", rows=1).stdout)["peak_memory_bytes"]

    # The four heads' scores of the longer row would take 8 GiB in bf16.
    assert peak(32_768) < 8 * peak(4096)


def test_one_long_row_among_many_short_ones_takes_no_more_memory_than_planned(run, tmp_path):
    write_rows(tmp_path / "uneven.jsonl", [{"input_ids": [7] * length} for length in [4000, *[20] * 200]])
    settings = ["data.train=uneven.jsonl", "data.max_length=4000", "train.micro_batch_tokens=8192", "train.max_steps=1"]
    sizes = {"family": "gemma4_text", "rows": 201}
    planned = json.loads(run("plan", *settings, "--ranks", 1, "--json", **sizes).stdout)["peak_memory_bytes"]
    run("train", *settings, **sizes)
    (step,) = Run(tmp_path / "run").records("loss")
    assert step["peak_memory_bytes"] <= planned


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_the_plan_holds_for_the_newer_kinds_of_layer(run, tmp_path, family):
    write_rows(tmp_path / "full.jsonl", [{"input_ids": [7] * 512}] * 16)
    settings = ["train.micro_batch_tokens=8192", "train.max_steps=1"]
    planned = json.loads(
        run("plan", *settings, "data.train=full.jsonl", "--ranks", 1, "--json", family=family, rows=16).stdout
    )
    measured = json.loads(run("bench", *settings, family=family, rows=16).stdout)
    assert measured["peak_memory_bytes"] <= planned["peak_memory_bytes"] < 1.3 * measured["peak_memory_bytes"]


def test_a_job_that_cannot_fit_is_warned_of(run):
    warning = "likely to run out of memory"
    assert warning not in run("bench").stderr
    assert warning in run("bench", MOCK_MEMORY_MIB=100).stderr


def micro_batch_tokens(log):
    return int(re.search(r"micro-batches of up to (\d+) tokens", log)[1])


@pytest.mark.parametrize("split", ["train", "validation"])
def test_the_plan_holds_for_the_fullest_step(run, tmp_path, split):
    # The long rows all come in the first step.
    write_rows(tmp_path / "uneven.jsonl", [{"input_ids": [7] * length} for length in [500] * 16 + [8] * 300])
    write_rows(tmp_path / "short.jsonl", [{"input_ids": [7] * 8}] * 16)
    settings = ["data.train=short.jsonl", f"data.{split}=uneven.jsonl", "data.shuffle=false", "train.max_steps=1"]
    settings += ["train.validate_first=true"] if split == "validation" else []
    sizes = {"model": {"intermediate_size": 16_384}, "rows": 16}
    planned = json.loads(run("plan", *settings, "--ranks", 1, "--json", **sizes).stdout)["peak_memory_bytes"]
    run("train", *settings, **sizes)
    (step,) = Run(tmp_path / "run").records("loss")
    assert step["peak_memory_bytes"] <= planned < 1.3 * step["peak_memory_bytes"]


def test_a_resume_keeps_its_micro_batches_unless_they_no_longer_fit(run):
    def resumed(step, mebibytes):
        sizes = {"model": {"intermediate_size": 4096}, "rows": 48, "MOCK_MEMORY_MIB": mebibytes}
        log = run("train", "train.epochs=9", "--stop-after", step, code=75, **sizes).stderr
        assert "likely to run out of memory" not in log
        return micro_batch_tokens(log)

    on_large = resumed(1, 8000)
    on_small = resumed(2, 1200)
    on_large_again = resumed(3, 8000)
    assert on_large > on_small == on_large_again


def test_cpu_nodes_with_and_without_a_driver_choose_one_micro_batch_size(mock_driver, job):
    # A node with a driver loads more libraries, and this memory leaves no room for them.
    settings = ["train.global_batch_size=19", "train.max_steps=1", "data.train=long.jsonl"]
    write_rows(job.folder / "long.jsonl", [{"input_ids": [7] * 100}] * 19)
    plan = json.loads(job.command("plan", *settings, "--ranks", 2, "--json").stdout)
    (job.folder / "meminfo").write_text(f"MemTotal: {2 * plan['peak_memory_bytes'] // 1024 + 1000} kB\n")
    train = [BINARY, "train", "job.toml", *settings]
    with_driver = ["env", *(f"{name}={value}" for name, value in mock_driver.items())]
    ranks = ["mpirun", "-np", 1, *train, ":", "-np", 1, *with_driver, *train]
    log = execute(with_mount("meminfo /proc/meminfo", ranks), job.folder).stderr
    assert micro_batch_tokens(log) < plan["micro_batch_tokens"]


def test_uneven_rows_do_not_fragment_gpu_memory(run, tmp_path):
    def held_over_used(**variables):
        folder = f"run{len(variables)}"
        settings = ["train.max_steps=12", "train.epochs=9", "train.share_prefix=false", f"output.dir={folder}"]
        run("train", *settings, model={"intermediate_size": 4096}, rows=48, **variables)
        used = json.loads((tmp_path / folder / "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]
        return max(int(line[2]) for line in trace(tmp_path) if line[0] == "allocate") / used

    assert held_over_used() < 1.15
    assert held_over_used(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False") > 1.5
