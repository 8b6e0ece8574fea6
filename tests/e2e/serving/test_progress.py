"""Whatever is accepted finishes, however tight the pool, long the queue or slow the reader."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from tests.e2e.bystander import Bystander
from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client, collect, error_of
from tests.e2e.models import random_tokens
from tests.e2e.raw_http import COMPLETIONS, RawConnection, post
from tests.e2e.server import wait_for

pytestmark = pytest.mark.long


@pytest.mark.parametrize("n", [1, 2])
def test_prompt_near_the_size_of_the_pool_completes_or_is_refused(serve, n):
    pool = 256
    server = serve("--kv-cache-tokens", pool)
    for length in range(pool - 33, pool + 2):
        prompt, room = random_tokens(length, seed=0), pool - length
        for max_tokens in (0, 1, 17, max(room, 1), max(room, 0) + 1):
            call = server.client.start(prompt, n=n, max_tokens=max_tokens, ignore_eos=True)
            if max_tokens <= room:
                assert [len(choice.tokens) for choice in collect(call)] == [max_tokens] * n
            else:
                error = error_of(call)
                assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
                assert str(pool) in error.details()
    server.wait_until_clean()


def test_requests_that_outgrow_the_pool_finish_with_little_recomputing(serve, record_property):
    server = serve("--kv-cache-tokens", 1024)
    # Whole replies, as a stream that is written late is paused, and then preempted for that.
    fields = {**GREEDY, "max_tokens": 400, "return_token_ids": True}
    requests = [{"prompt": random_tokens(400, seed), **fields} for seed in range(8)]
    with ExitStack() as stack:
        connections = []
        with server.frozen():
            for request in requests:
                connections.append(
                    stack.enter_context(RawConnection(server, post(COMPLETIONS, request)))
                )
                server.wait_for_requests(len(connections))
        together = [connection.read().json()["choices"] for connection in connections]
    metrics = server.metrics()
    recomputed_share = metrics("computed_tokens_total") / (8 * 799) - 1
    record_property("recomputed_share", recomputed_share)
    assert metrics("num_preemptions_total") > 0
    assert recomputed_share < 0.5
    assert together == [server.post(COMPLETIONS, each).json()["choices"] for each in requests]
    server.wait_until_clean()


def test_excess_over_the_queue_is_refused_at_once_and_the_rest_finish(serve):
    server = serve("--max-queued-requests", 32, "--max-num-seqs", 8)
    counts = [8 if index % 5 == 0 else 1 for index in range(1000)]
    # The refusals arrive although no step can complete.
    with server.frozen():
        calls = [
            server.client.start(random_tokens(20, seed), n=n, max_tokens=12, ignore_eos=True)
            for seed, n in enumerate(counts)
        ]

        def all_were_answered():
            metrics = server.metrics()
            held = metrics("num_requests_running") + metrics("num_requests_waiting")
            return held + sum(call.done() for call in calls) == len(calls)

        wait_for(all_were_answered, "every request to be accepted or refused")
        refused = {call for call in calls if call.done()}

    assert 32 <= len(calls) - len(refused) <= 32 + 8
    assert {call.code() for call in refused} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    for call, n in zip(calls, counts):
        if call not in refused:
            assert [len(choice.tokens) for choice in collect(call)] == [12] * n
    assert server.metrics()("requests_rejected_total") == len(refused)
    server.wait_until_clean()
    server.assert_within_plan()


def test_readers_that_resume_miss_nothing_and_those_that_stall_time_out(serve):
    server = serve("--stall-timeout", 10, "--kv-cache-tokens", 32_768)
    prompts = [random_tokens(20, seed) for seed in range(32)]
    with Client(server.grpc_address, SMALL_WINDOW) as slow_client:
        calls = [slow_client.start(prompt, **BULKY) for prompt in prompts]
        server.wait_until_paused(32)
        with Bystander(server), ThreadPoolExecutor(16) as readers:
            received = list(readers.map(collect, calls[:16]))
        server.wait_until_clean()
        for call in calls[16:]:
            assert error_of(call).code() in (
                grpc.StatusCode.DEADLINE_EXCEEDED,
                grpc.StatusCode.CANCELLED,
            )
    assert received == [[server.client.generate(prompt, **BULKY)] for prompt in prompts[:16]]
    server.assert_within_plan()
