"""The planner's search, its ranking against published layouts, and `parallel.auto`."""

import json
import tomllib

import pytest
from launch import assert_same_within_rounding, meshtune, only_error, write_config

from bench.plan import LLAMA_3_70B

LLAMA_3_8B = LLAMA_3_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_3_405B = LLAMA_3_70B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}
# The model, the H100s, a step's rows and their length, and the published sizes of the tensor and pipeline axes.
# docs/performance.md has the sources.
PUBLISHED = {
    "torchtitan-8b-8": (LLAMA_3_8B, 8, 16, 8192, (1, 1)),
    "torchtitan-8b-128": (LLAMA_3_8B, 128, 256, 8192, (1, 1)),
    "nemo-8b-8": (LLAMA_3_8B, 8, 128, 8192, (1, 1)),
    "megatron-70b-32": (LLAMA_3_70B, 32, 32, 4096, (4, 4)),
    "nemo-70b-64": (LLAMA_3_70B, 64, 128, 8192, (4, 8)),
    "torchtitan-70b-256": (LLAMA_3_70B, 256, 512, 8192, (8, 1)),
    "torchtitan-405b-512": (LLAMA_3_405B, 512, 256, 8192, (8, 8)),
}


def plan(folder, model, ranks, rows, length, *arguments, **options):
    (folder / "config.json").write_text(json.dumps(model))
    settings = {"model.path": ".", "data.max_length": length, "train.global_batch_size": rows, "train.max_steps": 900}
    write_config(folder / "job.toml", settings)
    return meshtune("plan", "job.toml", "--ranks", ranks, "--gpu", "h100", *arguments, cwd=folder, **options)


def layouts(*arguments):
    return json.loads(plan(*arguments, "--json").stdout)["layouts"]


@pytest.mark.parametrize(("model", "ranks", "rows", "length", "mesh"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_layout_is_near_the_first(tmp_path, model, ranks, rows, length, mesh):
    found = layouts(tmp_path, model, ranks, rows, length)
    published = next(layout for layout in found if (layout["tensor"], layout["pipeline"]) == mesh)
    assert published["estimated_step_seconds"] < 1.25 * found[0]["estimated_step_seconds"]
    if model is LLAMA_3_8B:
        assert found[0]["pipeline"] == 1


def test_the_clusters_shape_changes_the_advice(tmp_path):
    job = (tmp_path, LLAMA_3_8B, 64, 512, 4096)
    usual = layouts(*job)
    assert (usual[0]["tensor"], usual[0]["pipeline"]) == (1, 1)
    assert usual[0]["estimated_gpu_hours"] == pytest.approx(64 * 900 * usual[0]["estimated_step_seconds"] / 3600)
    assert {layout["zero_group"] for layout in usual if layout["tensor"] == 1} == {None, 8}
    assert any(layout["sequence"] for layout in usual)
    assert layouts(*job, "--network", "10Gb/s")[0]["pipeline"] > 1
    assert {layout["zero_group"] for layout in layouts(*job, "--gpus-per-node", 4) if layout["tensor"] == 1} == {
        None,
        4,
    }
    text = plan(*job).stdout
    assert all(words in text for words in ("8 ranks a node", "50 GB/s between nodes", "12% of a GPU", "GPU-hours"))
    assert "--gpu: would have no effect" in only_error(plan(*job, "train.device=cpu", code=2).stderr)


def test_offload_is_advised_only_where_the_host_has_room(tmp_path):
    job = (tmp_path, LLAMA_3_8B, 1, 8, 2048)
    assert {layout["offload"] for layout in layouts(*job, "--host-memory", "256GiB")} == {True}
    assert layouts(*job, "--host-memory", "64GiB") == []
    assert layouts(*job, "--host-memory", "256GiB", "optimizer.offload=false") == []


def test_a_host_that_is_too_small_for_any_layout_does_not_slow_the_choice(tmp_path):
    job = (tmp_path, LLAMA_3_8B, 8, 64, 4096, "parallel.auto=true", "--json")
    usual, small = (json.loads(plan(*job, "--host-memory", size).stdout) for size in ("1TiB", "64GiB"))
    assert not small["fits"] and small["estimated_hours"] < 1.1 * usual["estimated_hours"]


def test_auto_keeps_what_was_written_and_chooses_again_on_other_ranks(job):
    def resolved():
        return tomllib.loads((job.folder / "run/config.toml").read_text())

    auto = ["parallel.auto=true", "train.recompute=selective"]
    job.train(*auto, "parallel.tensor=2", "--stop-after", 2, ranks=4, code=75)
    assert resolved()["parallel"]["tensor"] == 2
    run = job.train(*auto, ranks=3)
    first = json.loads(job.command("plan", *auto, "--ranks", 3, "--json").stdout)["layouts"][0]
    taken = resolved()["parallel"] | resolved()["train"]
    keys = ("tensor", "pipeline", "zero", "schedule", "recompute", "micro_batch_tokens")
    assert [taken[key] for key in keys] == [first[key] for key in keys]
    assert taken["recompute"] == "selective" and "auto" not in taken
    assert_same_within_rounding(run, job.train(to="alone"))
    scored = job.command("eval", *auto, "data.validation=rows.jsonl", ranks=2)
    assert "parallel.auto chose" in scored.stderr
