"""Runs the binary on mock_driver.cpp, which computes nothing, to test the host's side of GPU runs."""

import json
import random

import pytest
from launch import BINARY, Job, execute, write_rows
from mock_build import build_mock_driver
from mock_models import MODELS
from tiny import save_tokenizer


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory):
    return build_mock_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def run(mock_driver, tmp_path):
    def run(command, *settings, family="llama", model=None, rows=8, ranks=1, code=0, **variables):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(MODELS[family] | {"model_type": family} | (model or {})))
        if any("train_tokens" in str(setting) for setting in settings):
            save_tokenizer(tmp_path / "model")
        rng = random.Random(1)
        answers = [rng.choices(range(1000), k=rng.randint(2, 400)) for _ in range(100)]
        write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 30 + a, "labels": [-100] * 30 + a} for a in answers])
        usual = {"model.init": "random", "train.device": "cuda", "train.precision": "bf16", "data.max_length": 512}
        Job(tmp_path, usual | {"train.global_batch_size": rows})
        arguments = [command, *settings] if command == "doctor" else [command, "job.toml", *settings]
        launcher = ["mpirun", "-np", ranks] if ranks > 1 else []
        preload = ["env", *(f"{name}={value}" for name, value in (mock_driver | variables).items())]
        return execute([*launcher, *preload, BINARY, *arguments], tmp_path, code)

    return run
