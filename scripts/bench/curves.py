"""One real fine-tune, by meshtune on two ranks and by transformers, with the two loss curves in one picture."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import launch, picture
from .job import Job, Losses, read_problems, write_config, write_rows

STEPS = 100
TEST_ROWS = 200
LEARNING_RATE = 1e-4


def warmup_steps(job: Job) -> int:
    return job.steps // 10


def by_meshtune(job: Job, test: Path, test_rows: int) -> Losses:
    job = replace(job, folder=job.folder / "meshtune")
    job.folder.mkdir(exist_ok=True)
    changes = {
        "data.validation": str(write_rows(job.folder / "test.jsonl", read_problems(test, test_rows))),
        "train.validate_first": True,
        "optimizer.lr": LEARNING_RATE,
        "optimizer.schedule": "cosine",
        "optimizer.warmup_steps": warmup_steps(job),
        "parallel.zero": 1,
        "checkpoint.every": "3m",
        "checkpoint.keep": 1,
    }
    command = launch.meshtune("train", write_config(job, changes), *job.overrides, ranks=2)
    if code := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"benchmark: meshtune exited {code}; the same command goes on from its last checkpoint")
    tests = [record["val_loss"] for record in launch.records(job, "val_loss")]
    return Losses([step["loss"] for step in launch.records(job)], test_before=tests[0], test_after=tests[-1])


def by_transformers(job: Job, test: Path, test_rows: int) -> Losses:
    from . import curves_peer  # Imported here, since it imports PyTorch.

    return curves_peer.train(job, test, test_rows, LEARNING_RATE, warmup_steps(job))


SIDES = {"transformers": by_transformers, "meshtune": by_meshtune}


def run(job: Job, test: Path, test_rows: int, only: list[str]) -> None:
    settings = {"model": job.model, "steps": job.steps, "test_rows": test_rows, "rate": LEARNING_RATE}
    paths = {name: job.folder / f"{name}.json" for name in SIDES}

    def finished() -> dict[str, Any]:
        results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
        for name, result in results.items():
            if result["settings"] != settings:
                sys.exit(f"benchmark: {paths[name]} is of another job, {result['settings']}; choose another folder")
        return results

    job.folder.mkdir(parents=True, exist_ok=True)
    for name in only:
        if name not in finished():
            losses = SIDES[name](job, test, test_rows)
            tests = [losses.test_before, losses.test_after]
            partial = paths[name].with_suffix(".partial")
            partial.write_text(json.dumps({"settings": settings, "losses": losses.training, "test_losses": tests}))
            partial.replace(paths[name])

    results = finished()
    for name in SIDES:
        if name in results:
            before, after = results[name]["test_losses"]
            print(f"{name}: loss on {test_rows} test rows {before:.6f} before, {after:.6f} after")
        else:
            print(f"{name} has not finished; the picture needs both")
    if len(results) == len(SIDES):
        ours = results["meshtune"]["losses"]
        theirs = results["transformers"]["losses"]
        gap, step = max((abs(a - b), step) for step, (a, b) in enumerate(zip(ours, theirs, strict=True), 1))
        print(f"The largest difference between the curves is {gap:.1e}, at step {step}.")
        (job.folder / "curves.svg").write_text(picture.draw(ours, theirs))
        print(f"Drew {job.folder / 'curves.svg'}")
