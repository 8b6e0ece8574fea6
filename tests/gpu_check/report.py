"""The report: one Markdown file, which gathers the stages of several runs."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tests.gpu_check.results import Check, Outcome, StageResult, format_figure, worst
from tests.gpu_check.stages import Stage

_SIMULATED_NOTICE = (
    "**Simulated.** No GPU took part: the kernels were interpreted on a CPU, at toy sizes. "
    "The speeds below mean nothing."
)
_DATA_START, _DATA_END = "<!-- data: ", " -->"
_RATE = "tokens/s"


def read_data(path: Path) -> Any:
    """The report as JSON, from the comment in its last line. None if it has none."""
    last_line = path.read_text().rstrip("\n").rpartition("\n")[2]
    if not last_line.startswith(_DATA_START):
        return None
    return json.loads(last_line.removeprefix(_DATA_START).removesuffix(_DATA_END))


class Report:
    """report.md in `folder`. It goes on from the report that is there, if that had the same setup.

    Otherwise that one becomes previous.md, so that no report mixes machines or builds. If only the
    build is new, the baselines are kept, as they do not depend on it.
    """

    def __init__(
        self,
        folder: Path,
        setup: dict[str, str],
        build: str,
        simulated: bool,
        stages: Sequence[Stage],
    ) -> None:
        self.path = folder / "report.md"
        self._setup, self._build, self._simulated = setup, build, simulated
        self._stages = stages
        self._results: dict[str, StageResult] = {}
        if self.path.exists():
            self._resume()

    def add(self, stage: Stage, result: StageResult) -> None:
        """Replaces any earlier result of the stage. The file is whole at every moment."""
        self._results[stage.name] = result
        draft = self.path.with_suffix(".part")
        draft.write_text("\n\n".join([*self._markdown(), self._data()]) + "\n")
        draft.replace(self.path)

    def verdict(self, stages: Sequence[Stage]) -> str:
        outcomes = [self._result(stage.name).outcome for stage in stages]
        word = "incomplete" if worst(outcomes) == Outcome.NOT_RUN else worst(outcomes)
        counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome)
        return f"{word}{' in simulation' * self._simulated}: {counts}"

    def comparison(self) -> str:
        """A table of the cases that both a stage and its baseline have timed, or nothing."""
        rows = []
        for stage in self._stages:
            if stage.baseline_of:
                ours, theirs = self._rates(stage.baseline_of), self._rates(stage.name)
                both = (case for case in ours if case in theirs)
                rows += [
                    (case, ours[case], theirs[case], ours[case] / theirs[case]) for case in both
                ]
        header = ("Case", f"Cistern, {_RATE}", f"Baseline, {_RATE}", "Cistern's speed-up")
        return _table(header, rows) if rows else ""

    def _result(self, name: str) -> StageResult:
        return self._results.get(name, StageResult(0, []))

    def _rates(self, name: str) -> dict[str, float]:
        checks = (check for check in self._result(name).checks if check.outcome == Outcome.PASSED)
        return {each.name: float(each.figures[_RATE]) for each in checks if _RATE in each.figures}

    def _resume(self) -> None:
        saved = read_data(self.path)
        same_setup = bool(saved) and saved["setup"] == self._setup
        same_build = same_setup and saved["build"] == self._build
        if not same_build:
            self.path.replace(self.path.with_stem("previous"))
        for stage in self._stages:
            if (same_setup if stage.baseline_of else same_build) and stage.name in saved["stages"]:
                result = saved["stages"][stage.name]
                rows = (row | {"outcome": Outcome(row["outcome"])} for row in result["checks"])
                self._results[stage.name] = StageResult(
                    result["seconds"], [Check(**row) for row in rows]
                )

    def _data(self) -> str:
        stages = {
            name: {"outcome": result.outcome, **asdict(result)}
            for name, result in self._results.items()
        }
        data = {"simulated": self._simulated, "setup": self._setup, "build": self._build}
        # A note must not end the comment.
        text = json.dumps({**data, "stages": stages}).replace(">", "\\u003e")
        return _DATA_START + text + _DATA_END

    def _markdown(self) -> list[str]:
        results = [(stage, self._result(stage.name)) for stage in self._stages]
        overview = [(stage.name, each.outcome, round(each.seconds)) for stage, each in results]
        quick = [stage for stage in self._stages if stage.quick_seconds]
        parts = [
            "# Cistern GPU check",
            *[_SIMULATED_NOTICE] * self._simulated,
            f"The stages of `quick`: **{self.verdict(quick)}**.",
            f"All stages: **{self.verdict(self._stages)}**.",
            _table(("Setup", ""), [("Cistern", self._build), *self._setup.items()]),
            _table(("Stage", "Outcome", "Seconds"), overview),
        ]
        if comparison := self.comparison():
            parts += ["## Cistern beside the baseline", comparison]
        for stage, result in results:
            if result.checks:
                parts += [f"## {stage.name}: {result.outcome}", stage.description]
                parts += _details(result.checks)
        return parts


def _details(checks: Sequence[Check]) -> list[str]:
    """A table for each run of checks that have columns in common, and then their notes."""
    runs: list[list[Check]] = []
    for check in checks:
        columns = _columns(runs[-1]) if runs else []
        if not runs or (columns and check.figures and check.figures.keys().isdisjoint(columns)):
            runs.append([])
        runs[-1].append(check)
    notes = [
        f"{check.name}:\n\n```text\n{check.note}\n```"
        if "\n" in check.note
        else f"{check.name}: {check.note}"
        for check in checks
        if check.note
    ]
    return [*map(_table_of_checks, runs), *notes]


def _columns(checks: Sequence[Check]) -> list[str]:
    return list(dict.fromkeys(key for check in checks for key in check.figures))


def _table_of_checks(checks: Sequence[Check]) -> str:
    columns = _columns(checks)
    rows = [
        (check.name, check.outcome, *(check.figures.get(key, "") for key in columns))
        for check in checks
    ]
    return _table(("Check", "Outcome", *columns), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(format_figure, line))} |" for line in lines)
