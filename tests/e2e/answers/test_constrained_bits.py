"""A constrained request's tokens and logprobs depend on nothing that happens around it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import jsonschema
import numpy as np
import psutil
import pytest

from tests.e2e.client import GREEDY, SMALL_WINDOW, Client, collect
from tests.e2e.cuda_server import CUDA_MODEL, CudaServer, cuda_prompt
from tests.e2e.reference import table
from tests.e2e.server import Server, suspend

MODEL = replace(CUDA_MODEL, layers=1, hidden_size=128, heads=2)

# Either takes over 100 tokens. A stream of 20 logprobs that is not read stops at about 70.
REGEX = r"([a-z]{2,3} [0-9]{4};){15}"
ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{1,5}$"},
        "kind": {"enum": ["tank", 7, None]},
    },
    "required": ["name", "kind"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 5, "maxItems": 5}

# The bias keeps the JSON short. The regex must get its spaces all the same.
COMMON = {"max_tokens": 300, "logprobs": 20, "logit_bias": dict.fromkeys(b" \t\r\n", -100)}
SEEDED = {"temperature": 0.9, "seed": 3, "top_p": 0.95, "repetition_penalty": 1.1}
REQUESTS = [
    (cuda_prompt(7 + 13 * index, seed=index), {**COMMON, **sampling, "constraint": constraint})
    for index, (constraint, sampling) in enumerate(
        [
            ({"json_schema": json.dumps(SCHEMA)}, {"temperature": 0}),
            ({"regex": REGEX}, {**SEEDED, "n": 2}),
            ({"regex": REGEX}, {"temperature": 0}),
            ({"json_schema": json.dumps(SCHEMA)}, {**SEEDED, "top_k": 20}),
        ]
    )
]
BYSTANDER = (cuda_prompt(9, seed=9), {**GREEDY, "max_tokens": 20})

SERVERS = ["1-rank", "2-ranks", "2-gpus"]
on_cpus = pytest.mark.parametrize("server", SERVERS[:2], indirect=True, scope="module")


@pytest.fixture(scope="module", params=SERVERS)
def server(request, build_dir, tmp_path_factory):
    """Its pool holds any one of the requests, but not all of them to their ends."""
    flags = ("--kv-cache-tokens", 448, "--max-num-seqs", 8, "--threads", 1)
    flags += ("--tensor-parallel-size", request.param[0])
    model = MODEL.write(tmp_path_factory.mktemp("model"))
    if request.param == "2-gpus":
        request.getfixturevalue("cuda_model_dir")  # It skips the test if there is no CUDA worker.
        server = CudaServer(build_dir, model, *flags, "--batch-invariant", devices=2)
    else:
        server = Server(build_dir, model, *flags)
    with server:
        yield server


@pytest.fixture(scope="module")
def alone(server):
    """Each request's choices, when it runs by itself."""
    return [collect(server.client.start(prompt, **fields)) for prompt, fields in REQUESTS]


@pytest.fixture(scope="module")
def bystander(server):
    """Runs an unconstrained request, which must give the bits that it gave on an idle server."""
    prompt, fields = BYSTANDER
    expected = server.client.generate(prompt, **fields)

    def run():
        assert server.client.generate(prompt, **fields) == expected

    return run


@contextmanager
def in_mid_reply(server, alone):
    """Disturb the server in the block, which gets a function that lets the replies go on."""
    requests, expected = REQUESTS[:2], alone[:2]
    with Client(server.grpc_address, SMALL_WINDOW) as client, ThreadPoolExecutor(2) as readers:
        calls = [client.start(prompt, **fields) for prompt, fields in requests]
        begun = [chain([next(call)], call) for call in calls]
        assert server.status()["requests"]["running"] == len(calls)
        replies = []
        yield lambda: replies.extend(readers.submit(collect, each) for each in begun)
        assert [reply.result() for reply in replies] == expected
    server.wait_until_idle()


def grammar_process(server):
    status = server.wait_for_status(lambda status: status["grammars"]["pid"])
    return psutil.Process(status["grammars"]["pid"])


def test_replies_obey_their_constraints(alone):
    for (_, fields), choices in zip(REQUESTS, alone):
        assert len({choice.text for choice in choices}) == fields.get("n", 1)
        for choice in choices:
            assert choice.finish_reason == "stop"
            if "regex" in fields["constraint"]:
                assert re.fullmatch(REGEX, choice.text)
            else:
                jsonschema.validate(json.loads(choice.text), SCHEMA)


def test_logprobs_are_the_models_own(server, alone):
    (prompt, _), (choice,) = REQUESTS[0], alone[0]
    scored = server.client.generate(
        prompt + choice.tokens, max_tokens=0, prompt_logprobs={"start": len(prompt), "top": 20}
    )
    np.testing.assert_allclose(table(choice.logprobs), table(scored.prompt_logprobs), atol=1e-5)


def test_in_a_batch_and_after_preemption(server, alone):
    prompt, fields = BYSTANDER
    free = server.client.generate(prompt, **fields)
    preemptions = server.metrics()("num_preemptions_total")
    assert server.run_together([*REQUESTS, BYSTANDER]) == [*alone, [free]]
    assert server.metrics()("num_preemptions_total") > preemptions
    server.wait_until_idle()


def test_after_a_worker_is_killed(server, alone):
    epoch = server.status()["epoch"]
    with in_mid_reply(server, alone) as go_on:
        server.workers()[-1].kill()
        go_on()
    assert server.status()["epoch"] > epoch


@on_cpus
def test_after_the_grammar_process_is_killed(server, alone, bystander):
    old, epoch = grammar_process(server), server.status()["epoch"]
    with in_mid_reply(server, alone) as go_on:
        old.kill()
        go_on()
        bystander()
    assert grammar_process(server).pid != old.pid
    assert server.status()["epoch"] == epoch, "the workers were restarted too"


@on_cpus
@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_while_the_grammar_process_is_frozen(server, alone, bystander, ending):
    process = grammar_process(server)
    with in_mid_reply(server, alone) as go_on:
        suspend(process.pid)
        go_on()
        bystander()
        getattr(process, ending)()


@on_cpus
def test_nothing_is_held_after_a_disconnect_a_cancel_or_an_abort(server):
    prompt, fields = REQUESTS[1]
    with Client(server.grpc_address, SMALL_WINDOW) as client:
        calls = [client.start(prompt, request_id=name, **fields) for name in "abc"]
        server.wait_for_status(lambda status: status["grammars"]["matchers"] == 6)
        calls[0].cancel()
        assert server.client.abort("b") == 1
        assert {choice.finish_reason for choice in collect(calls[1])} == {"abort"}
        server.wait_for_status(lambda status: status["grammars"]["requests"] == 1)
    server.wait_until_idle()
