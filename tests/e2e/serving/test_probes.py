"""Kubernetes's probes get their answer from a server that is full."""

from contextlib import ExitStack
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import Client, error_of
from tests.e2e.credentials import ANONYMOUS, KEY_A
from tests.e2e.raw_http import COMPLETIONS, RawConnection, head, post
from tests.e2e.server import MIB, wait_for

NUM_CONNECTIONS, NUM_SEATS, NUM_CALLS, NUM_READS = 64, 48, 16, 3
LIMITS = ("--max-http-connections", NUM_CONNECTIONS, "--max-grpc-calls", NUM_CALLS)
ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "n": 8}


def fill(server, stack):
    """Takes every call, all the room for large bodies and every connection, and keeps it busy."""
    key = f"Authorization: Bearer {KEY_A}"
    with server.frozen():
        for _ in range(NUM_CALLS):
            stack.callback(server.client.start("a", **{**ENDLESS, "n": 1}).cancel)
        for _ in range(NUM_SEATS - NUM_READS):
            request = post(COMPLETIONS, {"prompt": "a", **ENDLESS}, key)
            stack.enter_context(RawConnection(server, request))
        server.wait_for_requests(NUM_CALLS + NUM_SEATS - NUM_READS)
        large = head("POST", COMPLETIONS, key, f"Content-Length: {4 * MIB}", "Expect: 100-continue")
        for _ in range(NUM_READS):
            assert stack.enter_context(RawConnection(server, large)).read_head().status == 100
        assert server.post(COMPLETIONS, {"prompt": "a"}).status == 429
        assert error_of(server.client.start("a")).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for _ in range(NUM_CONNECTIONS - NUM_SEATS):
        stack.enter_context(RawConnection(server))


@pytest.mark.parametrize("secured", [False, True], ids=["open", "keys and mutual TLS"])
def test_probes_are_answered_under_full_load(serve, secrets, secured):
    flags = (*secrets.key_flags, *secrets.mutual_flags) if secured else ()
    user = replace(secrets.certified, key=KEY_A) if secured else ANONYMOUS
    server = serve(*LIMITS, *flags, "--stall-timeout", DEADLINE_SECONDS, credentials=user)

    def over_http(path):
        kubelet = secrets.over_tls if secured else ANONYMOUS
        with RawConnection(server, head("GET", path), credentials=kubelet) as connection:
            return connection.read().status == 200

    def over_grpc(service):
        with Client(server.grpc_address, credentials=replace(user, key=None)) as client:
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(client.channel).Check(request, DEADLINE_SECONDS)
        return reply.status == reply.SERVING

    probes = [(over_http, path) for path in ("/health", "/ready", "/metrics")] + [(over_grpc, "")]
    with ExitStack() as stack:
        fill(server, stack)
        for probe, target in probes * 10:
            assert probe(target)
        # For the first few steps every request has a block. None waits once the load has ended.
        wait_for(lambda: server.metrics()("num_requests_waiting"), "the load to outlast the probes")
