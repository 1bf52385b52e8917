"""Half precision stays near fp32, and a stop changes none of its numbers."""

import pytest
import torch
from launch import Job, assert_identical
from tiny import save_inputs


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(job, precision):
    exact = job.train(to="exact")
    rounded = job.train(f"train.precision={precision}", "parallel.tensor=2", ranks=2)
    assert rounded.curve("loss") == pytest.approx(exact.curve("loss"), rel=2e-3)
    assert rounded.curve("grad_norm") == pytest.approx(exact.curve("grad_norm"), rel=2e-2)
    assert rounded.curve("grad_norm") != pytest.approx(exact.curve("grad_norm"), rel=2e-6), "this was computed in fp32"


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_newer_kinds_of_layer_follow_fp32_in_half_precision(tmp_path, family):
    save_inputs(tmp_path, family)
    job = Job(tmp_path, {"optimizer.lr": 0.005})
    exact = job.train(to="exact")
    for precision in ("bf16", "fp16"):
        rounded = job.train(f"train.precision={precision}", "parallel.tensor=2", to=precision, ranks=2)
        assert rounded.curve("loss") == pytest.approx(exact.curve("loss"), rel=2e-3)
        assert rounded.curve("grad_norm") == pytest.approx(
            exact.curve("grad_norm"), rel=0.1 if precision == "bf16" else 2e-2
        )


def test_resume_keeps_a_lowered_loss_scale(job):
    first_scale = 2**22
    fp16 = ["train.precision=fp16", f"train.loss_scale={first_scale}", "parallel.zero=3"]
    stopped = job.train(*fp16, "--stop-after", 2, ranks=2, code=75)
    assert "step 1 overflowed" in stopped.log and stopped.curve("loss_scale")[-1] < first_scale
    resumed = job.train(*fp16, ranks=2)
    undisturbed = job.train(*fp16, to="undisturbed", ranks=2)
    assert_identical(resumed, undisturbed)
    # A forgotten scale would be found again, but only by overflowing again.
    assert (stopped.log + resumed.log).count("overflowed") == undisturbed.log.count("overflowed")


@pytest.mark.parametrize("layout", [["parallel.zero=0"], ["parallel.zero=3", "parallel.zero_group=2"]])
def test_gradients_that_travel_in_bf16_are_rounded_and_no_more(tmp_path, layout):
    save_inputs(tmp_path)
    job = Job(tmp_path, {"train.micro_batch_tokens": 20})
    ranks = 3 if len(layout) == 1 else 4
    exact = job.train(to="exact")
    rounded = job.train(*layout, "parallel.reduce_precision=bf16", ranks=ranks)
    errors = [abs(a / b - 1) for a, b in zip(rounded.curve("grad_norm"), exact.curve("grad_norm"), strict=True)]
    assert 1e-6 < max(errors) < 2e-3
    torch.testing.assert_close(rounded.weights(), exact.weights(), rtol=0, atol=1e-3)
