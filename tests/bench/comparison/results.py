"""The rounds that have been measured, their medians, and whether those clear the bars."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from tests.bench.comparison.measures import CISTERN, MEASURES, Bar, Measure, speed
from tests.bench.comparison.models import TITLES, is_gguf
from tests.bench.comparison.workload import ComparisonError


@dataclass
class Round:
    """Each engine once, back to back, on the same requests."""

    model: str
    measure: str
    build: str  # Cistern's.
    seed: int
    figures: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    machine: dict[str, float] = field(default_factory=dict)  # From machine_ceilings.
    ceiling: float | None = None  # In tokens a second.
    matrix_ceiling: float | None = None  # Of prefill, if attention were free.


@dataclass(frozen=True)
class Cell:
    """One measure on one model. Ratios are taken within a round, and then their median."""

    model: str
    measure: Measure
    rounds: Sequence[Round]
    bar: Bar

    def figure(self, engine: str) -> float | None:
        return _median([each.figures[engine] for each in self.rounds if engine in each.figures])

    def setting(self, engine: str) -> str:
        used = {each.settings[engine] for each in self.rounds if engine in each.settings}
        return " or ".join(sorted(used))

    def leads(self, peer: str) -> list[float]:
        """How many times as fast as the peer Cistern was, in each round that has both."""
        kind = self.measure.kind
        return [
            speed(kind, each.figures[CISTERN]) / speed(kind, each.figures[peer])
            for each in self.rounds
            if peer in each.figures
        ]

    def lead(self, peer: str) -> float | None:
        return _median(self.leads(peer))

    def share(self) -> float | None:
        return _median([r.figures[CISTERN] / r.ceiling for r in self.rounds if r.ceiling])

    def matrix_share(self) -> float | None:
        return _median(
            [r.figures[CISTERN] / r.matrix_ceiling for r in self.rounds if r.matrix_ceiling]
        )

    def meets_bar(self) -> bool | None:
        """None if that depends on a peer that was not run."""
        bar, share = self.bar, self.share() or 0
        if bar.share and share < bar.share:
            return False
        if bar.enough_share and share >= bar.enough_share:
            return True
        if bar.enough_seconds and (self.figure(CISTERN) or 0) < bar.enough_seconds:
            return True
        leads = [(self.lead(peer), needed) for peer, needed in bar.leads.items()]
        if any(lead is not None and lead < needed for lead, needed in leads):
            return False
        return None if any(lead is None for lead, _ in leads) else True


@dataclass
class Results:
    """What the JSON file holds. It grows with each invocation."""

    machine: str
    scale: float
    has_bf16: bool = False  # Whether the machine's CPU has instructions for it.
    avx2_alone: bool = False  # Whether it has nothing better, or Cistern was limited to that.
    peers: dict[str, str] = field(default_factory=dict)  # Their versions.
    # By "MODEL MEASURE ENGINE", each setting's figure.
    trials: dict[str, dict[str, float]] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            results = cls(**json.loads(path.read_text()))
            results.rounds = [Round(**each) for each in json.loads(path.read_text())["rounds"]]
        except (ValueError, TypeError, KeyError) as error:
            raise ComparisonError(f"{path} is not a file of results: {error}") from None
        return results

    def write(self, path: Path) -> None:
        partial = path.with_name(f"partial-{path.name}")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.rename(path)

    def cells(self) -> list[Cell]:
        """Each has the rounds of the last build that it was measured with."""
        cells = []
        for model in TITLES:
            for name, measure in MEASURES.items():
                if rounds := [r for r in self.rounds if (r.model, r.measure) == (model, name)]:
                    latest = [each for each in rounds if each.build == rounds[-1].build]
                    cells.append(Cell(model, measure, latest, self._bar(model, measure)))
        return cells

    def _bar(self, model: str, measure: Measure) -> Bar:
        if not is_gguf(model):
            return measure.bf16_bar if self.has_bf16 and measure.bf16_bar else measure.bar
        return measure.avx2_gguf_bar or Bar() if self.avx2_alone else measure.gguf_bar


def _median(values: Sequence[float]) -> float | None:
    return median(values) if values else None
