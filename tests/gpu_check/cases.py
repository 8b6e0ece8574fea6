"""The benchmark's cases, which Cistern and the baseline both run, and the least that each costs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from tests.e2e.models import TinyModel
from tests.gpu_check.checks.op_times import Ceilings, Cost, measure_ceilings
from tests.gpu_check.large_model import LLAMA_8B, kv_size, layer_matrices
from tests.gpu_check.machine import Machine
from tests.gpu_check.results import Check, Figures, check_for

_BYTES_PER_NUMBER = 2


@dataclass(frozen=True)
class Decode:
    """Streams that all decode at once. It is timed by the step."""

    streams: int
    prompt_tokens: int
    answer_tokens: int
    top_p: float | None = None  # At a temperature of 1. None is greedy.

    @property
    def name(self) -> str:
        sampling = f", top-p {self.top_p}" if self.top_p else ""
        return f"decode, {self.streams} x {self.prompt_tokens:,} tokens{sampling}"

    @property
    def pool_tokens(self) -> int:
        return self.streams * (self.prompt_tokens + self.answer_tokens)


@dataclass(frozen=True)
class Prefill:
    """Prompts that arrive at once. It is timed until each has its first token."""

    streams: int
    new_tokens: int
    cached_tokens: int = 0  # They come before the new ones.

    @property
    def name(self) -> str:
        cached = f" on {self.cached_tokens:,} cached" if self.cached_tokens else ""
        return f"prefill, {self.streams} x {self.new_tokens:,} tokens{cached}"

    @property
    def pool_tokens(self) -> int:
        return self.streams * (self.cached_tokens + self.new_tokens)


@dataclass(frozen=True)
class Mixed:
    """Requests of many lengths, each arriving when an earlier one ends. It is timed as a whole."""

    streams: int
    num_requests: int
    prompt_lengths: tuple[int, ...]
    answer_lengths: range

    @property
    def name(self) -> str:
        return f"mixed, {self.num_requests} requests, {self.streams} at a time"

    @property
    def pool_tokens(self) -> int:
        return self.streams * (max(self.prompt_lengths) + max(self.answer_lengths))

    def requests(self) -> list[tuple[int, int]]:
        """The tokens in each prompt and its answer, in their order of arrival."""
        draw = random.Random(0).choice
        return [
            (draw(self.prompt_lengths), draw(self.answer_lengths)) for _ in range(self.num_requests)
        ]


Case = Decode | Prefill | Mixed

_CASES: list[Case] = [
    Decode(1, 128, 128),
    Decode(32, 128, 128),
    Decode(256, 128, 128),
    Prefill(8, 2048),
    Prefill(1, 32_000),
    Prefill(1, 16, cached_tokens=32_000),
    Decode(64, 4000, 128),
    Decode(32, 128, 128, top_p=0.9),
    Decode(256, 128, 128, top_p=0.9),
    Mixed(64, 192, (128, 256, 512, 1024, 2048), range(16, 257)),
]

_TOY_MODEL = TinyModel(
    vocab_size=304,
    context=128,
    layers=1,
    hidden_size=128,
    intermediate_size=64,
    heads=2,
    kv_heads=1,
)
_TOY_CASES: list[Case] = [
    Decode(2, 4, 120),
    Prefill(2, 20),
    Prefill(1, 3, cached_tokens=16),
    Decode(1, 4, 120, top_p=0.9),
    Mixed(2, 4, (3, 9), range(2, 6)),
]


def model_and_cases(machine: Machine) -> tuple[TinyModel, list[Case]]:
    model, cases = machine.pick((LLAMA_8B, _CASES), toy=(_TOY_MODEL, _TOY_CASES))
    filters = machine.filters or ("",)
    return model, [case for case in cases if any(text in case.name for text in filters)]


class Meter:
    """Turns a case's time into the figures of the report."""

    def __init__(self, model: TinyModel) -> None:
        self._model = model
        self._ceilings: Ceilings | None = None

    def measure_ceilings(self, machine: Machine) -> Check:
        """If this fails, the figures go without their shares of the ceilings."""
        try:
            self._ceilings = measure_ceilings(machine)
        except Exception as error:
            return check_for("ceilings", error)
        return self._ceilings.check()

    def decode(self, case: Decode, step_seconds: float, context: float) -> Figures:
        cost = self._cost(num_steps=1, chunks=[(context - 1, 1)] * case.streams)
        return self._figures(case.streams, step_seconds, cost)

    def prefill(self, case: Prefill, seconds: float) -> Figures:
        chunks = [(case.cached_tokens, case.new_tokens)] * case.streams
        return self._figures(case.streams * case.new_tokens, seconds, self._cost(1, chunks))

    def mixed(self, case: Mixed, seconds: float) -> Figures:
        def chunks() -> Iterator[tuple[float, int]]:
            for prompt, answer in case.requests():
                yield 0, prompt
                yield from ((past, 1) for past in range(prompt, prompt + answer - 1))

        num_tokens = sum(answer for _, answer in case.requests())
        cost = self._cost(math.ceil(num_tokens / case.streams), list(chunks()))
        return self._figures(num_tokens, seconds, cost)

    def _cost(self, num_steps: int, chunks: list[tuple[float, int]]) -> Cost:
        """A chunk is a sequence's past and new tokens in one step, and gives one row of logits."""
        model = self._model
        in_layers = model.layers * sum(map(math.prod, layer_matrices(model).values()))
        in_head = model.vocab_size * model.hidden_size
        numbers, products = float(num_steps * (in_layers + in_head)), 0.0
        for past, new in chunks:
            numbers += 2 * model.layers * kv_size(model) * (past + new)
            # Each query meets each key up to its own, and then that key's value.
            pairs = new * (past + (new + 1) / 2)
            products += new * in_layers + in_head + 2 * model.layers * model.hidden_size * pairs
        return Cost(bytes=_BYTES_PER_NUMBER * numbers, flops=2 * products)

    def _figures(self, num_tokens: int, seconds: float, cost: Cost) -> Figures:
        figures: Figures = {"tokens/s": num_tokens / seconds, "ms": 1000 * seconds}
        if self._ceilings:
            shares = self._ceilings.percentages(cost, seconds)
            figures["% of bandwidth"], figures["% of matmul rate"] = shares
        return figures
