"""Which slow clients the server waits for, and which it gives up on."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.e2e.models import random_tokens
from tests.e2e.raw_http import BULKY_STREAM, COMPLETIONS, RawConnection, chunked, head, post
from tests.e2e.server import KIB, MIB, Server, wait_for

TIMEOUT = 1.0
SMALL = {"prompt": "a", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
CHUNKED = head("POST", COMPLETIONS, "Transfer-Encoding: chunked")


@pytest.fixture(scope="module")
def server(build_dir, tiny_model_dir):
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, "--stall-timeout", TIMEOUT)
    with Server(build_dir, tiny_model_dir, *flags) as server:
        yield server


def read_to_end(connection):
    with connection.socket.makefile("rb") as rest:
        return rest.read()


def let_catch_up(server):
    """By the second answer the server's one I/O thread has seen all that came before the first."""
    assert [server.get("/health").status for _ in range(2)] == [200, 200]


def test_a_slow_reader_that_never_stops_is_served_to_the_end(server):
    """One sips, which its kernel hides. The other gulps, as libraries do, and then is silent."""
    request = post(COMPLETIONS, BULKY_STREAM, version="1.0")
    with RawConnection(server, request) as sips, RawConnection(server, request) as gulps:
        sipped, gulped = b"", b""
        while len(gulped) < 64 * KIB:
            gulped += gulps.socket.recv(64 * KIB)
        for _ in range(40):
            sipped += sips.socket.recv(KIB)
            time.sleep(TIMEOUT / 10)
        # Both at once, so that neither runs out of time while the other's tokens are generated.
        with ThreadPoolExecutor(2) as readers:
            rests = list(readers.map(read_to_end, (sips, gulps)))
    for data in (sipped + rests[0], gulped + rests[1]):
        assert data.endswith(b"data: [DONE]\n\n") and b'"finish_reason":"length"' in data


def test_a_reader_that_stops_is_cut_off_and_logged_as_that(server):
    with RawConnection(server, post(COMPLETIONS, BULKY_STREAM, "X-Request-Id: gone")) as reader:

        def lines():
            return [line for line in server.log().splitlines() if "gone" in line]

        wait_for(lambda: any("request ended" in line for line in lines()), "the request's end")
        with pytest.raises(ConnectionResetError):
            reader.read()
    cut, ended = lines()
    assert "stopped reading" in cut and "--stall-timeout" in cut
    assert "outcome=stalled" in ended
    server.wait_until_clean()


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_slow_sender_that_never_stops_is_served(server, in_chunks):
    body = json.dumps(SMALL).encode().ljust(100 * KIB)
    request = CHUNKED + chunked(body, 3000) if in_chunks else post(COMPLETIONS, body)
    with RawConnection(server) as connection:
        for start in range(0, len(request), 4 * KIB):
            connection.send(request[start : start + 4 * KIB])
            time.sleep(TIMEOUT / 10)
        assert connection.read().status == 200


def test_time_in_which_the_server_was_suspended_is_not_held_against_clients(serve):
    server = serve("--stall-timeout", 2 * TIMEOUT)
    request = post(COMPLETIONS, SMALL)
    # The first event alone fills the buffers, so the reader's time starts when that event begins.
    bulky = BULKY_STREAM | {"prompt": random_tokens(800, seed=1), "echo": True, "max_tokens": 100}
    with ExitStack() as stack:
        reader = RawConnection(server, post(COMPLETIONS, bulky), small_buffer=True)
        stack.enter_context(reader)
        # Reading it would earn more time.
        wait_for(lambda: b"data: " in reader.socket.recv(KIB, socket.MSG_PEEK), "the first event")
        cuts = [0, 10, len(request) - 1]
        senders = [stack.enter_context(RawConnection(server, request[:cut])) for cut in cuts]
        let_catch_up(server)
        with server.unresponsive():
            for sender, cut in zip(senders, cuts):
                sender.send(request[cut:])
            time.sleep(3 * TIMEOUT)
        assert reader.read().events()[-1]["choices"][0]["finish_reason"] == "length"
        assert [sender.read().status for sender in senders] == [200] * 3


@pytest.fixture(scope="module")
def patient(build_dir, tiny_model_dir):
    """Its timeout is longer than a test waits, so no test can pass by waiting for it."""
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, "--stall-timeout", 3600)
    with Server(build_dir, tiny_model_dir, *flags) as server:
        yield server


def status_within_a_while(server, request):
    with RawConnection(server) as connection:
        connection.socket.settimeout(30)
        connection.send(request)
        return connection.read().status


def test_uploads_that_stall_after_a_byte_hold_no_memory_and_delay_nobody(patient):
    body = json.dumps(SMALL).encode()
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(RawConnection(patient, CHUNKED + b"1\r\n \r\n")) for _ in range(6)
        ]
        assert status_within_a_while(patient, CHUNKED + chunked(body, 9)) == 200
        patient.wait_until_idle()
        for connection in stalled:
            connection.send(chunked(body, 9))
            assert connection.read().status == 200


def test_an_upload_that_stalls_later_gives_its_room_to_one_that_waits(patient):
    large = post(COMPLETIONS, json.dumps(SMALL).encode().ljust(4 * MIB))
    with ExitStack() as stack:
        stalled = [stack.enter_context(RawConnection(patient, large[: 8 * KIB])) for _ in range(3)]
        patient.wait_for_status(lambda status: status["request_memory"]["used"] == 12 * MIB)
        assert status_within_a_while(patient, large) == 200
        statuses = []
        for connection in stalled:
            connection.send(large[8 * KIB :])
            statuses.append(connection.read().status)
        assert 408 in statuses and set(statuses) <= {200, 408}


def test_a_small_chunked_body_does_not_wait_for_a_large_uploads_room(patient):
    large = post(COMPLETIONS, json.dumps(SMALL).encode().ljust(4 * MIB))
    small = CHUNKED + chunked(json.dumps(SMALL).encode().rjust(60 * KIB), 5000)
    with ExitStack() as stack:
        stalled = [stack.enter_context(RawConnection(patient, large[: 8 * KIB])) for _ in range(3)]
        patient.wait_for_status(lambda status: status["request_memory"]["used"] == 12 * MIB)
        assert [status_within_a_while(patient, small) for _ in range(20)] == [200] * 20
        for connection in stalled:
            connection.send(large[8 * KIB :])
            assert connection.read().status == 200, "it had to give way"


def test_chunked_bodies_that_cannot_be_read_ahead_wait_for_room(patient):
    request = CHUNKED + chunked(json.dumps(SMALL).encode().rjust(60 * KIB), 5000)
    with ExitStack() as stack:
        senders = [stack.enter_context(RawConnection(patient, request[:-5])) for _ in range(20)]
        patient.wait_for_status(lambda status: status["request_memory"]["used"] > 12 * MIB)
        for connection in senders:
            connection.send(request[-5:])
        statuses = [connection.read().status for connection in senders]
        assert 200 in statuses and set(statuses) <= {200, 408}


def test_stalled_uploads_give_up_their_connections_when_none_is_left(serve):
    server = serve("--max-http-connections", 8, "--stall-timeout", 60)
    with ExitStack() as stack:
        oldest = stack.enter_context(RawConnection(server, CHUNKED))
        let_catch_up(server)  # Otherwise it might read another first, and that one would give way.
        for _ in range(5):
            stack.enter_context(RawConnection(server, CHUNKED))
        oldest.socket.settimeout(30)
        assert oldest.read().status == 408
        assert server.post(COMPLETIONS, SMALL).status == 200
