"""The Python half of `meshtune track`. Its arguments are the tracker and the project.

Each line of its input describes a run that has changed. It sends what metrics.jsonl has beyond the last record
that was sent, so steps that a resumed job repeats are not sent twice.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import json
import logging
import math
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

BAD_INPUT = 2
# A step that is repeated with a loss this far from its first one belongs to another course of the run.
SAME_LOSS = 0.02
RECORDS_PER_BATCH = 1000

Record = dict[str, Any]
log = logging.getLogger("meshtune")


class Place(NamedTuple):
    """Where a record stands in its run. A step's validation comes after it."""

    step: int
    is_validation: bool


START = Place(-1, False)


def place_of(record: Record) -> Place:
    return Place(record["step"], "val_loss" in record)


def values_of(record: Record) -> dict[str, float]:
    """JSON has no NaN, so a loss that is not finite is null in the file."""
    values = {name: math.nan if value is None else value for name, value in record.items() if name != "step"}
    if record.get("seconds") and "tokens" in record:
        values["tokens_per_s"] = record["tokens"] / record["seconds"]
    return values


class WandbRun:
    def __init__(self, client: Any, project: str, identity: str, name: str) -> None:
        entity, _, project = project.rpartition("/")
        # The client's own watch on the machine would be of the login node.
        settings = client.Settings(x_disable_stats=True, x_disable_meta=True, console="off", quiet=True)
        self.run = client.init(
            entity=entity or None,
            project=project,
            id=identity,
            name=name,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        # W&B's own step cannot be given twice, as it would be for a step and then for its validation.
        self.run.define_metric("*", step_metric="step")

    @staticmethod
    def destination(client: Any, project: str) -> str:
        settings = client.setup().settings
        entity, _, project = project.rpartition("/")
        return f"{settings.base_url} {entity or settings.entity or ''}/{project}"

    def last_place(self, noted: Place) -> Place:
        """The server may be ahead of what was noted if this was killed. Offline, the note is all there is."""
        if self.run.offline:
            return noted
        step = self.run.summary.get("step")
        if step is None:
            # The client also gives an empty summary if the server is slow.
            return noted if self.run.step else START
        return Place(step, self.run.summary.get("val_step") == step)

    def set_config(self, config: Record) -> None:
        self.run.config.update(config, allow_val_change=True)

    def send(self, records: list[Record]) -> None:
        for record in records:
            marks = {"val_step": record["step"]} if place_of(record).is_validation else {}
            self.run.log({"step": record["step"], **marks, **values_of(record)})

    def close(self, state: str) -> None:
        self.run.summary["state"] = state
        self.run.finish(exit_code=int(state == "failed"))


class MlflowRun:
    ID_TAG = "meshtune.id"
    # The most that one request may have, and the longest value of a parameter or a tag.
    MAX_METRICS = 1000
    MAX_TEXT = 5000

    def __init__(self, client: Any, project: str, identity: str, name: str) -> None:
        self.entities = client.entities
        self.store = client.MlflowClient()
        experiment = self.store.get_experiment_by_name(project)
        experiment_id = experiment.experiment_id if experiment else self.store.create_experiment(project)
        found = self.store.search_runs([experiment_id], f"tags.`{self.ID_TAG}` = '{identity}'")
        run = found[0] if found else self.store.create_run(experiment_id, tags={self.ID_TAG: identity}, run_name=name)
        self.id = run.info.run_id
        self.parameters = dict(run.data.params)
        self.store.update_run(self.id, status="RUNNING")

    @staticmethod
    def destination(client: Any, project: str) -> str:
        return f"{client.get_tracking_uri()} {project}"

    def last_place(self, noted: Place) -> Place:
        histories = {name: self.store.get_metric_history(self.id, name) for name in ("loss", "val_loss")}
        places = (Place(point.step, name == "val_loss") for name, points in histories.items() for point in points)
        return max(places, default=START)

    def set_config(self, config: Record) -> None:
        """A parameter can never change in MLflow, so a later value becomes a tag."""
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
        texts = {key: text[: self.MAX_TEXT] for key, text in texts.items()}
        new = [self.entities.Param(key, text) for key, text in texts.items() if key not in self.parameters]
        self.parameters = texts | self.parameters
        changed = [self.entities.RunTag(key, text) for key, text in texts.items() if self.parameters[key] != text]
        self.store.log_batch(self.id, params=new, tags=changed)

    def send(self, records: list[Record]) -> None:
        """A record is never split between requests, so that it is there whole or not at all."""
        now = int(time.time() * 1000)
        batch: list[Any] = []
        for record in records:
            points = [self.entities.Metric(*item, now, record["step"]) for item in values_of(record).items()]
            if len(batch) + len(points) > self.MAX_METRICS:
                self.store.log_batch(self.id, metrics=batch)
                batch = []
            batch += points
        self.store.log_batch(self.id, metrics=batch)

    def close(self, state: str) -> None:
        if state != "running":
            self.store.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


TRACKERS: dict[str, type[WandbRun | MlflowRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}


class RunError(Exception):
    """One run cannot be sent. The others still are."""


def read_records(path: Path) -> Iterator[Record]:
    """A last line without its end is still being written."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    record = json.loads(line)
                    place_of(record)
                except (ValueError, TypeError, KeyError) as error:
                    raise RunError(f"{path}, line {number}: is not a step's metrics") from error
                yield record


class Sender:
    """Sends one run to one destination, and notes in the run's folder how far it has come."""

    def __init__(self, tracker: str, project: str, folder: Path) -> None:
        self.client = importlib.import_module(tracker)
        self.kind = TRACKERS[tracker]
        self.project = project
        self.folder = folder
        self.remote: WandbRun | MlflowRun | None = None
        self.told: Record = {}
        digest = hashlib.sha256(self.kind.destination(self.client, project).encode()).hexdigest()
        self.note_file = folder / ".tracked" / f"{tracker}-{digest[:16]}.json"
        try:
            self.note_file.parent.mkdir(exist_ok=True)
            self.lock = self.note_file.with_suffix(".lock").open("w")
            self.note = json.loads(self.note_file.read_text()) if self.note_file.exists() else self.start_anew()
        except (OSError, ValueError) as error:
            raise RunError(f"{self.note_file}: cannot keep the note of what was sent: {error}") from error
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RunError(f"{folder}: another `meshtune track` is sending it there") from error
        except OSError:
            log.debug("this file system has no locks")

    def start_anew(self) -> Record:
        self.note = {"version": 1, "id": uuid.uuid4().hex, "place": list(START), "step": None, "loss": None}
        self.save_note()
        return dict(self.note)

    def save_note(self) -> None:
        partial = self.note_file.with_suffix(".partial")
        partial.write_text(json.dumps(self.note))
        partial.replace(self.note_file)

    def has_changed_course(self, records: list[Record], state: str) -> bool:
        """Whether the run went back, and came to the last step that was sent with another loss, or never will."""
        again = [record["loss"] for record in records if "loss" in record and record["step"] == self.note["step"]]
        if not again:
            return state == "finished"
        return again[0] is None or not math.isclose(again[0], self.note["loss"], rel_tol=SAME_LOSS)

    def update(self, news: Record) -> None:
        records = list(read_records(self.folder / "metrics.jsonl"))
        if self.note["loss"] is not None and self.has_changed_course(records, news["state"]):
            log.warning(f"{news['name']!r} went back and took another course, so it is sent again as a new run")
            self.told["state"] = "stopped"
            self.close()
            self.start_anew()
        if self.remote is None:
            self.remote = self.kind(self.client, self.project, self.note["id"], news["name"])
            self.note["place"] = list(self.remote.last_place(Place(*self.note["place"])))
            self.told = {}
        if news["config"] != self.told.get("config"):
            self.remote.set_config(news["config"])
        self.told = news
        new = [record for record in records if place_of(record) > Place(*self.note["place"])]
        for start in range(0, len(new), RECORDS_PER_BATCH):
            batch = new[start : start + RECORDS_PER_BATCH]
            self.remote.send(batch)
            self.note["place"] = list(place_of(batch[-1]))
            for record in (record for record in batch if "loss" in record):
                self.note |= {"step": record["step"], "loss": record["loss"]}
            self.save_note()
        log.info(f"{news['name']!r} is {news['state']}; sent {len(new)} new records")
        if news["state"] in ("finished", "failed"):
            self.close()

    def close(self) -> None:
        if self.remote is not None:
            self.remote.close(self.told.get("state", "running"))
            self.remote = None


def main(tracker: str, project: str) -> int:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        importlib.import_module(tracker)
    except ImportError as error:
        log.error(
            f"error: {sys.executable} has no usable {tracker} ({error}). Run `pip install {tracker}`, or give --python"
        )
        return BAD_INPUT
    senders: dict[Path, Sender] = {}
    status = 0
    try:
        for news in map(json.loads, sys.stdin.buffer):
            try:
                if "problem" in news:
                    raise RunError(news["problem"])
                folder = Path(news["folder"]).resolve()
                if folder in senders and not senders[folder].note_file.exists():
                    # The run, or its identity, was deleted meanwhile.
                    senders.pop(folder).close()
                if folder not in senders:
                    senders[folder] = Sender(tracker, project, folder)
                senders[folder].update(news)
            except RunError as error:
                log.error(f"error: {str(error)!r}")
                status = BAD_INPUT
    except KeyboardInterrupt:
        status = 1
    finally:
        for sender in senders.values():
            sender.close()
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
