"""HTTP at its limits, with memory as the kernel counts it."""

import gzip
import json
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.e2e.bystander import Bystander
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.raw_http import CHAT, COMPLETIONS, RawConnection, chunked, head, post
from tests.e2e.server import KIB, MIB

pytestmark = pytest.mark.long

LIMIT = 4 * MIB


@pytest.fixture(scope="module", autouse=True)
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


def scheduler_bytes(server, name):
    return server.memory_by_process(name)[0]


def test_1000_streams_finish_and_health_does_not_wait_for_them(serve):
    server = serve("--kv-cache-tokens", 32768)
    request = {"max_tokens": 64, "ignore_eos": True, "stream": True, "return_token_ids": True}
    with ExitStack() as stack:
        with server.frozen():
            streams = [
                stack.enter_context(
                    RawConnection(server, post(COMPLETIONS, request | {"prompt": f"number {n}"}))
                )
                for n in range(1000)
            ]
            server.wait_for_requests(1000)
            # No stream can end yet, so a probe that waited for one would never be answered.
            assert server.get("/health").json() == {"state": "serving"}
        for index, stream in enumerate(streams):
            if index % 50 == 0:
                assert server.get("/health").status == 200
            parts = [event["choices"][0] for event in stream.read().events()]
            assert sum(len(part["token_ids"]) for part in parts) == 64
            assert parts[-1]["finish_reason"] == "length"
    server.wait_until_idle()
    server.assert_within_plan()


def padded(start, unit, end):
    """A body of exactly the largest size."""
    return (start + unit * ((LIMIT - len(start) - len(end)) // len(unit)) + end).ljust(LIMIT)


def largest_requests():
    """With the status of each. The first two are quick to parse, and the others costly."""
    accepted = padded(b'{"prompt": "a", "max_tokens": 1, "user": "', b"x", b'"}')
    message = b'{"messages": [{"role": "user", '
    return [
        (post(COMPLETIONS, accepted), 200),
        (head("POST", COMPLETIONS, "Transfer-Encoding: chunked") + chunked(accepted, 50_000), 200),
        (post(COMPLETIONS, padded(b'{"prompt": [', b"1,", b"1]}")), 400),
        (
            post(COMPLETIONS, padded(b'{"echo": true, "prompt": "', b"a" * 999_999 + b" ", b'"}')),
            400,
        ),
        (post(CHAT, padded(message + b'"content": "', b"word ", b'"}]}')), 400),
        (post(CHAT, padded(message + b'"extra": [', b"[],", b"0]}]}")), 413),
    ]


def refused_requests():
    bomb = gzip.compress(b" " * 64 * MIB)
    return [
        (post(COMPLETIONS, b" " * (LIMIT + 1)), 413),
        (
            head("POST", COMPLETIONS, "Transfer-Encoding: chunked") + chunked(b" " * 5 * MIB, MIB),
            413,
        ),
        (post(COMPLETIONS, bomb, "Content-Encoding: gzip"), 415),
    ]


@pytest.mark.parametrize("make_requests", [largest_requests, refused_requests])
def test_200_large_bodies_on_200_connections(serve, make_requests, record_property):
    server = serve("--stall-timeout", 300)
    requests = make_requests()
    requests = (requests * 2 + requests[:2] * 100)[:200]

    def send(request):
        with RawConnection(server, request) as connection:
            return connection.read().status

    before = scheduler_bytes(server, "VmRSS")
    with Bystander(server), ThreadPoolExecutor(200) as clients:
        statuses = list(clients.map(send, (request for request, _ in requests)))
    assert statuses == [status for _, status in requests]
    record_property("growth_mib", (scheduler_bytes(server, "VmHWM") - before) / MIB)
    server.wait_until_clean()
    server.assert_within_plan()


def test_200_of_the_largest_body_on_one_connection(serve):
    server = serve()
    requests = (largest_requests()[:2] * 100)[:200]
    with Bystander(server), RawConnection(server) as connection, ThreadPoolExecutor(1) as sender:
        sent = sender.map(connection.send, (request for request, _ in requests))
        assert [connection.read().status for _ in requests] == [200] * 200
        list(sent)
    server.wait_until_clean()
    server.assert_within_plan()


# What a connection holds without any charge: an unfinished request line, or a piece that its client
# leaves unread along with the requests that follow it.
UNCHARGED = {
    "head": b"POST /" + b"p" * 8000,
    "reply": head("GET", "/tokenizer_info", "X-Request-Id: " + "i" * 300) * 50,
}


@pytest.mark.parametrize("holding", UNCHARGED)
def test_a_connection_takes_no_more_than_its_planned_10_kib(serve, holding, record_property):
    server = serve("--stall-timeout", 300, "--chat-template", "{{ messages }}" + "\x01" * 30_000)
    before = scheduler_bytes(server, "VmRSS")
    with ExitStack() as stack:
        for _ in range(2000):
            stack.enter_context(RawConnection(server, UNCHARGED[holding], small_buffer=True))
        # Connections take turns, so by the last of these the others have gone as far as they can.
        with RawConnection(server, head("GET", "/health") * 400) as probe:
            assert all(probe.read().status == 200 for _ in range(400))
        each = (scheduler_bytes(server, "VmRSS") - before) / 2000
    record_property("bytes_per_connection", each)
    assert 2 * KIB < each <= 10 * KIB


def test_a_reply_with_9000_by_20_prompt_logprobs_is_never_held_whole(serve, record_property):
    server = serve("--kv-cache-tokens", 9216, model=TinyModel(context=9216))
    request = {"prompt": random_tokens(9000, seed=1), "max_tokens": 0, "prompt_logprobs": 20}
    before = scheduler_bytes(server, "VmRSS")
    reply = server.post(COMPLETIONS, request)
    growth = scheduler_bytes(server, "VmHWM") - before
    record_property("reply_and_growth_mib", (len(reply.body) / MIB, growth / MIB))
    assert growth < len(reply.body) / 2
    _, *scored = json.loads(reply.body)["choices"][0]["prompt_logprobs"]
    assert [int(next(iter(entries))) for entries in scored] == request["prompt"][1:]
    assert all(len(entries) in (20, 21) for entries in scored)
