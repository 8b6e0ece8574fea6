"""No gRPC traffic takes the server past its plan, or shuts other clients out."""

import socket
from contextlib import ExitStack

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.bystander import Bystander
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import (
    BULKY,
    GREEDY,
    SMALL_WINDOW,
    Client,
    collect,
    error_of,
    generate_request,
    pb,
)
from tests.e2e.models import random_tokens
from tests.e2e.raw_grpc import RawConnection, framed
from tests.e2e.server import KIB, MIB, wait_for

pytestmark = pytest.mark.long

GENERATE = "/cistern.v1.InferenceService/Generate"
SCORE = "/cistern.v1.InferenceService/Score"
HEALTH = "/grpc.health.v1.Health/Check"
MAX_MESSAGE_BYTES = 4 * MIB
NUM_READS = 3  # How many of the largest message there is room for.
PATIENT = ("--stall-timeout", 2 * int(DEADLINE_SECONDS))


def padded(request, size):
    """The request, with a field that the server does not know to bring it to exactly `size`."""
    head = request.SerializeToString() + b"\x7a"
    padding = size - len(head) - 4
    varint = [padding >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [padding >> 21]
    return head + bytes(varint) + bytes(padding)


def start_all(clients, path, message, count, **options):
    calls = [client.channel.unary_unary(path) for client in clients]
    return [
        calls[index % len(calls)].future(message, timeout=DEADLINE_SECONDS, **options)
        for index in range(count)
    ]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def watched(serve, record_property):
    """watched(*flags) serves. The scheduler may grow by only the plan's parts for gRPC's own use
    and for the bodies, and by `extra_bytes`: the rest of the plan cannot hide an excess."""
    checks = []

    def start(*flags, extra_bytes=0):
        server = serve(*flags)
        server.client.generate("warm", max_tokens=2)
        planned = server.plan["host"]["parts"]["grpc_connections"] + extra_bytes
        checks.append((server, server.memory_by_process("VmRSS")[0], planned))
        return server

    yield start
    for server, before, planned in checks:
        server.wait_until_clean()
        growth = server.memory_by_process("VmHWM")[0] - before
        record_property("scheduler_growth_mib", round(growth / MIB, 1))
        assert growth <= planned + NUM_READS * MAX_MESSAGE_BYTES
        server.assert_within_plan()


@pytest.mark.parametrize("num_connections", [1, 200])
def test_200_of_the_largest_message_at_once_are_all_served(watched, stack, num_connections):
    server = watched(extra_bytes=2 * MAX_MESSAGE_BYTES)
    clients = [stack.enter_context(Client(server.grpc_address)) for _ in range(num_connections)]
    message = padded(pb.ScoreRequest(text="a short text"), MAX_MESSAGE_BYTES)
    expected = server.client.score("a short text").sum
    with Bystander(server):
        for call in start_all(clients, SCORE, message, 200):
            assert pb.ScoreResponse.FromString(call.result()).sum == expected


@pytest.mark.parametrize(
    ("path", "size", "count", "num_connections"),
    [
        (SCORE, MAX_MESSAGE_BYTES + 1, 200, 1),
        (SCORE, MAX_MESSAGE_BYTES + 1, 200, 200),
        (SCORE, 16 * MIB, 50, 1),
        (SCORE, 16 * MIB, 50, 50),
        (SCORE, 200 * MIB, 3, 3),
        (HEALTH, MAX_MESSAGE_BYTES, 200, 1),
        (HEALTH, MAX_MESSAGE_BYTES, 200, 200),
    ],
)
def test_oversized_messages_are_refused(watched, stack, path, size, count, num_connections):
    server = watched()
    clients = [stack.enter_context(Client(server.grpc_address)) for _ in range(num_connections)]
    with Bystander(server):
        calls = start_all(clients, path, padded(pb.ScoreRequest(), size), count)
        assert {call.code() for call in calls} == {StatusCode.OUT_OF_RANGE}
    assert clients[0].tokenize("a") == [97]


def test_oversized_message_spares_the_other_calls_on_its_connection(watched):
    server = watched()
    with Client(server.grpc_address, SMALL_WINDOW) as client:
        stream = client.start("abc", **BULKY)
        first = next(stream)
        (oversized,) = start_all([client], SCORE, bytes(64 * MIB), 1)
        (largest,) = start_all([client], SCORE, padded(pb.ScoreRequest(text="a"), 4 * MIB), 1)
        assert (oversized.code(), largest.code()) == (StatusCode.OUT_OF_RANGE, StatusCode.OK)
        assert collect([first, *stream]) == [server.client.generate("abc", **BULKY)]


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_messages_are_refused_and_never_inflated(watched, compression):
    server = watched()
    message = padded(pb.ScoreRequest(text="a"), 32 * MIB)
    with Bystander(server):
        calls = start_all([server.client], SCORE, message, 2, compression=compression)
        assert {call.code() for call in calls} == {StatusCode.UNIMPLEMENTED}


def test_1000_open_streams_all_finish_while_health_answers(watched):
    server = watched(*PATIENT, extra_bytes=16 * MIB)
    expected = server.client.generate("abc", max_tokens=8, **GREEDY)
    health = health_pb2_grpc.HealthStub(server.client.channel)
    with server.frozen():
        calls = [server.client.start("abc", max_tokens=8, **GREEDY) for _ in range(1000)]
        server.wait_for_requests(1000)
        status = health.Check(health_pb2.HealthCheckRequest(), timeout=DEADLINE_SECONDS).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    assert all(collect(call) == [expected] for call in calls)


def test_every_call_and_connection_at_its_worst_fits_the_plan(watched, stack):
    """Each has the most metadata, and as much of a message as it may send unread."""
    server = watched(*PATIENT)
    metadata = {f"key{index}": "x" * 80 for index in range(32)}
    connections = [stack.enter_context(RawConnection(server.grpc_address)) for _ in range(255)]
    start = framed(bytes(MAX_MESSAGE_BYTES))
    for connection in connections:
        watch = (framed(b"") + start)[: connection.server_window]
        connection.send(connection.open("/grpc.health.v1.Health/Watch", **metadata), watch)
    for connection in connections[:NUM_READS]:
        connection.send(connection.open(GENERATE, **metadata), start[:-1])
    for connection in connections * 5:
        connection.send(connection.open(GENERATE, **metadata), start[: connection.server_window])
    # None is refused. A few give way, as they hold room that the others wait for, and are replaced.
    for connection in connections:
        for _ in range(connection.num_ended()):
            stream = connection.open(GENERATE, **metadata)
            connection.send(stream, start[: connection.server_window])
    assert sum(connection.num_ended() for connection in connections) < len(connections)
    assert all(b"too slowly" in ending for each in connections for ending in each.endings)
    stack.close()


def test_every_connection_with_its_early_bytes_and_long_metadata_fits_the_plan(watched, stack):
    """Each sends calls until the limit is reached, the first with HTTP/2's default window."""
    server = watched(*PATIENT)
    metadata = {f"key{index}": "x" * 200 for index in range(32)}
    connections = [stack.enter_context(RawConnection(server.grpc_address)) for _ in range(255)]
    start = framed(bytes(MAX_MESSAGE_BYTES))
    for connection in connections:
        connection.send(connection.open(GENERATE, **metadata), start[:65535], early=True)
    for connection in connections * 4:
        connection.send(connection.open(GENERATE, **metadata), start[: connection.server_window])
    assert sum(connection.num_ended() for connection in connections) > len(connections)
    stack.close()


def test_calls_past_the_limit_are_refused_but_admin_calls_are_not(serve):
    server = serve("--max-grpc-calls", 4)
    with server.frozen():
        calls = [server.client.start("abc", max_tokens=2, request_id="held") for _ in range(4)]
        server.wait_for_requests(4)
        assert error_of(server.client.start("abc")).code() == StatusCode.RESOURCE_EXHAUSTED
        assert server.client.abort("held") == 4
    assert {collect(call)[0].finish_reason for call in calls} == {"abort"}
    assert server.metrics()("requests_rejected_total") == 1
    server.wait_until_clean()


def test_too_much_metadata_is_refused(tiny_server):
    for metadata, code in [
        ([("key", "x" * 8100)], StatusCode.RESOURCE_EXHAUSTED),
        ([("key", "x" * 9000)], StatusCode.RESOURCE_EXHAUSTED),
        ([("key", "x" * 30_000)], StatusCode.RESOURCE_EXHAUSTED),
        ([("key", "x")] * 33, StatusCode.OUT_OF_RANGE),
    ]:
        with Client(tiny_server.grpc_address) as client:
            assert start_all([client], HEALTH, b"", 1, metadata=metadata)[0].code() == code
    with RawConnection(tiny_server.grpc_address, acknowledge=False) as connection:
        assert b"metadata" in connection.ending(connection.open(HEALTH, key="x" * 8000))


def test_call_with_a_long_token_is_served_and_counts_as_two(serve):
    server = serve("--max-grpc-calls", 4)
    message = pb.ScoreRequest(text="abc").SerializeToString()
    metadata = [("authorization", "Bearer " + "x" * 7000)]
    with server.frozen():
        calls = start_all([server.client], SCORE, message, 2, metadata=metadata)
        server.wait_for_requests(2)
        assert error_of(server.client.start("abc")).code() == StatusCode.RESOURCE_EXHAUSTED
    assert {call.code() for call in calls} == {StatusCode.OK}
    server.wait_until_clean()


def test_connections_past_the_limit_are_closed_while_all_are_busy(serve):
    server = serve("--max-grpc-connections", 2)

    def connects():
        try:
            with RawConnection(server.grpc_address):
                return True
        except ConnectionError:
            return False

    with Client(server.grpc_address) as first, server.frozen():
        calls = [first.start("abc")]
        with Client(server.grpc_address) as second:
            calls.append(second.start("abc"))
            server.wait_for_requests(2)
            assert not connects()
        wait_for(connects, "a free place")


def test_silent_connection_and_stalled_sender_time_out(serve):
    server = serve("--stall-timeout", 1)
    host, port = server.grpc_address.rsplit(":", 1)
    with (
        socket.create_connection((host, port), DEADLINE_SECONDS) as silent,
        RawConnection(server.grpc_address) as connection,
    ):
        streams = [connection.open(path) for path in (GENERATE, HEALTH)]
        connection.send(streams[0], framed(bytes(MIB))[:-1])
        assert all(b"too slowly" in connection.ending(stream) for stream in streams)
        assert b"grpc-status-details-bin" in connection.ending(streams[0]) + connection.ending(
            streams[1]
        )
        while silent.recv(1024):
            pass
    server.wait_until_clean()


def test_idle_senders_give_way_long_before_the_stall_timeout(serve, stack):
    server = serve(*PATIENT)
    for _ in range(2 * NUM_READS):
        connection = stack.enter_context(RawConnection(server.grpc_address))
        start = framed(bytes(MAX_MESSAGE_BYTES))[: connection.server_window]
        connection.send(connection.open(GENERATE), start)
    server.wait_for_status(lambda now: now["request_memory"]["used"] >= 3 * MAX_MESSAGE_BYTES)
    largest = padded(pb.ScoreRequest(text="abc"), MAX_MESSAGE_BYTES)
    assert start_all([server.client], SCORE, largest, 1)[0].code() == StatusCode.OK


def test_admin_calls_pass_waiting_bodies_and_cancelled_ones_leave_the_queue(serve, stack):
    server = serve(*PATIENT)
    connections = [
        stack.enter_context(RawConnection(server.grpc_address)) for _ in range(NUM_READS)
    ]
    steps = server.status()["steps"]
    for connection in connections:
        connection.send(connection.open(GENERATE), framed(bytes(MAX_MESSAGE_BYTES))[: 64 * KIB])
    with RawConnection(server.grpc_address) as waiting:
        stream = waiting.open(GENERATE)
        waiting.send(stream, framed(bytes(MIB))[: waiting.server_window])
        waiting.cancel(stream)
        waiting.num_ended()
    status = server.client.admin.GetStatus(pb.GetStatusRequest(), timeout=DEADLINE_SECONDS)
    assert status.request_memory.used == NUM_READS * MAX_MESSAGE_BYTES
    for connection in connections:
        connection.cancel(1)
    assert server.wait_until_idle()["steps"] == steps


def test_stalled_readers_time_out(serve):
    server = serve("--stall-timeout", 2)
    score = pb.ScoreRequest(token_ids=random_tokens(500, seed=1), top=20)
    requests = {GENERATE: generate_request("abc", **BULKY), SCORE: score}
    with Bystander(server), RawConnection(server.grpc_address, window=1024) as connection:
        streams = [connection.open(path) for path in requests]
        for stream, request in zip(streams, requests.values()):
            connection.send(stream, framed(request.SerializeToString()), end=True)
        assert all(b"left unread" in connection.ending(stream) for stream in streams)
    server.wait_until_clean()


def test_client_that_stops_reading_its_socket_is_dropped(serve):
    server = serve("--stall-timeout", 2)
    score = pb.ScoreRequest(token_ids=random_tokens(2000, seed=1), top=20)
    with RawConnection(server.grpc_address) as connection:
        with server.frozen():
            for _ in range(8):
                connection.send(connection.open(SCORE), framed(score.SerializeToString()), end=True)
            server.wait_for_requests(8)
        server.wait_until_clean()
