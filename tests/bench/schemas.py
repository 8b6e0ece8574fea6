"""Sends 200 distinct schemas at once, half of them hostile, and reports what came of them.

Fails if an honest one is not served, a bystander's bits change, or memory passes the budget.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from tests.bench._model import default_model
from tests.e2e.schema_crowd import Outcome, send_crowd
from tests.e2e.server import MIB, Server


def print_outcomes(outcomes: list[Outcome]) -> None:
    seconds = defaultdict(list)
    for outcome in outcomes:
        seconds[outcome.kind, outcome.reply.status].append(outcome.seconds)
    print("| Schema | Status | Requests | Median seconds | Most seconds |\n|---|---|---|---|---|")
    for (kind, status), times in sorted(seconds.items()):
        median = statistics.median(times)
        print(f"| {kind} | {status} | {len(times)} | {median:.1f} | {max(times):.1f} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run benchmark schemas", description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--memory-mib", type=int, default=1024)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    args = parser.parse_args()

    flags = ("--memory", f"{args.memory_mib}MiB")
    with Server(args.build_dir, args.model or default_model(), *flags) as server:
        watch = send_crowd(server, args.count)
        server.wait_until_idle()
        peak = max(watch.peak_rss_bytes, server.peak_rss_bytes())
        restarts = server.metrics()("grammar_restarts_total")

    print_outcomes(watch.outcomes)
    print(f"\nPeak memory: {peak / MIB:.0f} MiB of {args.memory_mib}. Restarts: {restarts:.0f}.")
    bystanders = {"Free": watch.free_seconds, "Constrained": watch.constrained_seconds}
    for name, (alone, *among) in bystanders.items():
        print(
            f"{name} bystander: {alone:.1f} s alone; {len(among)} replies with the same bits, in a "
            f"median of {statistics.median(among):.1f} s and at most {max(among):.1f} s."
        )
    return 0 if peak <= args.memory_mib * MIB else 1


if __name__ == "__main__":
    sys.exit(main())
