"""Reaching a server: addresses, proxies, overload and outages."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clients.programs import ENDLESS
from tests.e2e.models import random_tokens
from tests.e2e.ports import reserve_port
from tests.e2e.relay import Relay
from tests.e2e.server import suspend, wait_for

GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True}


def test_connecting_to_nothing_fails_without_waiting_for_a_server(cistern, server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for port in (deaf.getsockname()[1], server.http_address[1]):
            message = f"no gRPC server answers at 127.0.0.1:{port}"
            with pytest.raises(cistern.UnavailableError, match=message):
                cistern.connect(f"127.0.0.1:{port}", reconnect_timeout=3600)


@pytest.mark.parametrize("address", ["http://127.0.0.1:8000", "localhost"])
def test_an_address_is_a_host_and_a_port(cistern, address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        cistern.connect(address)


def test_a_proxy_in_the_environment_catches_only_other_hosts(program, server):
    code = """
        import sys, cistern
        for host in ("127.0.0.1", "localhost", "dns:///localhost"):
            print(cistern.connect(f"{host}:{sys.argv[1]}").info()["name"])
        cistern.connect("elsewhere.invalid:50051")
    """
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), url)
        port = server.grpc_address.rpartition(":")[2]
        script = program(code, port, no_proxy="", no_grpc_proxy="", **variables)
        assert [script.read_line() for _ in range(3)] == ["long"] * 3
        with proxy.accept()[0] as first, first.makefile("rb") as lines:
            assert lines.readline().startswith(b"CONNECT elsewhere.invalid:50051 ")


@pytest.mark.parametrize("limit", ["--max-queued-requests", "--max-grpc-calls"])
def test_overload_is_retried_until_every_prompt_has_run(cistern, serve, limit):
    server = serve(limit, 4, "--max-num-seqs", 4)
    prompts = [random_tokens(4, seed) for seed in range(60)]
    # These come first, as they are not retried, and a call keeps its slot a little past its reply.
    expected = [server.client.generate(prompt, **GREEDY).tokens for prompt in prompts]
    expected_sum = server.client.score(prompts[0]).sum
    with cistern.connect(server.grpc_address) as client, ThreadPoolExecutor() as threads:
        with server.frozen():
            batch = threads.submit(client, prompts, keep_going=True, **GREEDY)
            wait_for(lambda: server.metrics()("requests_rejected_total") > 50, "refusals")
            stream = client.stream(prompts[0], **GREEDY)
            score = threads.submit(client.score, prompts[0])
        results, chunks, score = batch.result(), list(stream), score.result()
    assert [result["token_ids"] for result in results] == expected
    assert [token for chunk in chunks for token in chunk["token_ids"]] == expected[0]
    assert score["sum"] == expected_sum


def test_a_lost_connection_repeats_a_call_but_fails_a_stream_that_has_begun(cistern, server):
    expected = server.client.generate("a", **GREEDY)
    server.wait_until_idle()
    with (
        Relay(server.grpc_address) as relay,
        cistern.connect(relay.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        stream = client.stream("b", **ENDLESS)
        next(stream)
        with server.frozen():
            call = threads.submit(client, "a", **GREEDY)
            server.wait_for_requests(2)
            relay.drop(reset=True)
        assert call.result()["token_ids"] == expected.tokens
        with pytest.raises(cistern.UnavailableError):
            list(stream)


def test_a_batch_outlasts_a_restart_of_the_server(cistern, serve):
    port = reserve_port()
    first = serve("--grpc-port", port)
    prompts = [random_tokens(4, seed) for seed in range(20)]
    expected = [first.client.generate(prompt, **GREEDY).tokens for prompt in prompts]
    with (
        cistern.connect(first.grpc_address, reconnect_timeout=3600) as client,
        ThreadPoolExecutor() as threads,
    ):
        first.stop()
        batch = threads.submit(client, prompts, **GREEDY)
        with pytest.raises(cistern.UnavailableError):
            client.status()
        serve("--grpc-port", port)
        assert [result["token_ids"] for result in batch.result()] == expected


def test_a_server_that_stays_away_fails_a_batch_even_under_keep_going(cistern, serve):
    server = serve("--grpc-port", reserve_port())
    with cistern.connect(server.grpc_address, reconnect_timeout=0.3) as client:
        server.stop()
        with pytest.raises(cistern.UnavailableError, match="no gRPC server answers") as raised:
            client(["a"] * 100, keep_going=True)
    assert raised.value.index == 0


def test_a_server_that_stops_makes_an_idle_client_print_nothing(program, serve):
    code = """
        import sys, cistern
        client = cistern.connect(sys.argv[1])
        print("connected")
        sys.stdin.read()
        try:
            client.status()
        except cistern.UnavailableError:
            print("gone")
    """
    server = serve("--grpc-port", reserve_port(), "--drain-timeout", 300)
    script = program(code, server.grpc_address)
    assert script.read_line() == "connected"
    suspend(script.process.pid)  # Or it could hang up before it has read all that the server says.
    server.stop()
    script.process.send_signal(signal.SIGCONT)
    assert (script.finish(), script.stderr()) == ("gone\n", "")
