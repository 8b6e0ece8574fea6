"""Measures Cistern beside its peers, and against this machine's ceilings.

Prints a Markdown table and draws a chart. Exits with 1 if a bar is missed, and with 2 if something
could not be measured. Rounds add up over invocations; a cell shows those of its latest build.
"""

import argparse
import os
import platform
import re
import shlex
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from tests.bench.comparison import chart, models, table
from tests.bench.comparison.engine import THREADS, Engine
from tests.bench.comparison.libraries import OpenVino, Transformers
from tests.bench.comparison.measures import CISTERN, LLAMA_CPP, MEASURES, OPENVINO, TRANSFORMERS
from tests.bench.comparison.results import Results
from tests.bench.comparison.runner import Runner
from tests.bench.comparison.servers import Cistern, LlamaCpp
from tests.bench.comparison.workload import ComparisonError

PEERS = [LLAMA_CPP, OPENVINO, TRANSFORMERS]


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def add_llama_arguments(add: Callable[..., object]) -> None:
    add("--llama-server", type=existing_file, metavar="FILE", help="compiled for this CPU")
    add("--llama-converter", type=existing_file, metavar="FILE", help="convert_hf_to_gguf.py")
    add("--llama-flags", type=shlex.split, default=[], metavar="TEXT", help="more for its server")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run benchmark compare", description=__doc__)
    add = parser.add_argument_group(
        "what to measure (by default, all but the GGUF files)"
    ).add_argument
    add("--models", nargs="+", choices=models.TITLES, default=list(models.PLAIN_TITLES))
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="with none, Cistern runs alone")
    add("--rounds", type=int, default=3, help="3 by default; 0 only reports")
    add("--slow-rounds", type=int, default=1, help="at most so many of prefill-4096 and mixed")
    add("--trial-passes", type=int, default=6, help="over a peer's settings; 6 by default")
    add("--scale", type=float, default=1.0, help="shortens every request, to try the harness")

    add = parser.add_argument_group("peers (one that is not named is absent)").add_argument
    add_llama_arguments(add)
    add(
        "--openvino-python",
        type=existing_file,
        metavar="FILE",
        help="of an environment with openvino-genai, optimum-intel, and a torch with jit.trace",
    )

    add = parser.add_argument_group("files").add_argument
    add("--build-dir", type=Path, default=Path("build"), metavar="DIR")
    add(
        "--work-dir",
        type=Path,
        metavar="DIR",
        help="keeps the GGUF files, OpenVINO's exports and the random model, 10 GB or"
        " more; by default, compare in the build folder",
    )
    add("--results", type=Path, metavar="FILE", help="by default, results.json in the work folder")
    add("--chart", type=Path, metavar="FILE", help="by default, an SVG beside the results")

    args = parser.parse_args()
    if not 0 < args.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    if min(args.rounds, args.slow_rounds) < 0:
        parser.error("a number of rounds cannot be negative")
    if args.trial_passes < 1:
        parser.error("--trial-passes must be at least 1")
    args.work_dir = args.work_dir or args.build_dir / "compare"
    args.results = args.results or args.work_dir / "results.json"
    args.chart = args.chart or args.results.with_suffix(".svg")
    return args


def find_engines(args: argparse.Namespace) -> dict[str, Engine]:
    peers: dict[str, Engine] = {}
    if args.llama_server:
        peers[LLAMA_CPP] = LlamaCpp(
            args.llama_server, args.llama_converter, args.llama_flags, args.work_dir
        )
    if args.openvino_python:
        peers[OPENVINO] = OpenVino(args.openvino_python, args.work_dir)
    if find_spec("transformers"):
        peers[TRANSFORMERS] = Transformers()
    for name in args.peers:
        if name not in peers:
            print(f"{name} is absent.", file=sys.stderr)
    chosen = {name: peer for name, peer in peers.items() if name in args.peers}
    return {CISTERN: Cistern(args.build_dir / "bin" / "cistern"), **chosen}


def cpu_flags() -> list[str]:
    """Those that Cistern may use."""
    is_limited = os.environ.get("CISTERN_MAX_ISA") == "avx2"
    return ["avx2"] if is_limited else Path("/proc/cpuinfo").read_text().split()


def has_avx2_alone() -> bool:
    return {"avx2", "avx_vnni", "avx512f"} & set(cpu_flags()) == {"avx2"}


def bf16_unit() -> str | None:
    flags = cpu_flags()
    return "AMX" if "amx_bf16" in flags else "AVX-512 BF16" if "avx512_bf16" in flags else None


def describe_machine() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    unit = f" with {bf16_unit()}" if bf16_unit() else " with AVX2" if has_avx2_alone() else ""
    return f"{name[1] if name else platform.machine()}{unit}, {THREADS} threads"


def measure(args: argparse.Namespace, results: Results) -> None:
    if (results.machine, results.scale) != (describe_machine(), args.scale):
        raise ComparisonError(
            f"{args.results} is of {results.machine}, at scale {results.scale:g}:"
            " give other --results"
        )
    engines = find_engines(args)
    for name in args.models:
        try:
            model = models.prepare(name, args.work_dir)
            if model.gguf and not model.gguf.exists():
                if not isinstance(llama := engines.get(LLAMA_CPP), LlamaCpp):
                    raise ComparisonError(f"{model.gguf} is missing, and needs --llama-server")
                llama.quantize(model)
            runner = Runner(args.build_dir, model, engines, results, args.trial_passes)
            for index in range(args.rounds):
                for each in map(MEASURES.__getitem__, args.measures):
                    if not each.is_slow or index < args.slow_rounds:
                        runner.run_round(each)
                        results.write(args.results)
        finally:
            for engine in engines.values():
                engine.release()


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines are ended too.
    try:
        for folder in args.work_dir, args.results.parent, args.chart.parent:
            folder.mkdir(parents=True, exist_ok=True)
        results = Results(
            describe_machine(),
            args.scale,
            has_bf16=bf16_unit() is not None,
            avx2_alone=has_avx2_alone(),
        )
        if args.results.exists():
            results = Results.read(args.results)
        if args.rounds > 0:
            measure(args, results)
        if not results.rounds:
            raise ComparisonError(f"{args.results} has no rounds")
        print(table.markdown(results))
        args.chart.write_text(chart.svg(results))
    except (ComparisonError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(*table.verdicts(results), sep="\n", file=sys.stderr)
    print(f"The rounds are in {args.results}, and the chart is {args.chart}.", file=sys.stderr)
    return int(any(cell.meets_bar() is False for cell in results.cells()))


if __name__ == "__main__":
    sys.exit(main())
