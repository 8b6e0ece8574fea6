"""The rows of the baseline's steps, as `TorchLlama.step` takes them. All are planned in advance."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tests.gpu_check.cases import Mixed
from tests.gpu_check.pytorch.torch_attention import Group

# A token's index in the text, its position in its sequence, and its place in the cache.
Row = tuple[int, int, int]

_SPARE_TOKENS = 2  # At the start of the text, for idle rows to read and write.


@dataclass(frozen=True)
class Step:
    groups: tuple[Group, ...]
    rows: list[Row]

    def upload(self, device: str) -> torch.Tensor:
        return torch.tensor(list(zip(*self.rows)), device=device)


@dataclass(frozen=True)
class Span:
    """A request's place in the text: its prompt, and then its answer."""

    start: int
    prompt_tokens: int
    answer_tokens: int

    @property
    def end(self) -> int:
        return self.start + self.prompt_tokens + self.answer_tokens


def uniform_step(group: Group) -> Step:
    """The last tokens of sequences of one length. In the text each has one more, for its next."""
    rows = [
        (index * (group.context + 1) + position, position, index * group.context + position)
        for index in range(group.sequences)
        for position in range(group.context - group.new_tokens, group.context)
    ]
    return Step((group,), rows)


def spans_of(case: Mixed) -> list[Span]:
    spans: list[Span] = []
    for prompt, answer in case.requests():
        spans.append(Span(spans[-1].end if spans else _SPARE_TOKENS, prompt, answer))
    return spans


def mixed_steps(case: Mixed) -> Iterator[Step]:
    """Continuous batching. A step has a row for each slot, and a whole prompt if one is free."""
    capacity = case.pool_tokens // case.streams
    decoding = Group(case.streams, 1, capacity, ragged=True)
    waiting = deque(spans_of(case))
    # The rows that each slot has yet to decode. An answer's last token is never one of them, so a
    # slot's last place is free for its idle row.
    slots: list[deque[Row]] = [deque() for _ in range(case.streams)]
    while waiting or any(slots):
        free = next((index for index, slot in enumerate(slots) if not slot), None)
        rows = [
            slot.popleft() if slot else (0, 0, (index + 1) * capacity - 1)
            for index, slot in enumerate(slots)
        ]
        if free is None or not waiting:
            yield Step((decoding,), rows)
            continue
        span = waiting.popleft()
        length = span.prompt_tokens
        positions = range(length + span.answer_tokens - 1)
        own = [(span.start + at, at, free * capacity + at) for at in positions]
        slots[free].extend(own[length:])
        yield Step((decoding, Group(1, length, length)), rows + own[:length])
