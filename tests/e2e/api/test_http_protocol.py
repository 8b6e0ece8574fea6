"""HTTP itself: framing, limits, and clients that are slow or leave."""

import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.e2e.raw_http import BULKY_STREAM, COMPLETIONS, RawConnection, chunked, head, post
from tests.e2e.server import KIB, MIB, wait_for

LIMIT = 4 * MIB
HEALTH = head("GET", "/health")
CHUNKED = "Transfer-Encoding: chunked"
SMALL = {"prompt": "a", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
LARGE = {**SMALL, "max_tokens": 100, "logprobs": 20}


def test_pipelined_requests_are_answered_in_order(tiny_server):
    requests = [post(COMPLETIONS, LARGE), HEALTH, post(COMPLETIONS, b"{"), head("GET", "/nowhere")]
    with RawConnection(tiny_server, b"".join(requests * 20)) as connection:
        assert [connection.read().status for _ in range(80)] == [200, 200, 400, 404] * 20


def test_a_small_reply_has_a_length_and_a_large_one_comes_in_small_chunks(tiny_server):
    with RawConnection(tiny_server, post(COMPLETIONS, SMALL) + post(COMPLETIONS, LARGE)) as client:
        small = client.read()
        assert int(small.headers["Content-Length"]) == len(small.body)
        assert client.read_head().headers["Content-Length"] is None
        chunks = list(client.chunks())
    assert len(chunks) > 10 and max(map(len, chunks)) < 5000
    assert json.loads(b"".join(chunks))["usage"]["completion_tokens"] == 100


def test_a_request_may_come_a_byte_at_a_time_and_in_chunks(tiny_server):
    request = head("POST", "/tokenize", CHUNKED) + chunked(b'{"prompt": "ABC"}', 5)
    with RawConnection(tiny_server) as connection:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request + HEALTH:
            connection.send(bytes([byte]))
        assert connection.read().json()["tokens"] == [65, 66, 67]
        assert connection.read().status == 200


@pytest.mark.parametrize("fields", [SMALL, LARGE, {**SMALL, "stream": True}])
def test_http_1_0_gets_no_chunks_and_is_closed(tiny_server, fields):
    with RawConnection(tiny_server, post(COMPLETIONS, fields, version="1.0")) as connection:
        reply = connection.read()
        assert connection.is_closed()
    assert reply.headers["Transfer-Encoding"] is None
    assert (reply.events()[-1] if "stream" in fields else reply.json())["choices"]


def test_the_connection_header_is_followed(tiny_server):
    keep = head("GET", "/health", "Connection: keep-alive", version="1.0")
    with RawConnection(tiny_server, keep + head("GET", "/ready", "Connection: close")) as client:
        assert [client.read().headers["Connection"] for _ in range(2)] == ["keep-alive", "close"]
        assert client.is_closed()


def test_head_gets_no_body(tiny_server):
    with RawConnection(tiny_server, head("HEAD", "/metrics") + HEALTH) as connection:
        assert connection.read_head().status == 200
        assert connection.read().json() == {"state": "serving"}


def test_expect_gets_continue_only_if_the_body_is_welcome(tiny_server):
    body = json.dumps(SMALL).encode()
    with RawConnection(tiny_server) as connection:
        expect = ("POST", COMPLETIONS, "Expect: 100-continue")
        connection.send(head(*expect, f"Content-Length: {len(body)}"))
        assert connection.read_head().status == 100
        connection.send(body)
        assert connection.read().status == 200
        connection.send(head(*expect, f"Content-Length: {LIMIT + 1}"))
        assert connection.read().status == 413


REFUSED = {
    "unknown path": (post("/v1/embeddings", SMALL), 404),
    "wrong method": (head("GET", COMPLETIONS, "Connection: close"), 405),
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\x00", 400),
    "bad chunk": (head("POST", COMPLETIONS, CHUNKED) + b"zz\r\n", 400),
    "two lengths": (post(COMPLETIONS, SMALL, CHUNKED), 400),
    "long header": (head("GET", "/health", "A: " + "a" * MIB), 431),
    "gzip": (post(COMPLETIONS, gzip.compress(b" " * MIB), "Content-Encoding: gzip"), 415),
    "too large": (post(COMPLETIONS, b" " * (LIMIT + 1)), 413),
    "too many chunks": (head("POST", COMPLETIONS, CHUNKED) + chunked(b" " * 2 * LIMIT, 9999), 413),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_reaches_a_client_that_sends_everything_first(tiny_server, name):
    request, status = REFUSED[name]
    with RawConnection(tiny_server, request) as connection:
        reply = connection.read()
        assert connection.is_closed()
        tiny_server.wait_until_idle()
    assert (reply.status, reply.json()["error"]["type"]) == (status, "invalid_request_error")
    assert reply.headers["Allow"] == ("POST" if status == 405 else None)


def test_a_request_id_cannot_add_a_header(tiny_server):
    reply = tiny_server.post(COMPLETIONS, SMALL | {"request_id": "a\r\nInjected: yes"})
    assert (reply.status, reply.headers["Injected"]) == (200, None)


@contextmanager
def uploading(connections):
    """Keeps their bodies coming, as a sender that pauses loses its room to one that waits."""
    done = threading.Event()

    def send():
        while not done.wait(0.1):
            for connection in connections:
                connection.send(b" " * 24 * KIB)

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            yield
        finally:
            done.set()
        sending.result()


def test_a_body_waits_unread_for_room_and_gives_up_its_place_by_leaving(serve):
    server = serve()
    largest = head("POST", COMPLETIONS, "Expect: 100-continue", f"Content-Length: {LIMIT}")
    with ExitStack() as stack:

        def ask(data):
            return stack.enter_context(RawConnection(server, data))

        holders = [ask(largest) for _ in range(3)]
        assert [holder.read_head().status for holder in holders] == [100] * 3
        with uploading(holders):
            leaver, stayer = ask(largest + b" " * 9000), ask(largest)
            assert server.post(COMPLETIONS, SMALL).status == 200
            server.wait_for_status(lambda status: status["request_memory"]["used"] == 3 * LIMIT)

            # Only the sending side, so that the server's closing can be seen.
            leaver.socket.shutdown(socket.SHUT_WR)
            with pytest.raises(ConnectionResetError):
                leaver.is_closed()
        holders[0].close()
        assert stayer.read_head().status == 100
    server.wait_until_idle()


def test_slow_senders_and_readers_time_out_but_an_idle_client_does_not(serve):
    server = serve("--stall-timeout", 1)
    with (
        RawConnection(server, HEALTH) as idle,
        RawConnection(server) as silent,
        RawConnection(server, HEALTH[:-2]) as in_head,
        RawConnection(server, post(COMPLETIONS, SMALL)[:-1]) as in_body,
        RawConnection(server, post(COMPLETIONS, BULKY_STREAM), small_buffer=True) as reader,
    ):
        assert idle.read().status == reader.read_head().status == 200
        assert [in_head.read().status, in_body.read().status] == [408, 408]
        assert silent.is_closed()
        server.wait_until_clean()
        with pytest.raises(ConnectionResetError):
            list(reader.chunks())
        idle.send(HEALTH)
        assert idle.read().status == 200
    assert server.metrics()("requests_rejected_total", reason="timeout") == 1


def test_a_reader_that_pauses_holds_up_only_itself_and_misses_nothing(tiny_server):
    whole = tiny_server.post(COMPLETIONS, BULKY_STREAM | {"stream": False}).json()
    with RawConnection(tiny_server, post(COMPLETIONS, BULKY_STREAM), small_buffer=True) as reader:
        tiny_server.wait_until_paused(1)
        assert tiny_server.post(COMPLETIONS, SMALL).status == 200
        text = "".join(event["choices"][0]["text"] for event in reader.read().events())
    assert text == whole["choices"][0]["text"]


def test_at_the_cap_the_longest_idle_connection_makes_way(serve):
    server = serve("--max-http-connections", 8)
    with ExitStack() as stack:
        connections = []
        for _ in range(9):
            connections.append(stack.enter_context(RawConnection(server, HEALTH)))
            assert connections[-1].read().status == 200
        assert connections[0].is_closed()
        connections[1].send(HEALTH)
        assert connections[1].read().status == 200


def test_requests_cannot_take_the_connections_that_probes_need(serve):
    server = serve("--max-http-connections", 8)
    with ExitStack() as stack, server.frozen():
        statuses = []
        for _ in range(10):
            connection = RawConnection(server, post(COMPLETIONS, SMALL | {"stream": True}))
            statuses.append(stack.enter_context(connection).read_head().status)
        assert statuses == [200] * 6 + [429] * 4
        assert server.get("/health").status == 200


def test_stopping_ends_a_stream_with_an_error_event_and_a_whole_reply_with_503(serve):
    server = serve()
    endless = {**SMALL, "max_tokens": 2000, "n": 128}
    with (
        RawConnection(server, post(COMPLETIONS, endless | {"stream": True})) as stream,
        RawConnection(server, post(COMPLETIONS, endless)) as whole,
    ):
        wait_for(lambda: sum(server.status()["requests"].values()) == 2, "both requests")
        server.process.terminate()
        assert stream.read().events()[-1]["error"]["type"] == "server_error"
        assert whole.read().status == 503
