"""What stages find."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum

# The keys name a table's columns, with their units.
Figures = dict[str, float | str]


class Unavailable(Exception):
    """The machine lacks something, which says nothing about Cistern."""


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """Passed only if something ran, and everything ran and passed."""
    found = set(outcomes)
    if Outcome.FAILED in found:
        return Outcome.FAILED
    return Outcome.PASSED if found == {Outcome.PASSED} else Outcome.NOT_RUN


def passed_if(condition: bool) -> Outcome:
    return Outcome.PASSED if condition else Outcome.FAILED


@dataclass(frozen=True)
class Check:
    """One row of a stage's table."""

    name: str
    outcome: Outcome
    figures: Figures = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class StageResult:
    seconds: float
    checks: list[Check]

    @property
    def outcome(self) -> Outcome:
        return worst(check.outcome for check in self.checks)


def attempt(name: str, check: Callable[[], Check]) -> Check:
    """Runs one check, so that an exception in it costs no other."""
    try:
        return check()
    except Exception as error:
        return check_for(name, error)


def check_for(name: str, error: Exception) -> Check:
    """The row that says why `name` has no result."""
    if isinstance(error, Unavailable):
        return Check(name, Outcome.NOT_RUN, note=str(error))
    return Check(name, Outcome.FAILED, note=tail("".join(traceback.format_exception(error))))


def tail(text: str, num_lines: int = 60) -> str:
    return "\n".join(line[:400] for line in text.splitlines()[-num_lines:])


def format_figure(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
