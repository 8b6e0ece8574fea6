"""Checks Cistern on this machine's GPU, and writes a report. See docs/gpu-check.md."""

import argparse
import math
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from tests.gpu_check.machine import MIB, PRODUCT, Machine
from tests.gpu_check.pack import pack
from tests.gpu_check.report import Report
from tests.gpu_check.results import Check, Outcome, StageResult, Unavailable, format_figure
from tests.gpu_check.stage_process import StageProcess
from tests.gpu_check.stages import QUICK, STAGES, Stage, programs_of, select

# With start-up and cleaning up, a stage ends within ten minutes, and `quick` within eight.
STAGE_SECONDS = 540
QUICK_SECONDS = 465
_FEWEST_USEFUL_SECONDS = 15


def parse_arguments(packed_names: Sequence[str] | None) -> argparse.Namespace:
    listing = (f"  {stage.name}{' (in quick)' * bool(stage.quick_seconds)}" for stage in STAGES)
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description=__doc__,
        epilog="\n".join(["stages:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="STAGE", help="`quick`, a stage, or a group such as `reports`")
    add("--output", type=Path, metavar="DIR", help="for the report or the archive")
    add("--scratch", type=Path, metavar="DIR", help="for checkpoints, of up to 2 GB [$TMPDIR]")
    add("--timeout", type=float, metavar="SECONDS", help="of a stage [540; less in quick]")
    add("--budget", type=float, metavar="SECONDS", help="of the whole run [465 in quick]")
    add("--filter", action="append", default=[], metavar="TEXT", help="time only names with this")
    add("--serve-flags", default="", metavar="FLAGS", help="for every server, after a `=`")
    add("--simulate", action="store_true", help="run at toy size on the simulator, without a GPU")
    add("--pack", action="store_true", help="only write an archive for an offline machine")
    add("--python", action="append", default=[], metavar="3.N", help="pack packages for it too")
    add("--targets", action="store_true", help=argparse.SUPPRESS)
    add("--build-dir", type=Path, default=Path("build"), help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    for name in args.names:
        if not select([name]):
            parser.error(f"no such stage: {name}; --help lists them")
    if args.pack and (args.simulate or packed_names is not None):
        parser.error("--pack takes no --simulate, and needs the repository")
    if args.python and not args.pack:
        parser.error("--python is for --pack")
    args.names = args.names or packed_names or []
    args.build_dir = args.build_dir.resolve()
    if args.output is None:
        home = args.build_dir if packed_names is None else Path()
        folder = "gpu-report-simulated" if args.simulate else "gpu-report"
        args.output = home if args.pack else home / folder
    return args


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def show(check: Check, seconds: float) -> None:
    figures = "".join(f", {key} {format_figure(value)}" for key, value in check.figures.items())
    say(f"{seconds:6.1f} s  {check.name}: {check.outcome}{figures}")
    if check.note and check.outcome != Outcome.PASSED:
        say("\n".join(f"    {line}" for line in check.note.splitlines()))


def open_machine(args: argparse.Namespace, scratch: Path) -> Machine:
    if args.simulate:
        machine = Machine(args.build_dir, scratch, gpu_uuid=None)
    else:
        machine = Machine.with_gpu(args.build_dir, scratch)
    serve_flags = tuple(shlex.split(args.serve_flags))
    return replace(machine, serve_flags=serve_flags, filters=tuple(args.filter))


def worker_starts(machine: Machine) -> bool:
    try:
        say(f"the worker finds {machine.probe()}")
    except Unavailable as error:
        say(f"gpu-check: {error}")
        return False
    return True


def record(stage: Stage, checks: Iterator[Check], report: Report) -> Outcome:
    """Shows each check and saves it as it comes, in case this process is killed."""
    say(stage.name)
    began, seen = time.monotonic(), []

    def save(*last: Check) -> StageResult:
        result = StageResult(round(time.monotonic() - began, 1), [*seen, *last])
        report.add(stage, result)
        return result

    for check in checks:
        show(check, time.monotonic() - began)
        seen.append(check)
        save(Check("the rest", Outcome.NOT_RUN, note="the stage had not ended"))
    result = save()
    say(f"{stage.name}: {result.outcome} in {result.seconds:.1f} seconds")
    return result.outcome


def check_machine(args: argparse.Namespace, scratch: Path) -> int:
    began, stages = time.monotonic(), select(args.names)
    is_quick = QUICK in args.names and not args.simulate  # Its deadlines are for a GPU.
    deadline = began + (args.budget or (QUICK_SECONDS if is_quick else math.inf))
    machine = open_machine(args, scratch)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(closing(StageProcess(stage, scratch / f"{index}.log")))
            for index, stage in enumerate(stages)
        ]
        args.output.mkdir(parents=True, exist_ok=True)
        setup, build = machine.describe(), machine.describe_build()
        report = Report(args.output, setup, build, machine.simulated, STAGES)
        # The stages that need no worker are still worth running without one.
        failed = PRODUCT[1] in programs_of(stages) and not worker_starts(machine)
        for stage, process in zip(stages, processes):
            if (seconds_left := deadline - time.monotonic()) < _FEWEST_USEFUL_SECONDS:
                say(f"{stage.name}: no time is left for it")
                continue
            own_seconds = args.timeout or (is_quick and stage.quick_seconds) or STAGE_SECONDS
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                own_machine = replace(machine, scratch=Path(folder))
                checks = process.run(own_machine, min(own_seconds, seconds_left))
                with closing(checks):
                    failed |= record(stage, checks, report) == Outcome.FAILED
    if comparison := report.comparison():
        say(comparison)
    print(f"{report.path}: {report.verdict(stages)}, in {time.monotonic() - began:.0f} seconds")
    return 1 if failed else 0


def main(packed_names: Sequence[str] | None = None) -> int:
    """In an archive, `packed_names` are the stages that it was packed for."""
    args = parse_arguments(packed_names)
    if args.targets:  # For scripts/gpu_check.sh to build.
        print(*(Path(program).name for program in programs_of(select(args.names))), sep="\n")
        return 0
    # So that a stage's processes and checkpoints do not outlive this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if args.pack:
            archive = pack(args.build_dir, args.names, args.python, args.output)
            print(f"{archive}: {archive.stat().st_size / MIB:.1f} MiB")
            return 0
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=args.scratch) as scratch:
            return check_machine(args, Path(scratch).resolve())
    except (Unavailable, OSError) as error:
        say(f"gpu-check: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
