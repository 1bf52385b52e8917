"""The outcomes of the checks, and their table."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum


class Status(Enum):
    OK = "ok"
    FAILED = "FAILED"
    CANNOT_SHARE = "cannot share"
    NOT_MEASURED = "not measured"


class Failure(Exception):
    """Ends one check. The message is its line in the table."""


class Unavailable(Exception):
    """Ends a check that this node cannot make, which is no fault of meshtune's."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class Outcome:
    part: str
    name: str
    status: Status
    detail: str


class Report:
    def __init__(self) -> None:
        self.part = ""
        self.outcomes: list[Outcome] = []

    def check(self, name: str, check: Callable[[], str]) -> Status:
        """Runs a check, which returns what it found or raises. No failure stops the later checks."""
        try:
            status, detail = Status.OK, check()
        except Unavailable as reason:
            status, detail = reason.status, str(reason)
        except Failure as failure:
            status, detail = Status.FAILED, str(failure)
        except Exception as error:  # Such as output that is missing or cannot be read.
            status, detail = Status.FAILED, f"{type(error).__name__}: {error}"
        self.outcomes.append(Outcome(self.part, name, status, detail))
        print(f"[{self.part}] {name}: {status.value}")
        return status

    def failures(self) -> int:
        return sum(outcome.status is Status.FAILED for outcome in self.outcomes)

    def table(self) -> str:
        rows = [("part", "check", "result", "detail")]
        rows += [(outcome.part, outcome.name, outcome.status.value, outcome.detail) for outcome in self.outcomes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
