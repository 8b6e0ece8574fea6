"""The prompts of a batch that have been read, and whose results have not been handed over."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Protocol, Self, TypeVar

from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ._calls import Job


class _Call(Protocol):
    """What asyncio's tasks and threads' futures have in common."""

    def done(self) -> bool: ...
    def cancel(self) -> bool: ...


C = TypeVar("C", bound=_Call)


class Window(Generic[C]):
    """Is driven by a loop that adds a prompt if one is wanted, then hands over a result if due.

    Taking turns keeps the server busy under a slow reader, and keeps results coming from a slow
    source. Leaving the `with` block cancels what is left.
    """

    def __init__(
        self, job: Job[Any], prompts: object, start: Callable[[Coroutine[Any, Any, Any]], C]
    ) -> None:
        self._job = job
        self._start = start
        self._calls: deque[C] = deque()
        self._num_read = 0
        self._failure: Exception | None = None
        self.wants_prompt = True
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._bar = tqdm(
            total=operator.length_hint(prompts) or None,
            disable=not job.shows_progress,
            unit=" prompts",
            smoothing=0,  # Results come in bursts, so only the average tells the time left.
            mininterval=0.1 if is_watched else 10,
        )

    @property
    def is_open(self) -> bool:
        return self.wants_prompt or bool(self._calls)

    def add(self, prompt: object) -> None:
        self._calls.append(self._start(self._job.prepare(prompt, self._num_read)))
        self._num_read += 1

    def end(self, ending: Exception) -> None:
        """The source has stopped, or failed. A failure is raised after the results before it."""
        self.wants_prompt = False
        if not isinstance(ending, StopIteration | StopAsyncIteration):
            self._failure = ending

    def due(self) -> C | None:
        """The oldest call, if it has ended or there is nothing to do but wait for it."""
        must_wait = not self.wants_prompt or len(self._calls) >= self._job.window
        return self._calls[0] if self._calls and (must_wait or self._calls[0].done()) else None

    def advance(self) -> None:
        """The result of the call that was due has been taken."""
        self._calls.popleft()
        self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for call in reversed(self._calls):  # Or the later would start in the place of the earlier.
            call.cancel()
        self._bar.close()
        if error_type is None and self._failure is not None:
            raise self._failure
