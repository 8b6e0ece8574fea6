"""What the comparison asks of an engine."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tests.bench.comparison.measures import Load
from tests.bench.comparison.models import Model
from tests.bench.comparison.workload import ComparisonError, Timing, Workload

THREADS = len(os.sched_getaffinity(0))  # As for machine_ceilings. `taskset` changes it.


class Engine(ABC):
    """It uses no CPU time between calls."""

    @abstractmethod
    def version(self, model: Model) -> str: ...

    @abstractmethod
    def settings(self, model: Model, load: Load) -> list[str]:
        """The ways to run it, of which a trial picks the fastest. "A, B" is a kind of "A"."""

    @abstractmethod
    def time(self, setting: str, warm_up: Workload, work: Workload) -> Timing: ...

    def release(self) -> None:  # noqa: B027
        """Ends any process that was kept for the next call."""


def log_tail(log: str) -> str:
    return "\n".join(log.splitlines()[-15:])


def convert(command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
    words = [str(word) for word in command]
    print(f"Converting: {' '.join(words)}", file=sys.stderr)
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, **(env or {})})
    if done.returncode != 0:
        raise ComparisonError(f"the conversion failed:\n{log_tail(done.stderr)}")
