"""Half precision stays near fp32, and a stop changes none of its numbers."""

import pytest
from launch import assert_identical


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(job, precision):
    exact = job.train(to="exact")
    rounded = job.train(f"train.precision={precision}", "parallel.tensor=2", ranks=2)
    assert rounded.curve("loss") == pytest.approx(exact.curve("loss"), rel=2e-3)
    assert rounded.curve("grad_norm") == pytest.approx(exact.curve("grad_norm"), rel=2e-2)
    assert rounded.curve("grad_norm") != pytest.approx(exact.curve("grad_norm"), rel=2e-6), "this was computed in fp32"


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
