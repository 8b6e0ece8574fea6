"""A sleep that waits behind a slow stream refuses requests only while somebody wants it."""

import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import BULKY, SMALL_WINDOW, Client, collect, pb
from tests.e2e.raw_http import RawConnection, post
from tests.e2e.server import Server


@pytest.fixture(scope="module")
def shared_server(build_dir, tiny_model_dir):
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, "--stall-timeout", 3600)
    with Server(build_dir, tiny_model_dir, *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """With an unread stream. After the test it must serve, and still do so once that has ended."""
    with Client(shared_server.grpc_address, SMALL_WINDOW) as slow_client:
        call = slow_client.start("slow", **BULKY)
        shared_server.wait_for_requests(1)
        yield shared_server
        assert len(collect(call)[0].tokens) == BULKY["max_tokens"]
    assert shared_server.wait_until_idle()["state"] == "serving"


def wait_for_state(server, state):
    server.wait_for_status(lambda status: status["state"] == state)


def assert_serves(server):
    wait_for_state(server, "serving")
    assert len(server.client.generate("a", max_tokens=1).tokens) == 1


def test_by_its_http_caller_leaving(server):
    with RawConnection(server, post("/sleep", b"")):
        wait_for_state(server, "draining")
    assert_serves(server)


def test_by_its_grpc_caller_leaving(server):
    sleep = server.client.admin.Sleep.future(pb.SleepRequest(), timeout=DEADLINE_SECONDS)
    wait_for_state(server, "draining")
    sleep.cancel()
    assert_serves(server)


def test_by_a_wake_up(server):
    with RawConnection(server, post("/sleep", b"")) as sleeper:
        wait_for_state(server, "draining")
        assert server.post("/wake_up").json() == {"taken_bytes": 0}
        reply = sleeper.read()
    assert reply.status == 409
    assert "called off" in reply.json()["error"]["message"]
    assert_serves(server)
