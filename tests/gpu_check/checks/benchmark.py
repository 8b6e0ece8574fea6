"""Cistern's side of the benchmark: a large model's start-up, speed and memory."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.server import BLOCK_SIZE, MIB
from tests.gpu_check.cases import Case, Decode, Meter, Mixed, Prefill, model_and_cases
from tests.gpu_check.checks.memory import check_device_memory, planned_host_bytes
from tests.gpu_check.checks.op_times import LEFT_OUT
from tests.gpu_check.large_model import write_checkpoint
from tests.gpu_check.load import Load, Request, run_load
from tests.gpu_check.machine import Machine
from tests.gpu_check.results import (
    Check,
    Figures,
    Outcome,
    Unavailable,
    attempt,
    check_for,
    passed_if,
)
from tests.gpu_check.serving import GpuServer

_MAX_CLIENT_CPU_SHARE = 0.8


def run_benchmark(machine: Machine) -> Iterator[Check]:
    model, cases = model_and_cases(machine)
    meter = Meter(model)
    yield meter.measure_ceilings(machine)
    folder = write_checkpoint(model, machine.scratch / "model")
    others_bytes = machine.used_bytes(None)
    flags = machine.pick(("--max-num-batched-tokens", 8192), toy=("--kv-cache-tokens", 512))
    with ExitStack() as stack:
        try:
            server, start_up = _start(stack, machine, folder, *flags)
        except Exception as error:
            # The stage has failed, but the speeds are still worth having if memory was the cause.
            yield check_for("start-up with the default memory", error)
            roomier = ("--gpu-library-memory", "4GiB")
            server, start_up = _start(stack, machine, folder, *flags, *roomier)
        yield start_up

        def held_bytes() -> int:
            return machine.used_bytes(server.workers()[0].pid) - others_bytes

        samples = [held_bytes()]
        yield _check_host_memory("host memory when ready", machine, server, samples)
        timer = _Timer(server, model, meter, num_rounds=machine.pick(3, toy=1))
        for case in cases:
            check = attempt(case.name, partial(timer.time, case))
            if check.outcome == Outcome.FAILED:
                print(server.log_tail(), file=sys.stderr)
            yield check
        samples.append(held_bytes())
        yield check_device_memory("GPU memory", machine, server.plan["devices"][0], samples)
        yield _check_host_memory("host memory at the end", machine, server, samples)
    if machine.filters:
        yield LEFT_OUT


def _start(
    stack: ExitStack, machine: Machine, folder: Path, *flags: object
) -> tuple[GpuServer, Check]:
    server = GpuServer(machine, folder, *flags).planned()
    began = time.monotonic()
    stack.enter_context(server)
    figures: Figures = {
        "seconds to ready": time.monotonic() - began,
        "pool tokens": server.plan["kv_cache_tokens"],
        "flags": " ".join(server.flags),
    }
    printed = server.output().partition("\nTry\n")[0] + server.log()
    return server, Check("start-up", Outcome.PASSED, figures, printed.strip())


def _check_host_memory(
    name: str, machine: Machine, server: GpuServer, device_samples: Sequence[int]
) -> Check:
    planned = planned_host_bytes(machine, server.plan, device_samples)
    scheduler, worker, *_ = server.memory_by_process("VmRSS")
    peak = server.peak_rss_bytes()
    sizes = {"plan": planned, "peak": peak, "worker's RSS": worker, "scheduler's RSS": scheduler}
    figures: Figures = {f"{key} MiB": size / MIB for key, size in sizes.items()}
    return Check(name, passed_if(peak <= planned), figures)


class _Timer:
    """Times cases from the client's side."""

    def __init__(self, server: GpuServer, model: TinyModel, meter: Meter, num_rounds: int) -> None:
        self._server, self._model, self._meter = server, model, meter
        self._num_rounds = num_rounds
        self._seeds = itertools.count()

    def time(self, case: Case) -> Check:
        if case.pool_tokens + case.streams * BLOCK_SIZE > self._server.plan["kv_cache_tokens"]:
            raise Unavailable("its keys and values do not fit on this GPU")
        match case:
            case Decode():
                figures, loads = self._decode(case)
            case Prefill():
                figures, loads = self._prefill(case)
            case Mixed():
                figures, loads = self._mixed(case)
        client_share = max(load.client_cpu_share for load in loads)
        figures["client CPU %"] = 100 * client_share
        keeps_up = client_share <= _MAX_CLIENT_CPU_SHARE
        return Check(
            case.name, passed_if(keeps_up), figures, "the client was the limit" * (not keeps_up)
        )

    def _decode(self, case: Decode) -> tuple[Figures, list[Load]]:
        """Rounds have the same prompts, so only the first waits for their prefill."""
        requests = [
            Request(self._new_tokens(case.prompt_tokens), case.answer_tokens, case.top_p)
            for _ in range(case.streams)
        ]

        def run_round() -> Load:
            load = self._run(requests, case.streams)
            # A client that is held up for a whole answer gets it in one piece, and times nothing.
            return load if load.overlap() else self._run(requests, case.streams)

        loads = [run_round() for _ in range(self._num_rounds)]
        rate, answered = statistics.median_low(load.decode() for load in loads)
        return self._meter.decode(case, case.streams / rate, case.prompt_tokens + answered), loads

    def _prefill(self, case: Prefill) -> tuple[Figures, list[Load]]:
        prefixes = [self._new_tokens(case.cached_tokens) for _ in range(case.streams)]

        def run_round() -> Load:
            prompts = (prefix + self._new_tokens(case.new_tokens) for prefix in prefixes)
            return self._run([Request(prompt, 1) for prompt in prompts], case.streams)

        num_rounds = self._num_rounds
        if case.cached_tokens:
            run_round()  # It fills the cache.
            num_rounds *= 3  # These are short, and so more easily disturbed.
        loads = [run_round() for _ in range(num_rounds)]
        cached = {stream.cached_tokens for load in loads for stream in load.streams}
        assert cached == {case.cached_tokens}, f"{cached} tokens came from the cache"
        return self._meter.prefill(case, statistics.median(load.seconds for load in loads)), loads

    def _mixed(self, case: Mixed) -> tuple[Figures, list[Load]]:
        requests = [Request(self._new_tokens(prompt), answer) for prompt, answer in case.requests()]
        load = self._run(requests, case.streams)
        # The first requests all arrive together, so they show the queue and not the steady state.
        later = load.streams[case.streams :]
        waits = [stream.arrivals[0][0] - stream.sent_at for stream in later]
        gaps = [b[0] - a[0] for stream in later for a, b in itertools.pairwise(stream.arrivals)]
        figures = self._meter.mixed(case, load.seconds)
        figures["median ms to a first token"] = 1000 * statistics.median(waits)
        figures["p99 ms between tokens"] = 1000 * float(np.percentile(gaps or [0], 99))
        return figures, [load]

    def _new_tokens(self, count: int) -> list[int]:
        return random_tokens(count, next(self._seeds), self._model.vocab_size)

    def _run(self, requests: Sequence[Request], concurrency: int) -> Load:
        return run_load(self._server.http_address, requests, concurrency)
