"""Measures what a JSON Schema costs: the rate of 16 streams, and the time to the first token.

Each is measured with and without a schema, in turns on one server. Prints a Markdown table. Exits
with 1 if Cistern misses a bar, and with 2 if something could not be measured.
"""

import argparse
import itertools
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench.compare import add_llama_arguments, describe_machine
from tests.bench.comparison import models
from tests.bench.comparison.chats import Chats
from tests.bench.comparison.measures import CISTERN, ENGINE_TITLES, LLAMA_CPP, Load
from tests.bench.comparison.servers import Cistern, LlamaCpp, ServerEngine, complete
from tests.bench.comparison.workload import ComparisonError

STREAMS, TOKENS, CONTEXT = 16, 192, 512
FIRST_TOKENS_PER_ROUND = 5
MIN_RATE_SHARE, MAX_ADDED_SECONDS = 0.9, 0.05


def step_schema(suffix: str = "") -> dict[str, Any]:
    properties = {
        f"title{suffix}": {"type": "string"},
        f"priority{suffix}": {"enum": ["low", "medium", "high"]},
        f"minutes{suffix}": {"type": "integer"},
        f"tags{suffix}": {"type": "array", "items": {"type": "string"}},
        f"done{suffix}": {"type": "boolean"},
    }
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def constrained_by(schema: object) -> dict[str, Any]:
    """Both servers take this name."""
    return {"json_schema": schema, "ignore_eos": False}


# No reply can finish this within TOKENS, so both kinds of stream generate exactly so many.
LONG_SCHEMA = {"type": "array", "items": step_schema(), "minItems": 16}


@dataclass(frozen=True)
class Pair:
    """One figure, without a schema and with one."""

    free: float
    constrained: float


@dataclass(frozen=True)
class Figures:
    rates: list[Pair]  # Tokens a second.
    first_tokens: list[Pair]  # Seconds.
    first_schema_seconds: float  # To the first token of the server's first constrained request.

    @property
    def rate_share(self) -> float:
        return statistics.median(pair.constrained / pair.free for pair in self.rates)

    @property
    def added_seconds(self) -> float:
        return statistics.median(pair.constrained - pair.free for pair in self.first_tokens)

    def rows(self) -> dict[str, str]:
        rate, wait = medians(self.rates), medians(self.first_tokens)
        return {
            f"{STREAMS} streams, no schema": f"{rate.free:.0f} tokens/s",
            f"{STREAMS} streams, with a schema": f"{rate.constrained:.0f} tokens/s",
            "Share of the rate that is kept": f"{self.rate_share:.1%}",
            "First token, no schema": f"{wait.free * 1e3:.1f} ms",
            "First token, with a new schema": f"{wait.constrained * 1e3:.1f} ms",
            "Added by the schema": f"{self.added_seconds * 1e3:.1f} ms",
            "First token, with the server's first schema": (
                f"{self.first_schema_seconds * 1e3:.1f} ms"
            ),
        }


def medians(pairs: list[Pair]) -> Pair:
    return Pair(
        statistics.median(pair.free for pair in pairs),
        statistics.median(pair.constrained for pair in pairs),
    )


def new_schemas() -> Iterator[dict[str, Any]]:
    """Every key differs each time, so that no cache of schemas or of their rules can help."""
    return (step_schema(f"_{number}") for number in itertools.count())


def first_token_seconds(port: int, prompt: list[int], **fields: object) -> float:
    began = time.perf_counter()
    reply = complete(port, prompt=prompt, max_tokens=1, **fields)
    seconds = time.perf_counter() - began
    if not reply or reply["usage"]["completion_tokens"] != 1:
        raise ComparisonError(f"one token should have been generated: {reply}")
    if fields and not reply["choices"][0]["text"].lstrip().startswith("{"):
        raise ComparisonError(f"the schema was not applied: {reply}")
    return seconds


def measure(engine: ServerEngine, setting: str, model: models.Model, rounds: int) -> Figures:
    load = Load((32, 64), (TOKENS, TOKENS), requests=STREAMS, streams=STREAMS)
    free, constrained = Chats(model, load), Chats(model, load, constrained_by(LONG_SCHEMA))
    prompt, schemas = free.prompts[0], new_schemas()
    rates, first_tokens = [], []
    with engine.serving(model, setting, STREAMS, CONTEXT) as server:
        port = server.port
        Chats(model, load.scaled(1 / 32)).send_to(port)  # A warm-up.
        first_schema = first_token_seconds(port, prompt, **constrained_by(next(schemas)))
        for index in range(rounds):
            order = (free, constrained) if index % 2 == 0 else (constrained, free)
            rate = {work: work.figure(work.send_to(port)) for work in order}
            rates.append(Pair(rate[free], rate[constrained]))
            print(f"Round {index + 1}: {rates[-1]}", file=sys.stderr)
            for schema in itertools.islice(schemas, FIRST_TOKENS_PER_ROUND):
                without = first_token_seconds(port, prompt)
                with_one = first_token_seconds(port, prompt, **constrained_by(schema))
                first_tokens.append(Pair(without, with_one))
    return Figures(rates, first_tokens, first_schema)


def markdown(results: dict[str, Figures]) -> str:
    columns = [figures.rows() for figures in results.values()]
    lines = [
        ["Measure", *map(ENGINE_TITLES.__getitem__, results)],
        ["---", *["--:"] * len(results)],
    ]
    lines += [[title, *(column[title] for column in columns)] for title in columns[0]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run benchmark structured", description=__doc__)
    add = parser.add_argument
    add("--model", choices=models.PLAIN_TITLES, default="smollm2")
    add("--rounds", type=int, default=5, help="5 by default")
    add_llama_arguments(add)
    add("--llama-setting", default="BF16, flash attention", help="as `compare` names them")
    add("--build-dir", type=Path, default=Path("build"), metavar="DIR")
    add("--work-dir", type=Path, metavar="DIR", help="as for `compare`")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.work_dir = args.work_dir or args.build_dir / "compare"
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is ended too.
    try:
        args.work_dir.mkdir(parents=True, exist_ok=True)
        model = models.prepare(args.model, args.work_dir)
        cistern = Cistern(args.build_dir / "bin" / "cistern")
        results = {CISTERN: measure(cistern, "auto", model, args.rounds)}
        if args.llama_server:
            peer = LlamaCpp(
                args.llama_server, args.llama_converter, args.llama_flags, args.work_dir
            )
            print(f"llama.cpp is {peer.version(model)}.", file=sys.stderr)
            results[LLAMA_CPP] = measure(peer, args.llama_setting, model, args.rounds)
    except (ComparisonError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{models.TITLES[args.model]} on {describe_machine()}\n\n{markdown(results)}")
    ours = results[CISTERN]
    bars = f"{MIN_RATE_SHARE:.0%} of the rate, and under {MAX_ADDED_SECONDS * 1e3:.0f} ms added"
    meets_bars = ours.rate_share >= MIN_RATE_SHARE and ours.added_seconds < MAX_ADDED_SECONDS
    print(f"Cistern {'meets' if meets_bars else 'misses'} its bars: {bars}.", file=sys.stderr)
    return 0 if meets_bars else 1


if __name__ == "__main__":
    sys.exit(main())
