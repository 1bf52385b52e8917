"""The parts of scripts/gpu-check that can run on the mock driver."""

from dataclasses import replace

from launch import BINARY

from gpu_check import benchmarks, models, node, parts, training
from gpu_check.report import Report


def test_the_experts_of_gpu_check_run(mock_driver, tmp_path, monkeypatch):
    preload = " ".join(f"{name}={value}" for name, value in mock_driver.items())
    (tmp_path / "meshtune").write_text(f'#!/bin/sh\n{preload} exec {BINARY} "$@"\n')
    (tmp_path / "meshtune").chmod(0o755)
    monkeypatch.setattr(node, "BIN", tmp_path)
    # This GPU's losses are all zero, so there is no use in a CPU's.
    monkeypatch.setattr(training.Trainer, "follows_cpu", train_and_count_steps)
    # Two layers of narrower experts, and a smaller vocabulary, spare the host drawing 3 billion weights.
    smaller = {"num_hidden_layers": 2, "moe_intermediate_size": 32, "vocab_size": 1003}
    benchmark = replace(benchmarks.EXPERTS, model=benchmarks.EXPERTS.model | smaller)
    report = Report()
    with (tmp_path / "log").open("w") as log:
        gpu = node.Node(on_gpu=True, scratch=tmp_path, log=log)
        parts.experts(report, training.Trainer(gpu))
        assert len(report.outcomes) > 10 and not report.failures(), report.table()
        job = models.write_model(gpu.new_folder(), benchmark.model)
        assert benchmarks.time_meshtune(gpu, benchmark, job)["flops_per_s"] > 0


def train_and_count_steps(trainer, family, precision, settings):
    assert len(trainer.train(family, settings | {"train.precision": precision}).column("loss")) == models.STEPS
    return "it ran"
