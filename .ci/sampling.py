"""A pytest plugin that keeps a sample of the acceptance cases, whose size does not grow with the suite."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import pytest

MAX_CASES = 60
# Of the cases that download a published model, each of which takes a minute or more.
MAX_HUB_CASES = 1
# Acceptance tests that a test in tests/ repeats. That one runs on every commit, so a sample leaves these out.
REPEATED = {
    "test_cluster.py::test_array_tasks_share_a_cache": "test_array_trains_each_line_from_one_cache",
    "test_cluster.py::test_damaged_checkpoint_falls_back_to_the_one_before": (
        "test_damaged_checkpoints_are_named_and_passed_over_on_any_mesh"
    ),
    "test_cluster.py::test_kills_at_random_moments_lose_nothing": "test_ten_kills_lose_nothing",
    "test_cluster.py::test_resume_with_other_arithmetic_is_refused": "test_training_longer_needs_accept_changes",
    "test_cluster.py::test_second_writer_is_refused": "test_second_job_is_refused_and_a_stalled_rank_ends_the_first",
    "test_cluster.py::test_stalled_rank_ends_the_job": "test_second_job_is_refused_and_a_stalled_rank_ends_the_first",
    "test_data.py::test_pickled_token_lists": "test_pickle",
    "test_engine.py::test_stop_and_resume_is_exact": "test_mesh_matches_one_rank",
    "test_models.py::test_dropout_ignores_mesh_and_recompute": "test_mesh_matches_one_rank",
    "test_models.py::test_tensorboard_reads_the_run": "test_tensorboard_reads_the_run",
    "test_precision.py::test_bench_saves_nothing": "test_bench_and_plan_print_only_json",
    "test_precision.py::test_memory_savers_change_nothing": "test_mesh_matches_one_rank",
    "test_rows.py::test_key_of_another_trainer": "test_another_trainers_habits_get_advice",
    "test_scale.py::test_zero_group": "test_mesh_matches_one_rank",
}


def draw(case_ids: Iterable[str], count: int, commit: str) -> set[str]:
    """The files take turns to give a case, so that a file of many quick cases does not crowd the others out."""
    shuffled = sorted(case_ids, key=lambda case_id: hashlib.sha256(f"{commit} {case_id}".encode()).digest())
    cases_in_file: Counter[str] = Counter()
    turns = {}
    for case_id in shuffled:
        file = case_id.partition("::")[0]
        turns[case_id] = cases_in_file[file]
        cases_in_file[file] += 1
    return set(sorted(shuffled, key=turns.__getitem__)[:count])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", metavar="COMMIT", help=f"run only the {MAX_CASES} cases that this hash chooses")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    commit = config.getoption("sample")
    if commit is None:
        return
    candidates = [item for item in items if item.nodeid.partition("[")[0] not in REPEATED]
    hub_ids = {item.nodeid for item in candidates if item.get_closest_marker("hub")}
    slow = draw(hub_ids, MAX_HUB_CASES, commit)
    chosen = slow | draw({item.nodeid for item in candidates} - hub_ids, MAX_CASES - len(slow), commit)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
    # The slow ones start first, so that the other workers have something to do meanwhile.
    items[:] = sorted((item for item in items if item.nodeid in chosen), key=lambda item: item.nodeid not in slow)
