"""A load of concurrent streams. The client only stores bytes, and parses them afterwards."""

import json
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tests.e2e.choices import DEADLINE_SECONDS

# When, in seconds from the first request, and how many tokens or which bytes.
Arrival = tuple[float, int]
Piece = tuple[float, bytes]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    answer_tokens: int
    top_p: float | None = None  # At a temperature of 1. None is greedy.


@dataclass(frozen=True)
class Stream:
    sent_at: float
    arrivals: list[Arrival]
    cached_tokens: int = 0


@dataclass(frozen=True)
class Load:
    streams: list[Stream]
    client_cpu_share: float  # Of one core. Near 1, the client is what was measured.

    @property
    def seconds(self) -> float:
        """From the first request to the last token."""
        return max(stream.arrivals[-1][0] for stream in self.streams)

    def overlap(self) -> tuple[float, float] | None:
        """The period in which every stream was seen decoding, if there was one."""
        begin = max(stream.arrivals[0][0] for stream in self.streams)
        end = min(stream.arrivals[-1][0] for stream in self.streams)
        return (begin, end) if begin < end else None

    def decode(self) -> tuple[float, float]:
        """Tokens a second while every stream is decoding, and their mean place in their answers."""
        overlap = self.overlap()
        assert overlap, "the streams never all ran at once"
        begin, end = overlap

        def received_by(moment: float) -> int:
            return sum(n for stream in self.streams for at, n in stream.arrivals if at <= moment)

        first, last = received_by(begin), received_by(end)
        return (last - first) / (end - begin), (first + last) / 2 / len(self.streams)


def run_load(address: tuple[str, int], requests: Sequence[Request], concurrency: int) -> Load:
    """Sends the requests in order, keeping `concurrency` of them open."""
    replies: list[list[Piece]] = [[] for _ in requests]
    waiting, sent_at = deque(zip(map(_encode, requests), replies)), []
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        began, cpu_began = time.perf_counter(), time.thread_time()
        while waiting or selector.get_map():
            while waiting and len(selector.get_map()) < concurrency:
                message, pieces = waiting.popleft()
                sent_at.append(time.perf_counter() - began)
                connection = stack.enter_context(socket.create_connection(address))
                connection.sendall(message)
                selector.register(connection, selectors.EVENT_READ, (connection, pieces))
            ready = selector.select(DEADLINE_SECONDS)
            assert ready, "the server went silent"
            for key, _ in ready:
                connection, pieces = key.data
                if data := connection.recv(1 << 16):
                    pieces.append((time.perf_counter() - began, data))
                else:
                    selector.unregister(connection)
        cpu_share = (time.thread_time() - cpu_began) / (time.perf_counter() - began)
    return Load(list(map(_parse, requests, sent_at, replies)), cpu_share)


def _encode(request: Request) -> bytes:
    fields = {
        "prompt": request.prompt,
        "max_tokens": request.answer_tokens,
        **({"temperature": 1, "top_p": request.top_p} if request.top_p else {"temperature": 0}),
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        # They are for counting tokens. The prompt's would come too, and delay a lone one.
        "return_token_ids": request.answer_tokens > 1,
    }
    body = json.dumps(fields, separators=(",", ":"))
    # A reply in HTTP/1.0 is not chunked, and ends with its connection.
    return f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _count_tokens(choice: dict[str, Any]) -> int:
    """Without ids, the answer is one token, which comes with the end."""
    return len(choice["token_ids"]) if "token_ids" in choice else int(bool(choice["finish_reason"]))


def _parse(request: Request, sent_at: float, pieces: list[Piece]) -> Stream:
    reply = b"".join(data for _, data in pieces)
    assert reply.split(maxsplit=2)[1:2] == [b"200"], reply[:1000]
    arrivals, usage, rest = [], None, b""
    for at, data in pieces:
        *lines, rest = (rest + data).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            assert "error" not in event, event
            usage = event.get("usage")
            if count := sum(map(_count_tokens, event["choices"])):
                arrivals.append((at, count))
    assert usage and sum(count for _, count in arrivals) == request.answer_tokens, reply[-1000:]
    return Stream(sent_at, arrivals, usage["prompt_tokens_details"]["cached_tokens"])
