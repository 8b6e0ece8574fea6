"""Measures what the scheduler costs a step of 256 sequences. Exits with 1 if a bar is missed.

A real server streams to `cistern bench` from a worker whose steps take 5 ms and compute nothing.
The time between those steps is the worker's idle share. The scheduler's own time is that of
planning a step and taking in its result, with nothing else running.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.models import TinyModel
from tests.e2e.remote_worker import RemoteWorker, write_token
from tests.e2e.server import Server

STREAMS, TOKENS = 256, 2000
STEP_SECONDS = 0.005
MAX_IDLE_SHARE, MAX_MICROSECONDS = 0.02, 100


def idle_share(build_dir: Path) -> float:
    with tempfile.TemporaryDirectory() as name:
        model, token = TinyModel().write(Path(name)), write_token(Path(name))
        paced = RemoteWorker(build_dir, "--token-file", token, program="../test-bin/paced_worker")
        with paced as worker:
            flags = ("--workers", worker.address, "--worker-token-file", token)
            pool = ("--kv-cache-tokens", STREAMS * TinyModel.context)
            with Server(build_dir, model, *flags, *pool) as server:
                load = f"--num-prompts {STREAMS} --max-concurrency {STREAMS} --input-len 2"
                command = f"bench --base-url {server.http_url} {load} --output-len {TOKENS}"
                subprocess.run([server.binary, *command.split()], check=True, stdout=sys.stderr)
            lines = worker.log().splitlines()
    # The first report includes the wait for the first request.
    reports = [json.loads(line) for line in lines if line.startswith("{")][1:]
    fewest = min(report["sequences"] for report in reports)
    print(f"{len(reports)} reports, with at least {fewest} sequences a step", file=sys.stderr)
    idle: float = statistics.mean(report["idle_seconds"] for report in reports)
    return idle / (idle + STEP_SECONDS)


def scheduler_microseconds(build_dir: Path, rounds: int) -> dict[str, float]:
    flags = f"format=json repetitions={rounds} enable_random_interleaving=true"
    command = [build_dir / "test-bin" / "scheduler_bench"]
    output = subprocess.check_output([*command, *(f"--benchmark_{f}" for f in flags.split())])
    times: dict[str, list[float]] = {}
    for run in json.loads(output)["benchmarks"]:
        if run["run_type"] == "iteration":
            times.setdefault(run["run_name"].split(":")[1], []).append(run["real_time"])
    return {count: statistics.median(times[count]) for count in sorted(times, key=int)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run benchmark overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    args = parser.parse_args()

    share = statistics.median(idle_share(args.build_dir) for _ in range(args.rounds))
    print(f"Worker idle between steps: {share:.2%} (bar {MAX_IDLE_SHARE:.0%})")
    times = scheduler_microseconds(args.build_dir, args.rounds)
    for count, microseconds in times.items():
        print(f"Scheduler, {count} waiting: {microseconds:.0f} µs (bar {MAX_MICROSECONDS})")
    return 0 if share < MAX_IDLE_SHARE and max(times.values()) < MAX_MICROSECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
