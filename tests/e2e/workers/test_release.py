"""However a request ends, all that it held comes back, and no further step is needed for that."""

import itertools

import grpc
import numpy as np
import pytest

from tests.e2e.bystander import Bystander
from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client, collect, error_of, pb
from tests.e2e.models import END_OF_TEXT, IM_END, TinyModel, random_tokens
from tests.e2e.relay import Relay
from tests.e2e.server import BLOCK_SIZE, Server, wait_for

PROMPT = random_tokens(40, seed=0)
POISON = END_OF_TEXT


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    """Its model's logits are NaN after POISON, which greedy sampling never picks.

    It never gives up on a reader, so that a timeout cannot stand in for a missed ending.
    """
    model = TinyModel()
    weights = model.weights()
    weights["model.embed_tokens.weight"][POISON] = np.nan
    weights["lm_head.weight"][POISON] = 0
    folder = model.write(tmp_path_factory.mktemp("poisoned"), weights)
    flags = ("--kv-cache-tokens", model.context, "--threads", 1, "--stall-timeout", 3600)
    with Server(build_dir, folder, *flags) as server:
        yield server


@pytest.fixture
def slow_client(server):
    with Client(server.grpc_address, SMALL_WINDOW) as client:
        yield client


def steps_until_idle(server):
    return server.wait_until_idle()["steps"]


@pytest.mark.parametrize(
    ("fields", "reason", "num_tokens"),
    [
        ({"max_tokens": 9}, "length", 9),
        ({"max_tokens": 0, "prompt_logprobs": {}}, "length", 0),
        ({"min_tokens": 5, "logit_bias": {IM_END: 100}}, "stop", 6),
        ({"min_tokens": 5, "logit_bias": {300: 100}, "stop_token_ids": [300]}, "stop", 6),
        ({"logit_bias": {ord("!"): 100}, "stop": ["!!!"]}, "stop", 3),
    ],
    ids=["length", "scoring only", "end of sequence", "stop token", "stop string"],
)
def test_last_request_is_released_without_another_step(server, fields, reason, num_tokens):
    before = steps_until_idle(server)
    choice = server.client.generate(PROMPT, temperature=0, **fields)
    assert (choice.finish_reason, len(choice.tokens)) == (reason, num_tokens)
    # Only an ending by length is foreseen. Any other finds the next step already under way.
    num_sent_ahead = 0 if reason == "length" else 1
    assert steps_until_idle(server) - before == max(1, num_tokens) + num_sent_ahead
    server.wait_until_clean()


@pytest.mark.parametrize(
    ("prompt", "fields", "num_steps"),
    [
        ([POISON, *PROMPT], {}, 1 + 1),  # The one that fails, and the one sent ahead.
        ([POISON, *PROMPT], {"max_tokens": 0, "prompt_logprobs": {"top": 3}}, 1),
        (PROMPT, {"logit_bias": {POISON: 100}}, 2 + 1),
    ],
    ids=["in the prompt", "while scoring", "while generating"],
)
def test_logits_that_are_not_finite_fail_alone_and_release(server, prompt, fields, num_steps):
    before = steps_until_idle(server)
    error = error_of(server.client.start(prompt, **fields))
    assert (error.code(), "finite" in error.details()) == (grpc.StatusCode.INTERNAL, True)
    assert steps_until_idle(server) - before == num_steps

    with Bystander(server):
        for _ in range(30):
            assert error_of(server.client.start(prompt, **fields)).code() == error.code()
    server.wait_until_clean()


def test_cancelled_prefill_resent_over_free_blocks_full_of_nan_is_unchanged(server):
    prompt = random_tokens(1500, seed=5)
    fields = {"max_tokens": 8, **GREEDY}
    expected = server.client.generate(prompt, cache_salt="before", **fields)

    # Every key and value after POISON is NaN, and this prompt takes every block.
    fill = [POISON] * server.plan["kv_cache_tokens"]
    server.client.generate(fill, max_tokens=0)
    server.wait_until_idle()
    assert server.client.flush_cache() == len(fill) // BLOCK_SIZE

    with server.frozen():
        call = server.client.start(prompt)
        server.wait_for_requests(1)
        call.cancel()
        server.wait_for_requests(0)
    server.wait_until_idle()
    assert server.client.generate(prompt, **fields) == expected


def test_worker_reports_the_blocks_of_a_live_sequence(server, slow_client):
    call = slow_client.start(PROMPT, **BULKY)
    status = server.wait_until_paused(1)
    (worker,) = status["workers"]
    assert (worker["pid"], worker["sequences"]) == (server.workers()[0].pid, 1)
    assert worker["blocks_held"] > len(PROMPT) // BLOCK_SIZE
    assert status["request_memory"]["used"] > 0
    assert len(collect(call)[0].tokens) == BULKY["max_tokens"]
    server.wait_until_clean()


@pytest.mark.parametrize("ending", ["abort", "cancel", "close", "reset", "deadline"])
def test_interrupted_request_is_released_without_another_step(server, ending):
    server.wait_until_idle()
    with Relay(server.grpc_address) as relay, Client(relay.address, SMALL_WINDOW) as client:
        assert client.tokenize("connected")
        call = client.start(PROMPT, 5 if ending == "deadline" else 600, request_id="it", **BULKY)
        next(call)
        # Any step that is sent from here on is a step too many, but for the one under way.
        with server.frozen():
            generated = server.metrics()("generation_tokens_total")
            if ending == "abort":
                assert server.client.abort("it") == 1
            elif ending == "cancel":
                call.cancel()
            elif ending != "deadline":
                relay.drop(reset=ending == "reset")
            server.wait_for_requests(0)
            sent = server.metrics()("steps_total")
        if ending == "abort":
            assert collect(call)[0].finish_reason == "abort"
        assert steps_until_idle(server) == sent
        assert server.metrics()("generation_tokens_total") - generated <= 2
    server.wait_until_clean()


def test_work_stops_when_a_deadline_passes_while_running_or_queued(serve):
    server = serve("--max-num-seqs", 1, "--max-num-batched-tokens", 16)
    request = pb.ScoreRequest(token_ids=random_tokens(2000, seed=1))
    with server.frozen():
        calls = [server.client.inference.Score.future(request, timeout=1) for _ in range(3)]
        assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        server.wait_for_requests(0)
    assert steps_until_idle(server) <= 2
    server.wait_until_clean()


@pytest.mark.parametrize("how", ["cancel", "close", "reset"])
def test_500_dropped_streams_leave_nothing(server, how):
    with Relay(server.grpc_address) as relay:
        for wave in range(50):
            with Client(relay.address, SMALL_WINDOW) as client:
                prompts = [random_tokens(20, 10 * wave + index) for index in range(10)]
                calls = [client.start(prompt, **BULKY) for prompt in prompts]
                for index, call in enumerate(calls):
                    list(itertools.islice(call, (wave + index) % 6))
                    if how == "cancel":
                        call.cancel()
                if how != "cancel":
                    relay.drop(reset=how == "reset")
    server.wait_until_clean()


@pytest.mark.parametrize("when", ["before any output", "during", "after one has ended"])
def test_cancelling_four_choices_leaves_nothing(server, slow_client, when):
    fields = {**BULKY, "n": 4, "temperature": 1, "seed": 5, "logit_bias": {POISON: -100}}
    if when == "before any output":
        with server.frozen():
            call = slow_client.start(PROMPT, **fields)
            server.wait_for_requests(1)
            call.cancel()
            server.wait_for_requests(0)
    elif when == "during":
        call = slow_client.start(PROMPT, **fields)
        assert not next(part for part in call if part.index == 3).finish_reason
    else:
        opening = collect(server.client.start(PROMPT, **fields | {"max_tokens": 12}))[1].text
        call = slow_client.start(PROMPT, stop=[opening[:-4]], **fields)
        ended = next(part for part in call if part.finish_reason)
        assert (ended.index, ended.finish_reason) == (1, pb.FINISH_REASON_STOP)
    call.cancel()
    server.wait_until_clean()


def test_cancelling_in_every_state_twice_frees_the_id(server, slow_client):
    def preempt(call):
        next(call)
        before = server.metrics()("num_preemptions_total")
        server.client.generate(random_tokens(TinyModel.context - 1, 2), max_tokens=1)
        assert server.metrics()("num_preemptions_total") > before

    states = {
        "just sent": lambda call: None,
        "running": next,
        "preempted": preempt,
        "finished": collect,
    }
    expected = server.client.generate(PROMPT, max_tokens=10, **GREEDY)
    with Bystander(server):
        for (state, reach), abort_first in itertools.product(states.items(), (True, False)):
            call = slow_client.start(PROMPT, request_id="reused", **BULKY)
            reach(call)
            if abort_first and state != "just sent":
                assert server.client.abort("reused") == (state != "finished"), state
                assert server.client.abort("reused") == 0
            call.cancel()
            server.client.abort("reused")
            again = server.client.generate(PROMPT, request_id="reused", max_tokens=10, **GREEDY)
            assert again == expected
    server.wait_until_clean()


def test_5000_invalid_requests_run_nothing(server):
    invalid = [
        ([], {}),
        ([*PROMPT, TinyModel.vocab_size], {}),
        ([*PROMPT, -1], {}),
        (PROMPT, {"n": 0}),
        (PROMPT, {"logprobs": 21}),
        (PROMPT, {"temperature": float("nan")}),
        (PROMPT, {"logit_bias": {TinyModel.vocab_size: 1}}),
        (PROMPT, {"stop_token_ids": [-1]}),
        (PROMPT, {"min_tokens": 9, "max_tokens": 8}),
        (PROMPT, {"prompt_logprobs": {"top": 21}}),
    ]
    before = steps_until_idle(server)
    for _ in range(5000 // len(invalid)):
        calls = [server.client.start(prompt, **fields) for prompt, fields in invalid]
        codes = [error_of(call).code() for call in calls]
        assert codes == [grpc.StatusCode.INVALID_ARGUMENT] * len(invalid)
    assert steps_until_idle(server) == before
    server.wait_until_clean()


def test_deadline_swept_across_the_final_step_gives_one_ending(server):
    expected = server.client.generate(PROMPT, max_tokens=8, **GREEDY)
    completed = {}
    timeout = 0.01
    # The deadline moves towards whichever outcome did not happen, and so hovers at the boundary.
    for request_id in (f"sweep-{index:03}" for index in range(300)):
        call = server.client.start(PROMPT, timeout, request_id=request_id, max_tokens=8, **GREEDY)
        try:
            assert collect(call) == [expected]
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        completed[request_id] = call.code() == grpc.StatusCode.OK
        timeout *= 0.9 if completed[request_id] else 1.1
    assert set(completed.values()) == {True, False}

    server.client.tokenize("last")  # It arrives behind any request that expired on its way.
    server.wait_until_clean()
    server.client.generate(PROMPT, request_id="after-the-sweep", max_tokens=1)
    wait_for(lambda: "after-the-sweep" in server.log(), "the log to be written")
    log = server.log()
    for request_id, done in completed.items():
        # A request that expires on its way in is never accepted.
        assert log.count(request_id) in ((1,) if done else (0, 1)), request_id
