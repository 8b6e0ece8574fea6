"""The out-of-memory reports of tests/e2e/reports.py, with the GPU's memory watched as well."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tests.e2e import reports
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reports import Scored
from tests.e2e.server import MIB, Server
from tests.gpu_check.machine import Machine
from tests.gpu_check.results import Check, Figures, passed_if
from tests.gpu_check.serving import GpuServer

Workload = Callable[[Server, float], Iterator[float]]

_TOY_SCALE = 0.01
_MAX_HOST_DRIFT_BYTES = 16 * MIB
_DEVICE_PAGE_BYTES = 2 * MIB
_SECONDS_BETWEEN_SAMPLES = 0.1


def run_report(workload_name: str, machine: Machine) -> Iterator[Check]:
    model, workload = _for_cuda(machine, reports.THIN), getattr(reports, workload_name)
    yield from _measure(machine, model, machine.pick(65_536, toy=256), workload)


def run_long_prompts(machine: Machine) -> Iterator[Check]:
    from tests.gpu_check.pytorch.reference import compare  # The other stages here need no PyTorch.

    model = _for_cuda(machine, reports.WIDE_VOCABULARY)
    scored: list[Scored] = []

    def workload(server: Server, scale: float) -> Iterator[float]:
        scored.extend((yield from reports.score_long_prompts(server, scale)))

    # At full size, the pool holds a quarter of the prompts.
    yield from _measure(machine, model, machine.pick(112_500, toy=256), workload)
    name = "logprobs of the first and last prompts"
    yield compare(name, machine, machine.scratch / "model", model.dtype, [scored[0], scored[-1]])


def run_sleep(machine: Machine) -> Iterator[Check]:
    folder = _for_cuda(machine, reports.THIN).write(machine.scratch / "model")
    flags = ("--kv-cache-tokens", machine.pick(1 << 20, toy=1 << 15))
    with GpuServer(machine, folder, *flags).planned() as server:
        pool_bytes = server.plan["devices"][0]["parts"]["kv_cache"]
        (worker,) = server.workers()

        def answer() -> object:
            fields = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 2}
            return server.client.generate(random_tokens(10, 0), **fields)

        expected, awake = answer(), machine.used_bytes(worker.pid)
        for round_number in (1, 2):
            claimed = server.client.sleep()
            freed = awake - machine.used_bytes(worker.pid)
            server.client.wake()
            same = answer() == expected
            growth = machine.used_bytes(worker.pid) - awake
            figures: Figures = {
                "pool MiB": pool_bytes / MIB,
                "said to be freed MiB": claimed / MIB,
                "freed MiB": freed / MIB,
                "growth after waking MiB": growth / MIB,
                "same bits": "yes" if same else "no",
            }
            gave_back = freed >= 0.95 * max(pool_bytes, claimed)
            holds = same and gave_back and growth <= _DEVICE_PAGE_BYTES
            yield Check(f"sleep and wake {round_number}", passed_if(holds), figures)


def _for_cuda(machine: Machine, model: TinyModel) -> TinyModel:
    """With heads of a size that the kernels take."""
    toy = replace(
        model,
        hidden_size=64,
        intermediate_size=64,
        layers=1,
        heads=1,
        kv_heads=1,
        context=256,
    )
    return machine.pick(replace(model, heads=2, kv_heads=1), toy)


def _measure(
    machine: Machine, model: TinyModel, pool_tokens: int, workload: Workload
) -> Iterator[Check]:
    folder = model.write(machine.scratch / "model")
    others_bytes = machine.used_bytes(None)
    with GpuServer(machine, folder, "--kv-cache-tokens", pool_tokens).planned() as server:
        (worker,) = server.workers()
        early = None
        with _sampling(lambda: machine.used_bytes(worker.pid) - others_bytes) as samples:
            for share in workload(server, machine.pick(1.0, _TOY_SCALE)):
                if early is None and share >= 0.1:
                    early = server.rss_bytes()
            server.wait_until_idle()
        assert early is not None
        host_peak, host_drift = server.peak_rss_bytes(), server.rss_bytes() - early
        plan = server.plan

    yield check_device_memory("device", machine, plan["devices"][0], samples)
    flat = abs(host_drift) <= _MAX_HOST_DRIFT_BYTES
    yield _memory_check(
        "host", planned_host_bytes(machine, plan, samples), host_peak, host_drift, flat
    )


def planned_host_bytes(machine: Machine, plan: Any, device_samples: Sequence[int]) -> int:
    """A simulated device's memory is the worker's, so it is allowed on top of the plan."""
    return int(plan["host"]["total"]) + machine.pick(0, toy=max(device_samples))


def check_device_memory(name: str, machine: Machine, plan: Any, samples: Sequence[int]) -> Check:
    """`plan` is one GPU's part of the plan. The first sample is from when the server was ready."""
    # A reading that misses the pool is of some other GPU, or of none.
    assert samples[0] >= plan["parts"]["kv_cache"], f"{name}: the server's memory was not seen"
    growth = max(samples) - samples[0]
    flat = growth <= machine.pick(_DEVICE_PAGE_BYTES, toy=0)
    return _memory_check(name, plan["total"], max(samples), growth, flat)


def _memory_check(name: str, planned: int, peak: int, growth: int, flat: bool) -> Check:
    sizes = {"plan": planned, "peak": peak, "growth": growth}
    figures: Figures = {f"{key} MiB": size / MIB for key, size in sizes.items()}
    return Check(name, passed_if(peak <= planned and flat), figures)


@contextmanager
def _sampling(read: Callable[[], int]) -> Iterator[list[int]]:
    """Fills the list with readings from before, during and after the block."""
    samples, done = [read()], threading.Event()

    def sample() -> None:
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampler.result()
    samples.append(read())
