"""No TLS traffic takes the server past its plan."""

import resource
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

from tests.e2e import raw_grpc
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.raw_http import RawConnection, head
from tests.e2e.server import KIB, MIB

NUM_HTTP, NUM_GRPC = 512, 128
LIMITS = ("--max-http-connections", NUM_HTTP + 1, "--max-grpc-connections", NUM_GRPC + 1)
LIMITS += ("--max-grpc-calls", 5 * NUM_GRPC, "--max-request-bytes", "64KiB")


@pytest.fixture(scope="module", autouse=True)
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


class Watched:
    """A server with mutual TLS, and what its scheduler has grown by."""

    def __init__(self, serve, secrets):
        flags = (*secrets.mutual_flags, *LIMITS, "--stall-timeout", 2 * int(DEADLINE_SECONDS))
        flags += ("--chat-template", "{{ messages }}" + "\x01" * 30_000)
        self.server = serve(*flags, credentials=secrets.certified)
        self.server.wait_until_clean()
        self.before = self.server.memory_by_process("VmRSS")[0]

    def growth(self):
        # Connections take turns, so by the last of these the others have gone as far as they can.
        with RawConnection(self.server, head("GET", "/health") * 200) as probe:
            assert all(probe.read().status == 200 for _ in range(200))
        return self.server.memory_by_process("VmHWM")[0] - self.before

    def assert_within_plan(self):
        parts = self.server.plan["host"]["parts"]
        planned = parts["tls"] + parts["http_connections"] + parts["grpc_connections"]
        assert self.server.memory_by_process("VmHWM")[0] - self.before <= planned


@pytest.fixture
def watched(serve, secrets):
    return Watched(serve, secrets)


def test_every_connection_and_call_at_its_worst_is_served_within_the_plan(watched, record_property):
    server = watched.server
    unread = head("GET", "/tokenizer_info", "X-Request-Id: " + "i" * 300) * 40
    metadata = {f"key{index}": "x" * 80 for index in range(32)}
    start = raw_grpc.framed(bytes(64 * KIB))
    with ExitStack() as stack:
        for _ in range(NUM_HTTP - 1):
            stack.enter_context(RawConnection(server, unread, small_buffer=True))
        after_http = watched.growth()
        connections = [
            stack.enter_context(
                raw_grpc.RawConnection(server.grpc_address, tls=server.credentials.tls)
            )
            for _ in range(NUM_GRPC)
        ]
        after_grpc = watched.growth()
        for connection in connections * 5:
            stream = connection.open("/cistern.v1.InferenceService/Generate", **metadata)
            connection.send(stream, start[: connection.server_window])
        assert sum(connection.num_ended() for connection in connections) < NUM_GRPC
        after_calls = watched.growth()
    record_property("http_connection_kib", after_http / NUM_HTTP / KIB)
    record_property("grpc_connection_kib", (after_grpc - after_http) / NUM_GRPC / KIB)
    record_property("grpc_call_kib", (after_calls - after_grpc) / (5 * NUM_GRPC) / KIB)
    watched.assert_within_plan()


def first_flight():
    """What a client sends before it has heard from the server."""
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="test")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return sent.read()


def start_of_hello(size):
    return b"\x16\x03\x01\x00\x04\x01" + size.to_bytes(3, "big")


@pytest.mark.parametrize(
    "sent",
    [first_flight(), start_of_hello(24_000), start_of_hello(131_000)],
    ids=["an ordinary hello", "a large one, begun", "the largest, begun"],
)
def test_unfinished_handshakes_fit_the_plan_and_shut_nobody_out(watched, sent, record_property):
    server = watched.server
    host, port = server.grpc_address.split(":")
    waiting = head("POST", "/tokenize", "Content-Length: 2", "Expect: 100-continue")
    with RawConnection(server, waiting) as established, ExitStack() as stack:
        assert established.read_head().status == 100
        for address in [server.http_address] * NUM_HTTP + [(host, int(port))] * NUM_GRPC:
            stack.enter_context(socket.create_connection(address, DEADLINE_SECONDS)).sendall(sent)
        established.send(b"{}" + head("GET", "/health") * 200)
        assert established.read().status == 400
        assert all(established.read().status == 200 for _ in range(200))
        assert server.client.tokenize("a") == [97]
        assert server.get("/health").status == 200
    record_property("growth_mib", watched.growth() / MIB)
    watched.assert_within_plan()
