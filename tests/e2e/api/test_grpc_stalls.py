"""A gRPC client that stalls, idles or abuses HTTP/2 costs the other clients nothing."""

import itertools
import time
from contextlib import ExitStack

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e import raw_http
from tests.e2e.bystander import Bystander
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import BULKY, GREEDY, Client, collect, generate_request, pb
from tests.e2e.models import random_tokens
from tests.e2e.raw_grpc import (
    CONTINUATION,
    DATA,
    END_STREAM,
    HEADERS,
    PADDED,
    PRIORITY,
    RawConnection,
    frame,
    framed,
)
from tests.e2e.server import KIB, MIB, Server, is_idle, wait_for

GENERATE = "/cistern.v1.InferenceService/Generate"
TOKENIZE = "/cistern.v1.InferenceService/Tokenize"
PATIENT = ("--stall-timeout", 2 * int(DEADLINE_SECONDS))
SMALL = ("--threads", 1, "--kv-cache-tokens", 2048)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module", params=["clear", "tls"])
def patient(request, build_dir, tiny_model_dir, secrets):
    """No timeout helps it. Each test leaves its peak memory near where it was."""
    flags, options = (*SMALL, *PATIENT), {}
    if request.param == "tls":
        flags, options = (*flags, *secrets.tls_flags), {"credentials": secrets.over_tls}
    with Server(build_dir, tiny_model_dir, *flags, **options) as server:
        yield server


def connect(server, **options):
    return RawConnection(server.grpc_address, tls=server.credentials.tls, **options)


def endless_header(connection):
    """One value that claims to be a gigabyte."""
    yield frame(HEADERS, 0, 1, b"\0\1k\x7f\x80\x80\x80\x80\x04")
    yield from itertools.repeat(frame(CONTINUATION, 0, 1, b"x" * 16 * KIB), 2000)


def endless_empty_frames(connection):
    yield frame(HEADERS, 0, 1, b"\0\1k\1v")
    yield from itertools.repeat(frame(CONTINUATION, 0, 1) * 2000, 200)


def message_between(filler):
    def pieces(connection):
        stream = connection.open(GENERATE)
        for byte in framed(bytes(MIB))[:4000]:
            yield frame(DATA, 0, stream, bytes([byte])) + filler

    return pieces


@pytest.mark.parametrize(
    "abuse",
    [
        endless_header,
        endless_empty_frames,
        message_between(frame(0x42, 0, 0, bytes(4 * KIB))),
        message_between(frame(PRIORITY, 0, 1, bytes(5)) * 300),
    ],
    ids=["endless header", "empty continuations", "unknown frames", "priority frames"],
)
def test_abuse_of_http2_closes_that_connection_alone(patient, abuse, record_property):
    with Bystander(patient):
        before = patient.memory_by_process("VmHWM")[0]
        for _ in range(3):
            with connect(patient) as connection:
                assert connection.is_closed_by(abuse(connection))
    growth = patient.memory_by_process("VmHWM")[0] - before
    record_property("growth_kib", growth // KIB)
    assert growth < MIB
    patient.wait_until_idle()


def test_oversized_message_is_refused_from_its_first_five_bytes(patient):
    with connect(patient) as connection:
        stream = connection.open(GENERATE)
        connection.send(stream, framed(bytes(16 * MIB))[:5])
        assert b"larger than 4194304 bytes" in connection.ending(stream)


def test_header_that_cannot_be_parsed_leaves_no_line_in_the_log(patient):
    with connect(patient) as connection:
        connection.ending(connection.open(TOKENIZE, te="a stranger's words"))
    assert patient.client.tokenize("a") == [97]
    assert "a stranger's words" not in patient.log()


def test_padded_and_split_frames_are_understood(patient):
    message = framed(pb.TokenizeRequest(text="\1" * 3000).SerializeToString())
    with connect(patient) as connection:
        stream = connection.open(TOKENIZE, split=True)
        pieces = [message[start : start + 100] for start in range(0, len(message), 100)]
        frames = [frame(DATA, PADDED, stream, b"\7" + piece + bytes(7)) for piece in pieces]
        assert not connection.is_closed_by([*frames, frame(DATA, END_STREAM, stream)])
        connection.ending(stream)
        (reply,) = connection.messages(stream)
        assert pb.TokenizeResponse.FromString(reply).token_ids == [1] * 3000


def test_client_may_use_the_default_window_before_it_has_read_the_settings(patient, stack):
    """The second call's early bytes lie ahead of the rest of the first's. No connection may have
    to wait for another, as they finish in the opposite order."""
    message = framed(pb.TokenizeRequest(text="\1" * 100_000).SerializeToString())
    connections = [stack.enter_context(connect(patient)) for _ in range(12)]
    for connection in connections:
        for stream in [connection.open(TOKENIZE) for _ in range(2)]:
            connection.send(stream, message[:30_000], early=True)
        assert connection.num_ended() == 0
    for connection in reversed(connections):
        for stream in (1, 3):
            connection.send(stream, message[30_000:], end=True)
            connection.ending(stream)
            (reply,) = connection.messages(stream)
            assert pb.TokenizeResponse.FromString(reply).token_ids == [1] * 100_000


def test_client_has_some_window_left_to_end_its_call(patient):
    """nghttp2 and Go hold back even an empty frame while a stream's window is zero."""
    request = generate_request("abc", max_tokens=1, request_id="end").SerializeToString()
    with connect(patient) as connection, patient.frozen():
        stream = connection.open(GENERATE)
        connection.send(stream, framed(request * 1000))
        patient.wait_for_requests(1)
        connection.num_ended()
        assert connection.window(stream) > 0
    patient.wait_until_idle()


def test_flood_of_calls_that_are_reset_at_once_takes_no_memory(patient):
    with Bystander(patient), connect(patient) as connection:
        before = patient.memory_by_process("VmHWM")[0]
        for _ in range(3000):
            connection.cancel(connection.open(GENERATE))
        connection.num_ended()
    assert patient.memory_by_process("VmHWM")[0] - before < 4 * MIB


def test_uploads_that_stall_at_once_hold_no_room_and_need_not_be_cut(patient, stack):
    connections = [stack.enter_context(connect(patient)) for _ in range(6)]
    for connection in connections:
        connection.send(connection.open(GENERATE), framed(bytes(4 * MIB))[:6])
    assert len(patient.client.generate("abc", max_tokens=1, **GREEDY).tokens) == 1
    assert len(patient.client.tokenize("\1" * 100_000)) == 100_000
    assert [connection.num_ended() for connection in connections] == [0] * 6
    patient.wait_until_idle()


def test_small_call_passes_stalled_uploads_of_every_size(serve, stack):
    """The calls end before most of the large ones have even had their turn."""
    server = serve(*PATIENT)
    connections = [stack.enter_context(connect(server)) for _ in range(100)]
    for size in (4 * MIB, MIB, 64 * KIB, 64 * KIB, 8 * KIB):
        start = framed(bytes(size))[: connections[0].server_window]
        for connection in connections:
            connection.send(connection.open(GENERATE), start)
    assert len(server.client.generate("abc", max_tokens=1, **GREEDY).tokens) == 1
    assert server.post("/tokenize", {"prompt": "a"}).status == 200
    assert sum(connection.has_ended(1) for connection in connections) < 50


def test_stalled_uploads_give_up_their_places_for_calls(serve):
    server = serve(*PATIENT, "--max-grpc-calls", 1)
    with connect(server) as connection:
        connection.send(connection.open(GENERATE), b"\0")
        assert connection.num_ended() == 0
        call = server.client.channel.unary_unary(TOKENIZE)
        message = pb.TokenizeRequest(text="a").SerializeToString()
        wait_for(lambda: not call.future(message).exception(), "a place", 20)
        assert b"too slowly" in connection.ending(1)


def test_longest_idle_connection_gives_way_and_a_busy_one_never(serve, stack):
    server = serve(*PATIENT, "--max-grpc-connections", 4)
    expected = server.client.generate("abc", max_tokens=2, **GREEDY)
    server.wait_until_idle()
    with server.frozen():
        held = server.client.start("abc", max_tokens=2, **GREEDY)
        server.wait_for_requests(1)
        idle = [stack.enter_context(connect(server)) for _ in range(3)]
        idle[0].settle()  # A connection is spared while it has bytes on their way.
        with Client(server.grpc_address) as client:
            health = health_pb2_grpc.HealthStub(client.channel)
            health.Check(health_pb2.HealthCheckRequest(), timeout=DEADLINE_SECONDS)
        assert [connection.is_closed_by([]) for connection in idle] == [True, False, False]
    assert collect(held) == [expected]


def test_health_watches_do_not_shut_out_a_health_check(serve, stack):
    server = serve(*PATIENT, "--max-grpc-connections", 2)
    for connection in [stack.enter_context(connect(server)) for _ in range(2)]:
        for _ in range(17):
            connection.send(connection.open("/grpc.health.v1.Health/Watch"), framed(b""), end=True)
        connection.num_ended()
    check = server.client.channel.unary_unary("/grpc.health.v1.Health/Check")
    wait_for(lambda: not check.future(b"").exception(), "a health check", 20)


def test_reader_that_is_slow_but_never_stops_is_served_to_the_end(serve):
    """As a client library does, it takes a window at once and then is silent while it reads."""
    server = serve("--stall-timeout", 0.5)
    # The prompt's logprobs fill the window at once, however slowly the tokens come.
    prompt, fields = random_tokens(500, seed=1), {**BULKY, "prompt_logprobs": {"top": 20}}
    request = generate_request(prompt, **fields).SerializeToString()
    with connect(server, window=64 * KIB) as connection:
        stream = connection.open(GENERATE)
        connection.send(stream, framed(request), end=True)
        connection.receive(stream, 64 * KIB)
        time.sleep(1.5)
        connection.widen(stream, 1 << 20)
        connection.ending(stream)
        parts = map(pb.GenerateResponse.FromString, connection.messages(stream))
        assert collect(parts) == [server.client.generate(prompt, **fields)]


def test_one_long_reply_may_take_many_timeouts_to_read(serve):
    server = serve("--stall-timeout", 0.5)
    with connect(server, window=16 * KIB) as connection:
        stream = connection.open(TOKENIZE)
        request = pb.TokenizeRequest(text="\1" * 100_000).SerializeToString()
        connection.send(stream, framed(request), end=True)
        for num_windows in range(1, 8):
            connection.receive(stream, num_windows * 16 * KIB)
            time.sleep(0.25)
            connection.widen(stream, 16 * KIB)
        connection.ending(stream)
        (reply,) = connection.messages(stream)
        assert pb.TokenizeResponse.FromString(reply).token_ids == [1] * 100_000


def test_client_whose_network_is_lost_does_not_get_a_slow_readers_time(serve):
    server = serve("--stall-timeout", 1)
    with connect(server) as connection:
        request = pb.TokenizeRequest(text="\1" * 300_000).SerializeToString()
        stream = connection.open(TOKENIZE)
        connection.send(stream, framed(request), end=True)
        connection.ending(stream)  # That has earned it 64 timeouts.
        with server.frozen():
            request = generate_request("abc", **{**BULKY, "n": 4}).SerializeToString()
            connection.send(connection.open(GENERATE), framed(request), end=True)
            server.wait_for_requests(1)
            connection.drop_all_packets()
        wait_for(lambda: is_idle(server.status()), "the call to be dropped", 40)


def test_message_that_came_in_time_is_served_after_the_server_was_suspended(serve):
    server = serve("--stall-timeout", 2)
    message = framed(pb.TokenizeRequest(text="\1" * 3000).SerializeToString())
    with connect(server) as connection:
        streams = [connection.open(TOKENIZE) for _ in range(20)]
        assert connection.num_ended() == 0
        with server.unresponsive():
            for stream in streams[1:]:
                connection.send(stream, message, end=True)
            time.sleep(3)
        connection.send(streams[0], message, end=True)  # The suspension was not its time.
        for stream in streams:
            connection.ending(stream)
            (reply,) = connection.messages(stream)
            assert pb.TokenizeResponse.FromString(reply).token_ids == [1] * 3000


def test_dead_worker_comes_back_while_clients_hold_all_the_descriptors_they_can(serve, stack):
    server = serve(*PATIENT, launcher=["prlimit", "--nofile=256"])
    epoch = server.status()["epoch"]
    for _ in range(100):
        stack.enter_context(connect(server))
    for _ in range(300):
        stack.enter_context(raw_http.RawConnection(server))
    server.workers()[0].kill()
    server.wait_for_epoch(epoch)
    with Client(server.grpc_address) as client:
        assert len(client.generate("abc", max_tokens=2, **GREEDY).tokens) == 2
    assert "open files (ulimit -Hn) is 256" in server.log() + server.output()
