"""Kills a worker at random moments under load, and reports what clients and the kernel saw.

    ./run benchmark kills [--kills 100] [--ranks 2] [--memory-mib 1024] [--model FOLDER | --tiny]

Exits with 1 if a request fails or differs from an undisturbed run, or memory passes the budget.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import psutil

from tests.bench._model import default_model
from tests.e2e.choices import Choice
from tests.e2e.client import GREEDY, collect
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.server import KIB, MIB, Server, proc_number, wait_for

NUM_STREAMS = 16


@dataclass
class Load:
    """Each stream repeats its own request. Threads only append to the lists."""

    server: Server
    max_tokens: int
    done: threading.Event = field(default_factory=threading.Event)
    token_times: list[float] = field(default_factory=list)
    outcomes: list[bool] = field(default_factory=list)

    def request(self, index: int) -> Choice:
        fields = {**GREEDY, "temperature": index % 2, "seed": index, "max_tokens": self.max_tokens}
        call = self.server.client.start(random_tokens(8 + index, index), **fields)
        (choice,) = collect(self._timed(call))
        return choice

    def repeat(self, index: int, expected: Choice) -> None:
        while not self.done.is_set():
            try:
                self.outcomes.append(self.request(index) == expected)
            except grpc.RpcError as error:
                print(error, file=sys.stderr)
                self.outcomes.append(False)
                return

    def _timed(self, parts: Any) -> Iterator[Any]:
        for part in parts:
            self.token_times.append(time.monotonic())
            yield part


def watch_memory(server: Server, done: threading.Event) -> tuple[int, int]:
    """The highest sum of the live processes' VmHWM, and the most workers seen at once."""
    peak_bytes = most_workers = 0
    while not done.wait(0.01):
        peaks = {}
        workers = server.workers()
        for process in [psutil.Process(server.process.pid), *workers, *server.grammar_processes()]:
            with suppress(AssertionError, OSError):  # It has ended.
                peaks[process.pid] = proc_number(process.pid, "status", "VmHWM") * KIB
        peak_bytes = max(peak_bytes, sum(peaks.values()))
        most_workers = max(most_workers, sum(each.pid in peaks for each in workers))
    return peak_bytes, most_workers


def kill_once(load: Load, dice: random.Random, interval: float) -> tuple[float, float]:
    """Returns the seconds until the workers are back, and the longest silence around that."""
    time.sleep(dice.uniform(0, 2 * interval))
    epoch = load.server.status()["epoch"]
    load.token_times.clear()
    killed_at = time.monotonic()
    dice.choice(load.server.workers()).kill()
    load.server.wait_for_epoch(after=epoch)
    back_at = time.monotonic()
    wait_for(lambda: max(load.token_times, default=0) > back_at, "a token")
    times = sorted([killed_at, *load.token_times])
    return back_at - killed_at, max(b - a for a, b in itertools.pairwise(times))


def summary(seconds: tuple[float, ...]) -> str:
    p95 = sorted(seconds)[int(0.95 * (len(seconds) - 1))]
    return f"median {statistics.median(seconds):.2f} s, p95 {p95:.2f} s, most {max(seconds):.2f} s"


def run(server: Server, args: argparse.Namespace) -> bool:
    load, dice = Load(server, args.max_tokens), random.Random(args.seed)
    with ThreadPoolExecutor(NUM_STREAMS + 1) as pool:
        expected = list(pool.map(load.request, range(NUM_STREAMS)))
        memory = pool.submit(watch_memory, server, load.done)
        streams = [pool.submit(load.repeat, *each) for each in enumerate(expected)]
        try:
            times = [kill_once(load, dice, args.interval) for _ in range(args.kills)]
        finally:
            load.done.set()
        for stream in streams:
            stream.result()
    server.wait_until_idle()

    restarts, pauses = zip(*times, strict=True)
    peak_bytes, most_workers = memory.result()
    print(f"kills     {args.kills}, and {server.metrics()('worker_restarts_total'):.0f} restarts")
    print(f"requests  {len(load.outcomes)}, of which {load.outcomes.count(False)} lost or changed")
    print(f"restart   {summary(restarts)}")
    print(f"pause     {summary(pauses)}")
    print(
        f"memory    {peak_bytes / MIB:.1f} of {args.memory_mib} MiB, {most_workers} workers at most"
    )
    return all(load.outcomes) and peak_bytes <= args.memory_mib * MIB and most_workers <= args.ranks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--memory-mib", type=int, default=1024)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--interval", type=float, default=2, help="mean seconds of work per kill")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--tiny", action="store_true", help="a random model of two small layers")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    args = parser.parse_args()

    flags = ("--tensor-parallel-size", args.ranks, "--memory", f"{args.memory_mib}MiB")
    with tempfile.TemporaryDirectory() as folder:
        model = TinyModel().write(Path(folder)) if args.tiny else args.model or default_model()
        with Server(args.build_dir, model, *flags) as server:
            return 0 if run(server, args) else 1


if __name__ == "__main__":
    sys.exit(main())
