"""PyTorch's side of the benchmark: the same cases as CUDA graphs, with no server around them."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch._dynamo  # Importing it takes seconds, which so pass before the stage's turn.
from torch import Tensor

from tests.e2e.models import TinyModel
from tests.gpu_check.cases import Case, Decode, Meter, Mixed, Prefill, model_and_cases
from tests.gpu_check.checks.op_times import LEFT_OUT
from tests.gpu_check.large_model import kv_size, write_checkpoint
from tests.gpu_check.machine import Machine
from tests.gpu_check.pytorch.torch_attention import Choice, Group, choose
from tests.gpu_check.pytorch.torch_batching import Step, mixed_steps, spans_of, uniform_step
from tests.gpu_check.pytorch.torch_device import (
    Work,
    open_device,
    recorded,
    seconds_of,
    steady_seconds,
)
from tests.gpu_check.pytorch.torch_llama import TorchLlama
from tests.gpu_check.results import Check, Figures, Outcome, Unavailable, attempt

_BYTES_BESIDE_THE_CACHE = 22 << 30  # The weights, and the activations of the longest prefill.
_TRIAL_LAYERS = 4


def run_baseline(machine: Machine) -> Iterator[Check]:
    model, cases = model_and_cases(machine)
    meter = Meter(model)
    yield meter.measure_ceilings(machine)
    device = open_device(machine)
    fitting = [case for case in cases if machine.simulated or _fits(model, case)]
    if not fitting:
        raise Unavailable("no case is chosen that fits on this GPU")
    folder = write_checkpoint(model, machine.scratch / "model")
    compile_rows = machine.pick(256, toy=4)
    pool_tokens = max(compile_rows, *(case.pool_tokens for case in fitting))
    llama = TorchLlama(model, folder, pool_tokens, torch.bfloat16, device)
    runner = Runner(llama, model, device, round_seconds=machine.pick(0.3, toy=0))

    # Inductor would need a C++ compiler for the CPU, so a simulation only traces.
    backend = machine.pick("inductor", toy="eager")
    yield attempt("torch.compile", partial(_compile, llama, runner, backend, compile_rows))
    for case in cases:
        if case in fitting:
            yield attempt(case.name, partial(_time, runner, meter, case))
        else:
            yield Check(case.name, Outcome.NOT_RUN, note="it does not fit on this GPU")
    if machine.filters:
        yield LEFT_OUT


def _fits(model: TinyModel, case: Case) -> bool:
    cache_bytes = 2 * model.layers * kv_size(model) * case.pool_tokens * torch.bfloat16.itemsize
    return bool(cache_bytes + _BYTES_BESIDE_THE_CACHE <= torch.cuda.mem_get_info()[0])


class Runner:
    """Turns planned steps into replays of graphs, each with the fastest attention for its shape."""

    def __init__(self, llama: TorchLlama, model: TinyModel, device: str, round_seconds: float):
        self.device, self.round_seconds = device, round_seconds
        self._llama, self._model = llama, model
        self._choices: dict[Group, Choice] = {}

    def random_text(self, num_tokens: int) -> Tensor:
        return torch.randint(self._model.vocab_size, (num_tokens,), device=self.device)

    def attention(self, group: Group) -> Choice:
        if group not in self._choices:
            inputs = self._llama.trial_inputs(group, _TRIAL_LAYERS)
            self._choices[group] = choose(group, inputs, self.round_seconds / 20)
        return self._choices[group]

    def bind(self, text: Tensor, step: Step, top_p: float | None = None) -> tuple[Tensor, Work]:
        """The step's rows on the device, and a call that runs whatever they then hold."""
        rows = step.upload(self.device)
        groups = [(group, self.attention(group).kernel) for group in step.groups]
        return rows, partial(self._llama.step, text, rows, groups, top_p)

    def record(self, text: Tensor, steps: Sequence[Step]) -> Work:
        """A call that runs all the steps, without waiting for any. Like steps share a graph."""
        graphs: dict[tuple[Group, ...], tuple[Tensor, Work]] = {}
        for step in steps:
            if step.groups not in graphs:
                rows, work = self.bind(text, step)
                graphs[step.groups] = rows, recorded(work, self.device)
        plan = [(step.upload(self.device), *graphs[step.groups]) for step in steps]

        def run() -> None:
            for planned_rows, rows, replay in plan:
                rows.copy_(planned_rows)
                replay()

        return run


def _compile(llama: TorchLlama, runner: Runner, backend: str, num_rows: int) -> Check:
    """If it fails, the cases are still timed, without it."""
    steps = [uniform_step(Group(count, 1, 1)) for count in (num_rows, 1)]
    text = runner.random_text(2 * num_rows)
    began = time.monotonic()
    try:
        llama.use_compiler(backend)
        for step in steps:
            # Attention is not compiled, so its queries can stand in for its result.
            llama.step(text, step.upload(runner.device), [(step.groups[0], lambda q, *_: q)])
    except Exception:
        llama.use_compiler(None)
        raise
    return Check("torch.compile", Outcome.PASSED, {"seconds": time.monotonic() - began})


def _time(runner: Runner, meter: Meter, case: Case) -> Check:
    figures: Figures
    match case:
        case Decode():
            context = case.prompt_tokens + case.answer_tokens // 2
            groups = [Group(case.streams, 1, context)]
            figures = meter.decode(case, _time_step(runner, groups[0], case.top_p), context)
        case Prefill():
            groups = [Group(case.streams, case.new_tokens, case.cached_tokens + case.new_tokens)]
            figures = meter.prefill(case, _time_step(runner, groups[0]))
        case Mixed():
            steps = list(mixed_steps(case))
            groups = list(dict.fromkeys(group for step in steps for group in step.groups))
            run = runner.record(runner.random_text(spans_of(case)[-1].end), steps)
            figures = meter.mixed(case, seconds_of(run, runner.device))
    choices = [runner.attention(group) for group in groups]
    figures["attention"] = ", ".join(dict.fromkeys(choice.name for choice in choices))
    return Check(case.name, Outcome.PASSED, figures, "\n".join(each.trials for each in choices))


def _time_step(runner: Runner, group: Group, top_p: float | None = None) -> float:
    text = runner.random_text(group.sequences * (group.context + 1))
    _, work = runner.bind(text, uniform_step(group), top_p)
    return steady_seconds(recorded(work, runner.device), runner.device, runner.round_seconds)
