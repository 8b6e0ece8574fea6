"""The end-to-end tests' server on the GPU, with a client that needs only the standard library."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from tests.e2e.choices import Choice, Position, Prompt
from tests.e2e.server import HttpReply, Server
from tests.gpu_check.machine import Machine

# Warm-up runs every shape up to these, which the simulator takes long over.
_TOY_CAPACITY = ("--max-num-seqs", 4, "--max-num-batched-tokens", 32, "--threads", 1)

Request = tuple[Prompt, Mapping[str, Any]]
Call = tuple[HTTPConnection, Mapping[str, Any]]


class HttpClient:
    """Streams from OpenAI's routes, under the gRPC client's names. For one thread."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[HTTPConnection] = []

    def start(self, prompt: Prompt, **fields: Any) -> Call:
        """Sends token ids or a chat. With `echo` and `logprobs` the prompt is scored too."""
        is_chat = isinstance(prompt, Mapping)
        body = {
            **(prompt if isinstance(prompt, Mapping) else {"prompt": prompt}),
            **fields,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        connection = self._idle.pop() if self._idle else self._server.connect()
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        connection.request("POST", path, json.dumps(body).encode())
        return connection, fields

    def finish(self, call: Call) -> Choice:
        connection, fields = call
        response = connection.getresponse()
        reply = HttpReply(response.status, response.headers, response.read())
        assert reply.status == 200, reply.body
        self._idle.append(connection)
        return _join(reply.events(), fields.get("logprobs", 0))

    def generate(self, prompt: Prompt, **fields: Any) -> Choice:
        return self.finish(self.start(prompt, **fields))

    def flush_cache(self) -> int:
        return self._administer("/flush_cache", "freed_blocks")

    def sleep(self) -> int:
        return self._administer("/sleep", "freed_bytes")

    def wake(self) -> int:
        return self._administer("/wake_up", "taken_bytes")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _administer(self, path: str, field: str) -> int:
        reply = self._server.post(path)
        assert reply.status == 200, reply.body
        return int(reply.json()[field])


def _join(events: list[Any], num_top: int) -> Choice:
    assert "error" not in events[-1], events[-1]
    choice, positions = Choice(), []
    for part in (part for event in events for part in event["choices"]):
        choice.tokens += part.get("token_ids", [])
        choice.text += part["text"] if "text" in part else part["delta"].get("content") or ""
        choice.finish_reason = part["finish_reason"]
        if table := part.get("logprobs"):
            rows = zip(table["tokens"], table["token_logprobs"], table["top_logprobs"])
            positions += [_position(*row, num_top) for row in rows if row[1] is not None]
    num_scored = max(0, len(positions) - len(choice.tokens))
    choice.prompt_logprobs, choice.logprobs = positions[:num_scored], positions[num_scored:]
    choice.usage = SimpleNamespace(**events[-1]["usage"]["prompt_tokens_details"])
    return choice


def _position(name: str, logprob: float, top: dict[str, float], num_top: int) -> Position:
    def token(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    # The token itself follows its alternatives if it is not among them.
    return Position(token(name), logprob, [(token(key), top[key]) for key in top][:num_top])


def _overridden(flags: Sequence[object], by: Sequence[object]) -> tuple[object, ...]:
    """Both lists of flags, less those of the first that the second also has."""
    kept, keep = [], True
    for word in flags:
        if str(word).startswith("--"):
            keep = word not in by
        if keep:
            kept.append(word)
    return (*kept, *by)


class GpuServer(Server):
    """When it stops, adds its warnings and any restart of its worker to `machine.complaints`.

    Either would let a broken kernel pass: the first by way of its plain twin, the second by luck.
    """

    def __init__(self, machine: Machine, model: Path, *flags: object) -> None:
        flags = _overridden(flags, by=machine.serve_flags)
        if machine.simulated:
            flags = _overridden(_TOY_CAPACITY, by=flags)
        env = machine.env(both_gpus="--tensor-parallel-size" in flags)
        super().__init__(machine.build_dir, model, "--device", "cuda", *flags, env=env)
        self._complaints = machine.complaints
        self._num_kills = 0

    def planned(self) -> Self:
        """For those who will read `plan`: it must be made before the server takes the GPU."""
        assert self.plan["devices"], "the plan has no GPU"
        return self

    def generate_together(self, requests: Iterable[Request]) -> list[Choice]:
        """Queues all of them, in order, before any step completes."""
        with self.queued(requests) as calls:
            pass
        return [self.client.finish(call) for call in calls]

    def generate_despite_kill(self, prompt: Prompt, **fields: Any) -> Choice:
        """Kills the last rank while the others begin this request's first step."""
        with self.queued([(prompt, fields)]) as (call,):
            self.workers()[-1].kill()
        self._num_kills += 1
        return self.client.finish(call)

    def stop(self) -> None:
        restarts = self.metrics()("worker_restarts_total") - self._num_kills
        super().stop()
        log = self.log().replace(" warning the workers failed ", " killed ", self._num_kills)
        self._complaints += re.findall(r"^(?:\S+Z (?:warning|error) |gpusim:).*", log, re.M)
        if restarts:
            self._complaints.append(f"the worker was restarted {restarts:.0f} times")

    def _open_client(self) -> HttpClient:
        return HttpClient(self)
