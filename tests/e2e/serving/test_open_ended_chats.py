"""Chats with no max_tokens, which could each fill the context, are charged for what they use."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.e2e.models import IM_END, TinyModel
from tests.e2e.raw_http import CHAT, RawConnection, post
from tests.e2e.server import Server, wait_for

CONTEXT = 32768
CHAT_FIELDS = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
LOGPROBS = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def long_server(build_dir, tmp_path_factory):
    model = TinyModel(context=CONTEXT).write(tmp_path_factory.mktemp("long"))
    with Server(build_dir, model, "--kv-cache-tokens", CONTEXT, "--threads", 1) as server:
        yield server


def send_together(server, requests, route=CHAT):
    """No step completes until each has been accepted or refused."""

    def num_decided():
        metrics = server.metrics()
        names = ("num_requests_running", "num_requests_waiting", "requests_rejected_total")
        return sum(map(metrics, names))

    server.wait_until_idle()
    before = num_decided()
    with ExitStack() as stack:
        with server.frozen():
            connections = [
                stack.enter_context(RawConnection(server, post(route, each))) for each in requests
            ]
            wait_for(lambda: num_decided() == before + len(requests), "every request")
        with ThreadPoolExecutor(32) as readers:
            return list(readers.map(RawConnection.read, connections))


@pytest.mark.parametrize("fields", [{}, LOGPROBS, {"stream": True}], ids=str)
def test_500_at_once_all_queue(long_server, fields):
    request = {**CHAT_FIELDS, **fields, "min_tokens": 2, "logit_bias": {IM_END: 100}}
    replies = send_together(long_server, [request] * 500)
    assert [reply.status for reply in replies] == [200] * 500
    long_server.wait_until_idle()
    long_server.assert_within_plan()


def test_500_streamed_responses_queue_although_each_keeps_its_tokens(long_server):
    request = {"input": "Hi", "stream": True, "min_tokens": 2, "logit_bias": {IM_END: 100}}
    replies = send_together(long_server, [request] * 500, "/v1/responses")
    assert all(b"response.completed" in reply.body for reply in replies)
    long_server.wait_until_idle()
    long_server.assert_within_plan()


def test_500_sglang_streams_with_a_high_limit_queue(long_server):
    sampling = {"max_new_tokens": CONTEXT - 8, "min_new_tokens": 2, "logit_bias": {IM_END: 100}}
    request = {"text": "Hi", "stream": True, "return_logprob": True, "sampling_params": sampling}
    replies = send_together(long_server, [request] * 500, "/generate")
    assert [reply.status for reply in replies] == [200] * 500
    long_server.wait_until_idle()
    long_server.assert_within_plan()


def test_chats_that_outgrow_the_memory_together_finish_with_the_bits_that_they_have_alone(serve):
    # Each comes to 90 KiB, and they run out of room together.
    server = serve("--request-memory", "512KiB", "--max-model-len", 512)
    request = {**CHAT_FIELDS, **LOGPROBS, "ignore_eos": True}
    alone = server.post(CHAT, request).json()["choices"]
    assert len(alone[0]["logprobs"]["content"]) > 450

    replies = send_together(server, [request] * 16)
    accepted = [reply for reply in replies if reply.status == 200]
    assert len(accepted) > 512 // 90
    assert all(reply.json()["choices"] == alone for reply in accepted)
    refused = [reply for reply in replies if reply.status != 200]
    assert refused
    for reply in refused:
        message = reply.json()["error"]["message"]
        assert reply.status == 429 and "max_tokens" in message and "--request-memory" in message
    server.wait_until_idle()
