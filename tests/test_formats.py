"""Checkpoints of every released format still resume and export. The fixtures are never rewritten."""

import json
import shutil

import pytest
import torch
from launch import ROOT, Run, meshtune, read_weights
from safetensors.torch import load_file


@pytest.mark.parametrize("fixture", ["checkpoint-v1"])
@pytest.mark.parametrize(("name", "export_options"), [("full", []), ("lora", ["--merge"])])
def test_released_checkpoint_exports_and_resumes(tmp_path, fixture, name, export_options):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / fixture, tmp_path / fixture)
    run = Run(folder / name)

    meshtune("export", name, "--to", "export", *export_options, cwd=folder)
    recorded = load_file(run.folder / "exported.safetensors")
    torch.testing.assert_close(read_weights(folder / "export"), recorded, rtol=0, atol=1e-6)

    meshtune("train", f"{name}/job.toml", f"output.dir={name}", cwd=folder)
    for field, values in json.loads((run.folder / "later-steps.json").read_text()).items():
        assert run.curve(field) == pytest.approx(values, rel=2e-5), field


@pytest.mark.parametrize("keeps_scores", [True, False])
def test_released_pairs_and_reference_scores_resume(tmp_path, keeps_scores):
    folder = shutil.copytree(ROOT / "tests/fixtures/dpo-v1", tmp_path / "fixture")
    if not keeps_scores:
        shutil.rmtree(folder / "run/reference-scores")
    log = meshtune("train", "job.toml", cwd=folder).stderr
    assert ("scores are known already" in log) == keeps_scores
    for field, values in json.loads((folder / "later-steps.json").read_text()).items():
        assert Run(folder / "run").curve(field) == pytest.approx(values, rel=1e-4), field
