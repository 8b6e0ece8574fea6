"""Each op's time against its ceiling, from `cuda_ops_bench`, which also measures the ceilings."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tests.gpu_check.machine import OP_BENCH, Machine
from tests.gpu_check.results import Check, Figures, Outcome

_BANDWIDTH, _MATMUL = "ceiling: bandwidth", "ceiling: matmul"

LEFT_OUT = Check("the rest", Outcome.NOT_RUN, note="--filter left them out")


@dataclass(frozen=True)
class Cost:
    """The least that some work must move to or from the GPU's memory, and must compute."""

    bytes: float
    flops: float


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float

    def check(self) -> Check:
        rates = {"GB/s": self.bytes_per_second / 1e9, "TFLOP/s": self.flops_per_second / 1e12}
        return Check("ceilings", Outcome.PASSED, {**rates})

    def percentages(self, cost: Cost, seconds: float) -> tuple[float, float]:
        """Of the bandwidth, and of the matmul rate."""
        return (
            100 * cost.bytes / seconds / self.bytes_per_second,
            100 * cost.flops / seconds / self.flops_per_second,
        )


@dataclass(frozen=True)
class _OpTime:
    name: str
    seconds: float
    cost: Cost


def run_op_times(machine: Machine) -> Iterator[Check]:
    times = _time_ops(machine, machine.filters)
    ceilings = _read_ceilings(times)
    yield ceilings.check()
    num_ops = 0
    for op in times:
        of_bandwidth, of_matmul = ceilings.percentages(op.cost, op.seconds)
        figures: Figures = {
            "microseconds": op.seconds * 1e6,
            "% of ceiling": max(of_bandwidth, of_matmul),
            "ceiling": "bandwidth" if of_bandwidth >= of_matmul else "matmul",
        }
        num_ops += 1
        yield Check(op.name, Outcome.PASSED, figures)
    if machine.filters:
        yield LEFT_OUT
    else:
        assert num_ops > 0, "no op was timed"


def measure_ceilings(machine: Machine) -> Ceilings:
    return _read_ceilings(iter(list(_time_ops(machine, ["ceiling"]))))


def _read_ceilings(times: Iterator[_OpTime]) -> Ceilings:
    """Takes the first two of `times`."""
    copy, product = next(times, None), next(times, None)
    assert copy and product and (copy.name, product.name) == (_BANDWIDTH, _MATMUL), (copy, product)
    return Ceilings(copy.cost.bytes / copy.seconds, product.cost.flops / product.seconds)


def _time_ops(machine: Machine, filters: Sequence[str]) -> Iterator[_OpTime]:
    """As they are printed, so that a crash loses only those after it."""
    command = [machine.build_dir / OP_BENCH, *machine.pick([], toy=["--toy"]), *filters]
    with subprocess.Popen(command, env=machine.env(), stdout=subprocess.PIPE, text=True) as bench:
        assert bench.stdout
        for row in map(json.loads, bench.stdout):
            yield _OpTime(row["op"], row["microseconds"] / 1e6, Cost(row["bytes"], row["flops"]))
    assert bench.returncode == 0, f"{OP_BENCH} exited with {bench.returncode}"
