"""The calculations behind scripts/benchmark's figures."""

import random
from xml.etree import ElementTree

import pytest

from bench import operations, picture, save, summary
from bench.job import Result

LLAMA = {
    "hidden_size": 8,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 50,
}


def test_operations_leave_out_the_last_layers_tail_and_masked_scores():
    qkv = 8 * (8 + 2 + 2)
    tail = 8 * 8 + 3 * 8 * 20
    head = 8 * 50
    # Two rows of 10 tokens have at least 100 causal pairs.
    products = 20 * (3 * qkv + 2 * tail) + 7 * (tail + head) + 3 * 100 * 2 * 8
    assert operations.of_step(LLAMA, rows=2, computed_tokens=20, label_tokens=7) == 6 * products


def test_operations_count_only_the_experts_that_a_token_uses():
    mixture = LLAMA | {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 10}
    sizes = {"rows": 2, "computed_tokens": 20, "label_tokens": 7}
    routers = (2 * 20 + 7) * 8 * 16
    assert operations.of_step(mixture, **sizes) == operations.of_step(LLAMA, **sizes) + 6 * routers


def test_a_saves_extra_time_is_free_of_drift_and_of_the_first_step():
    seconds = [10 + 0.3 * step for step in range(9)]
    for step, extra in {1: 5.0, 4: 0.5, 5: 0.25, 7: 1.0}.items():
        seconds[step - 1] += extra
    assert save.extra_seconds(seconds) == pytest.approx([0.75, 1.0])


def test_a_save_that_reaches_an_undisturbed_step_is_named():
    lines = [f"T step {step}/10  loss 1.0" for step in range(1, 10)]
    lines.insert(8, "T saved run/checkpoints/step-000006")
    lines.insert(4, "T saved run/checkpoints/step-000003")
    assert save.late_commits("\n".join([*lines, "T saved run/checkpoints/step-000009"])) == [6]


@pytest.mark.parametrize(
    ("losses", "norms", "expected", "agree"),
    [
        ([2.0, 1.0001], [3.001, 3.0], [], True),
        ([2.0, 1.001], [], [], False),
        ([2.0], [], [], False),
        ([2.0, float("nan")], [], [], False),
        ([2.0, 1.0], [3.1, 3.0], [], False),
        ([2.0, 1.0], [], [2.0, 1.0, 0.5], True),
        ([2.0, 1.0], [], [2.0, 1.1], False),
    ],
)
def test_contestants_must_agree_with_each_other_and_with_known_losses(losses, norms, expected, agree):
    runs = {
        "meshtune": [Result(1.0, losses=[2.0, 1.0], grad_norms=[3.0, 3.0])],
        "peer": [Result(1.0, losses=losses, grad_norms=norms)],
    }
    assert (not summary.disagreements(runs, 2, expected)) == agree


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-3, 2])
def test_the_picture_holds_every_point(gap):
    draws = random.Random(0)
    ours = [draws.uniform(0.7, 1.3) for _ in range(100)]
    svg = ElementTree.fromstring(picture.draw(ours, [loss + draws.uniform(-gap, gap) for loss in ours]))
    lines = [line.get("points").split() for line in svg.findall("{*}polyline")]
    assert sum(len(points) == 100 for points in lines) == 3
    for x, y in (map(float, point.split(",")) for points in lines for point in points):
        assert 0 < x < picture.WIDTH and 0 < y < picture.HEIGHT
