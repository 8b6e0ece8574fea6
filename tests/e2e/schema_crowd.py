"""Sends a crowd of distinct hostile and honest constraints at once, and watches the server."""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jsonschema
import psutil

from tests.e2e.server import HttpReply, Server

HONEST = "honest"
PATIENCE_SECONDS = 900


def honest_schema(name: str) -> dict[str, Any]:
    """Even random weights finish it within a hundred tokens."""
    properties = {
        name: {"enum": ["low", "high"]},
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
        "s": {"type": "string", "maxLength": 4},
    }
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _as_json(schema: object) -> dict[str, str]:
    return {"json": json.dumps(schema)}


def _doubling_references(name: str) -> dict[str, str]:
    levels: dict[str, Any] = {
        f"d{i}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2}] * 2} for i in range(40)
    }
    return _as_json({"$defs": {**levels, "d40": {"const": name}}, "$ref": "#/$defs/d0"})


def _words(name: str, count: int) -> list[str]:
    return [hashlib.sha256(f"{name}{i}".encode()).hexdigest()[:16] for i in range(count)]


# Each makes a `structured_outputs` that has the name in it, so that no two are the same.
HOSTILE: Mapping[str, Callable[[str], dict[str, str]]] = {
    "deep": lambda name: {
        "json": '{"type":"array","items":' * 5000 + json.dumps({"const": name}) + "}" * 5000
    },
    "long enum": lambda name: _as_json({"enum": _words(name, 20_000)}),
    "doubling references": _doubling_references,
    "huge counts": lambda name: {"regex": f"((({name}){{999}}){{999}}){{999}}"},
    "exponential automaton": lambda name: _as_json(
        {"type": "string", "pattern": f"^[ab]*a[ab]{{24}}{name}$", "maxLength": 500}
    ),
    "ambiguous": lambda name: {
        "grammar": f'root ::= x "\\x01{name}"\nx ::= x x | x x x | x x x x | [^\\x01] | ""'
    },
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    name: str
    reply: HttpReply
    seconds: float

    def check(self) -> None:
        """An honest one gets a reply that matches. A hostile one is served, or refused by name."""
        status, body = self.reply.status, self.reply.json()
        if self.kind == HONEST:
            assert status == 200, body
            jsonschema.validate(json.loads(body["choices"][0]["text"]), honest_schema(self.name))
        elif status == 400:
            assert body["error"]["param"].startswith("structured_outputs."), body
        else:
            assert status in (200, 429), body


@dataclass
class Watch:
    """What was seen while the crowd was served."""

    outcomes: list[Outcome] = field(default_factory=list)
    peak_rss_bytes: int = 0  # Of the server and all its descendants, the compilers too.
    # The seconds of each bystander's request alone, and then of each repetition among the crowd.
    free_seconds: list[float] = field(default_factory=list)
    constrained_seconds: list[float] = field(default_factory=list)


def _complete(server: Server, **fields: object) -> tuple[HttpReply, float]:
    start = time.monotonic()
    body = {"prompt": "As JSON:", "temperature": 0, "max_tokens": 128, **fields}
    return server.post("/v1/completions", body, timeout=PATIENCE_SECONDS), time.monotonic() - start


def _send(server: Server, index: int) -> Outcome:
    name = f"k{index}"
    if index % 2 == 0:
        kind, constraint = HONEST, _as_json(honest_schema(name))
    else:
        kind = list(HOSTILE)[index // 2 % len(HOSTILE)]
        constraint = HOSTILE[kind](name)
    return Outcome(kind, name, *_complete(server, structured_outputs=constraint))


def _bystander(
    server: Server, times: list[float], done: threading.Event, **fields: object
) -> Callable[[], None]:
    """Runs a request alone, and returns a function that repeats it and checks its bits."""

    def choices() -> Any:
        reply, seconds = _complete(server, max_tokens=32, logprobs=1, **fields)
        assert reply.status == 200, reply.body
        times.append(seconds)
        return reply.json()["choices"]

    def repeat() -> None:
        while True:
            assert choices() == alone, "a bystander's output changed"
            if done.wait(0.01):
                return

    alone = choices()
    return repeat


def _total_rss_bytes(server: Server) -> int:
    scheduler, total = psutil.Process(server.process.pid), 0
    for process in (scheduler, *scheduler.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def send_crowd(server: Server, count: int) -> Watch:
    """Every second request is hostile. Fails if an outcome is wrong or a bystander is harmed."""
    watch, done = Watch(), threading.Event()
    words = {"regex": "[a-z]+( [a-z]+)*"}
    bystanders = [
        _bystander(server, watch.free_seconds, done, ignore_eos=True),
        _bystander(server, watch.constrained_seconds, done, structured_outputs=words),
    ]
    with ThreadPoolExecutor(count + len(bystanders)) as threads:
        repeating = [threads.submit(each) for each in bystanders]
        try:
            crowd = [threads.submit(_send, server, index) for index in range(count)]
            while not all(each.done() for each in crowd):
                watch.peak_rss_bytes = max(watch.peak_rss_bytes, _total_rss_bytes(server))
                time.sleep(0.05)
        finally:
            done.set()
        watch.outcomes = [each.result() for each in crowd]
        for each in repeating:
            each.result()
    for outcome in watch.outcomes:
        outcome.check()
    return watch
