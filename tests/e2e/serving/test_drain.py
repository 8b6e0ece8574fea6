"""What SIGTERM does: to live requests, to slow readers, and in each of the server's states."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client, collect, error_of
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.raw_http import BULKY_STREAM, COMPLETIONS, RawConnection, post
from tests.e2e.server import wait_for

# So long that a server which waited for it would fail its test.
LONG = 10 * int(DEADLINE_SECONDS)
PATIENT = ("--drain-timeout", LONG, "--stall-timeout", LONG)


def begin_drain(server, send=None):
    (send or server.process.terminate)()
    wait_for(lambda: "draining" in server.log(), "the drain to begin")


def assert_exits_by_itself(server):
    assert server.process.wait(DEADLINE_SECONDS) == 0


@pytest.mark.parametrize(
    ("kill", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["TERM to the process", "TERM to its group", "Ctrl-C"],
)
def test_not_ready_at_once_and_live_streams_finish(serve, kill, number):
    server = serve(*PATIENT, "--kv-cache-tokens", POOL_TOKENS, own_group=True)
    expected = undisturbed(server, 4)
    expected_text = server.post(COMPLETIONS, {**BULKY_STREAM, "stream": False}).json()["choices"]
    with RawConnection(server, small_buffer=True) as http, live_streams(server, 4) as choices:
        http.send(post(COMPLETIONS, BULKY_STREAM))
        begun = http.read_head()
        begin_drain(server, lambda: kill(server.process.pid, number))

        ready = server.get("/ready")
        assert (ready.status, ready.json()) == (503, {"state": "draining"})
        assert ready.headers["Connection"] == "close"
        assert server.get("/health").status == 200
        health = health_pb2_grpc.HealthStub(server.client.channel)
        assert health.Check(health_pb2.HealthCheckRequest()).status == 2  # NOT_SERVING
        assert server.status()["epoch"] == 1, "the signal reached the worker"

        for path in (COMPLETIONS, "/tokenize", "/sleep", "/wake_up"):
            assert server.post(path, {"prompt": "a"}).status == 503
        assert error_of(server.client.start("a")).code() == grpc.StatusCode.UNAVAILABLE

        events = http.read_body(begun).events()
        assert "".join(each["choices"][0]["text"] for each in events) == expected_text[0]["text"]
    assert choices == expected
    assert_exits_by_itself(server)


def test_queued_requests_and_whole_replies_finish_too(serve):
    server = serve(*PATIENT, "--max-num-seqs", 1)
    with RawConnection(server) as http:
        with server.queued([("a", {**GREEDY, "max_tokens": 20})] * 3) as calls:
            http.send(post(COMPLETIONS, {"prompt": "b", "max_tokens": 20, "ignore_eos": True}))
            server.wait_for_requests(4)
            begin_drain(server)
        assert http.read().json()["usage"]["completion_tokens"] == 20
        assert_exits_by_itself(server)  # Although the HTTP connection is open, and no call is read.
    assert [len(collect(call)[0].tokens) for call in calls] == [20] * 3


@pytest.mark.parametrize("max_tokens", [15, 900], ids=["in the kernel", "in the server"])
def test_an_ended_request_is_waited_for_until_its_reply_has_been_read(serve, max_tokens):
    server = serve(*PATIENT)
    request = {**BULKY_STREAM, "stream": False, "max_tokens": max_tokens, "n": 2}
    with RawConnection(server, post(COMPLETIONS, request), small_buffer=True) as slow:
        begun = slow.read_head()
        begin_drain(server)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.3)
        assert server.metrics()("server_state", state="draining") == 1
        assert slow.read_body(begun).json()["usage"]["completion_tokens"] == 2 * max_tokens
        assert_exits_by_itself(server)


def test_at_the_timeout_each_request_ends_with_an_error_that_says_so(serve):
    server = serve("--drain-timeout", 0.2)
    with RawConnection(server) as stream, RawConnection(server) as whole:
        with server.queued([("a", {})]) as (call,):
            stream.send(post(COMPLETIONS, {"prompt": "a", "stream": True}))
            whole.send(post(COMPLETIONS, {"prompt": "a"}))
            server.wait_for_requests(3)
            server.process.terminate()
            assert_exits_by_itself(server)
        error, reply = error_of(call), whole.read()
        assert (error.code(), reply.status) == (grpc.StatusCode.UNAVAILABLE, 503)
        bodies = [reply.json(), stream.read().events()[-1]]
    for message in [error.details(), *(body["error"]["message"] for body in bodies)]:
        assert "shutting down" in message and "--drain-timeout of 0.2 seconds" in message


@pytest.mark.parametrize("flag", ["--drain-timeout", "--stall-timeout"])
def test_readers_that_never_read_hold_it_up_only_until_either_timeout(serve, flag):
    timeouts = {"--drain-timeout": LONG, "--stall-timeout": LONG, flag: 0.5}
    server = serve(*(word for pair in timeouts.items() for word in pair))
    with (
        RawConnection(server, post(COMPLETIONS, BULKY_STREAM), small_buffer=True) as http,
        Client(server.grpc_address, SMALL_WINDOW) as client,
    ):
        call = client.start("a", **BULKY)
        next(call)
        http.read_head()
        server.process.terminate()
        assert_exits_by_itself(server)
        assert error_of(call).code() != grpc.StatusCode.OK


def test_a_second_signal_stops_at_once(serve):
    server = serve(*PATIENT)
    with server.queued([("a", {})]) as (call,):
        begin_drain(server)
        time.sleep(0.2)  # Any sooner, it would count as the first one's echo.
        server.process.send_signal(signal.SIGINT)
        assert_exits_by_itself(server)
    assert error_of(call).details() == "the server is shutting down"


def test_a_server_whose_owner_has_ended_does_not_drain(serve):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as owner:
        server = serve(*PATIENT, "--stop-with-pid", owner.pid)
        with server.queued([("a", {})]) as (call,):
            owner.communicate(b"\n")
            assert_exits_by_itself(server)
    assert error_of(call).details() == "the server is shutting down"


@pytest.mark.parametrize("signal_first", [True, False], ids=["in the drain", "just before it"])
def test_streams_finish_although_the_worker_is_lost(serve, signal_first):
    """As when a service manager signals every process of the unit."""
    server = serve(*PATIENT, "--kv-cache-tokens", POOL_TOKENS)
    expected = undisturbed(server, 2)
    with live_streams(server, 2) as choices:
        (worker,) = server.workers()
        for process in [server.process, worker] if signal_first else [worker, server.process]:
            process.terminate()
        server.wait_for_epoch(after=1, state="draining")
    assert choices == expected
    assert_exits_by_itself(server)


def test_a_server_that_is_asleep_exits_at_once(serve):
    server = serve(*PATIENT)
    server.client.sleep()
    server.process.terminate()
    assert_exits_by_itself(server)


def test_a_sleep_that_is_waiting_does_not_reopen_the_door(serve):
    server = serve(*PATIENT)
    with ThreadPoolExecutor(1) as admin:
        with server.queued([("a", {**GREEDY, "max_tokens": 20})]) as (call,):
            admin.submit(server.post, "/sleep")
            wait_for(lambda: server.get("/ready").status == 503, "the sleep to begin")
            begin_drain(server)
            assert server.post("/wake_up").status == 503
        assert len(collect(call)[0].tokens) == 20
        assert_exits_by_itself(server)


@pytest.mark.parametrize("waiting_for", ["hub", "worker"])
def test_a_signal_while_starting_exits_with_0(build_dir, tiny_model_dir, tmp_path, waiting_for):
    """The hub, or the worker, is a port that accepts the connection and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        model = ["some/model"] if waiting_for == "hub" else [tiny_model_dir, "--workers", address]
        flags = ["--device=cpu", "--grpc-port=0", "--http-port=0", *map(str, PATIENT)]
        env = {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path)}
        with subprocess.Popen([build_dir / "bin/cistern", "serve", *model, *flags], env=env) as own:
            try:
                silent.settimeout(DEADLINE_SECONDS)
                with silent.accept()[0]:
                    own.terminate()
                    assert own.wait(DEADLINE_SECONDS) == 0
            finally:
                own.kill()
