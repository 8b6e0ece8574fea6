"""Workers that the scheduler started die or stall, and clients see only a pause."""

import ipaddress
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY, collect, error_of
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.server import Server, is_alive, wait_for

signals = pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])


@pytest.fixture(scope="module", params=[1, 2], ids=["1-rank", "2-ranks"])
def server(request, build_dir, tiny_model_dir):
    flags = ("--tensor-parallel-size", request.param, "--step-timeout", 1, "--threads", 1)
    with Server(build_dir, tiny_model_dir, *flags, "--kv-cache-tokens", POOL_TOKENS) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return undisturbed(server, 16)


@signals
def test_sixteen_streams_keep_their_bits_and_nothing_stays_held(server, expected, blow):
    epoch = server.wait_until_idle()["epoch"]
    restarts = server.metrics()("worker_restarts_total")
    old_workers = server.workers()
    with live_streams(server, 16) as choices:
        old_workers[-1].send_signal(blow)
    assert choices == expected

    status = server.wait_until_idle()
    assert status["epoch"] > epoch
    assert server.metrics()("worker_restarts_total") > restarts
    assert [row["rank"] for row in status["workers"]] == list(range(len(old_workers)))
    assert {row["pid"] for row in status["workers"]} == {each.pid for each in server.workers()}
    assert not any(each.is_running() for each in old_workers), "one was not reaped"
    server.assert_within_plan()


@signals
def test_idle_worker_is_replaced_and_the_cache_dropped(server, blow):
    prompt = random_tokens(100, seed=1)
    before = server.client.generate(prompt, max_tokens=4, **GREEDY)
    epoch = server.wait_until_idle()["epoch"]
    server.workers()[0].send_signal(blow)
    assert server.wait_for_epoch(after=epoch)["blocks"]["cached"] == 0
    assert server.client.generate(prompt, max_tokens=4, **GREEDY) == before


def test_ranks_listen_on_loopback_alone_and_die_with_the_scheduler(serve):
    server = serve("--tensor-parallel-size", 2)
    workers = server.workers()
    addresses = [each.laddr.ip for worker in workers for each in worker.net_connections("inet")]
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    server.expected_exit = -signal.SIGKILL
    server.process.kill()
    wait_for(lambda: not any(map(is_alive, workers)), "the workers to exit")


def test_prompt_logprobs_are_neither_repeated_nor_skipped(serve):
    server = serve("--max-num-batched-tokens", 1)
    fields = {"max_tokens": 1, "prompt_logprobs": {"start": 1, "top": 1}, **GREEDY}
    prompt = random_tokens(2000, seed=2)
    expected = server.client.generate(prompt, **fields)
    steps = server.wait_until_idle()["steps"]

    call = server.client.start(prompt, **fields)
    server.wait_for_status(lambda status: status["steps"] > steps + 20)
    server.workers()[0].kill()
    assert collect(call) == [expected]


def test_worker_that_dies_asleep_comes_back_asleep(serve):
    server = serve("--tensor-parallel-size", 2, "--kv-cache-tokens", 200_000)
    before = server.client.generate("abc", max_tokens=4, **GREEDY)
    awake_bytes = server.rss_bytes()
    freed_bytes = server.client.sleep()
    server.workers()[1].kill()
    server.wait_for_epoch(after=1, state="asleep")
    wait_for(lambda: server.rss_bytes() < awake_bytes - 0.9 * freed_bytes, "the pool to be freed")
    assert server.client.wake() == freed_bytes
    assert server.client.generate("abc", max_tokens=4, **GREEDY) == before


@pytest.fixture
def weights(tiny_model_dir, tmp_path):
    """The weights of a copy of the model, which a test may take away."""
    return shutil.copytree(tiny_model_dir, tmp_path / "model") / "model.safetensors"


def begin_failing_recovery(server, weights):
    """Returns a request that waits for the workers, and where their weights now are."""
    aside = weights.rename(weights.with_name("aside"))
    server.workers()[0].kill()
    wait_for(lambda: "could not be restarted" in server.log(), "an attempt to fail")
    call = server.client.start("abc", max_tokens=4, **GREEDY)
    server.wait_for_requests(1)
    return call, aside


def test_requests_queue_while_restarts_fail_and_ready_says_so(serve, weights):
    server = serve(model=weights.parent)
    before = server.client.generate("abc", max_tokens=4, **GREEDY)
    call, aside = begin_failing_recovery(server, weights)
    assert server.status()["state"] == "recovering"
    assert (server.get("/ready").status, server.get("/health").status) == (503, 200)
    aside.rename(weights)
    assert collect(call) == [before]
    assert server.get("/ready").status == 200
    assert "the worker was killed by signal 9" in server.log()


def test_flush_and_sleep_during_a_recovery_lose_no_request(serve, weights):
    server = serve(model=weights.parent)
    before = server.client.generate("abc", max_tokens=4, **GREEDY)
    call, aside = begin_failing_recovery(server, weights)
    assert server.client.flush_cache() == 0
    with ThreadPoolExecutor(1) as pool:
        sleeping = pool.submit(server.client.sleep)
        server.wait_for_status(lambda status: status["state"] == "draining")
        aside.rename(weights)
        assert collect(call) == [before]
        assert sleeping.result() == server.client.wake() > 0
    server.wait_until_idle()


def test_sigterm_during_a_recovery_ends_requests_and_exits_with_0(serve, weights):
    server = serve(model=weights.parent)
    call, _ = begin_failing_recovery(server, weights)
    server.stop()
    assert "shutting down" in error_of(call).details()


@pytest.mark.parametrize("flags", [(), ("--recovery-timeout", 0.5)], ids=["attempts", "timeout"])
def test_recovery_that_keeps_failing_exits_with_1(serve, weights, flags):
    server = serve(*flags, model=weights.parent)
    TinyModel(seed=1).write(weights.parent)
    server.expected_exit = 1
    with server.frozen():
        call = server.client.start("abc", max_tokens=4)
        server.wait_for_requests(1)
        server.workers()[0].kill()
    assert error_of(call).code() == grpc.StatusCode.UNAVAILABLE
    server.process.wait(DEADLINE_SECONDS)
    last = server.log().splitlines()[-1]
    assert last.startswith("cistern: gave up restarting the workers after ")
    if not flags:
        assert float(last.split()[7]) >= 0.1 + 0.2 + 0.4 + 0.8 + 1.6 + 2 + 2, "it did not back off"
    assert "is not the model that the scheduler has" in last


def test_request_whose_step_never_ends_in_time_fails_alone(serve):
    # Attention over the whole context is a trillion operations: seconds for one thread.
    context = 1 << 16
    sizes = ("--kv-cache-tokens", context + 2048, "--max-num-batched-tokens", context)
    server = serve(*sizes, "--step-timeout", 0.5, model=TinyModel(context=context))
    expected = undisturbed(server, 1)
    with live_streams(server, 1) as choices:
        error = error_of(server.client.start([5] * (context - 2), max_tokens=1))
    assert error.code() == grpc.StatusCode.INTERNAL
    assert "even alone: a step took more than the --step-timeout" in error.details()
    assert choices == expected
    server.wait_until_idle()
