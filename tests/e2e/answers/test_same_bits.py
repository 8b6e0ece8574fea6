"""A seeded request's tokens and logprobs depend on nothing else that the server is doing."""

from dataclasses import replace

import pytest

from tests.e2e.answers.same_bits import EVEN_MODEL, MODEL, PROMPT, SAMPLED, SCORED
from tests.e2e.client import collect
from tests.e2e.models import random_tokens
from tests.e2e.server import BLOCK_SIZE, Server


@pytest.fixture(scope="module", params=[MODEL, EVEN_MODEL], ids=["ragged", "even"])
def model_dir(request, tmp_path_factory):
    return request.param.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def alone(build_dir, model_dir):
    with Server(build_dir, model_dir, "--kv-cache-tokens", 1024, "--threads", 1) as server:
        choice = server.client.generate(PROMPT, **SCORED)
        assert (len(choice.prompt_logprobs), len(choice.logprobs)) == (149, 100)
        return choice


def others(count, max_tokens):
    fields = {"max_tokens": max_tokens, "ignore_eos": True}
    return [
        (random_tokens(5 + 9 * index, 100 + index), {**fields, "temperature": index % 2})
        for index in range(count)
    ]


def test_among_15_others(serve, model_dir, alone):
    server = serve("--kv-cache-tokens", 4096, model=model_dir)
    requests = others(15, max_tokens=100)
    requests.insert(7, (PROMPT, SCORED))
    assert server.run_together(requests)[7] == [alone]
    assert server.status()["steps"] < 200, "the requests did not share their steps"


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 1), (16, 2), (61, 3), (512, 5)])
def test_with_any_chunk_size_and_thread_count(serve, model_dir, alone, chunk, threads):
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", chunk, "--threads", threads)
    server = serve(*flags, model=model_dir)
    assert server.client.generate(PROMPT, **SCORED) == alone
    assert server.status()["steps"] == -(-len(PROMPT) // chunk) + 99


def test_from_the_prefix_cache(serve, model_dir, alone):
    client = serve(model=model_dir).client
    client.generate(PROMPT[:70], max_tokens=1)
    for cached_tokens in (64, 144):
        choice = client.generate(PROMPT, **SAMPLED)
        assert choice.usage.cached_tokens == cached_tokens
        assert choice == replace(alone, prompt_logprobs=[])


def test_from_blocks_that_were_filled_by_generating(serve, model_dir, alone):
    client = serve(model=model_dir).client
    client.generate(PROMPT, **SAMPLED)
    choice = client.generate(
        PROMPT + alone.tokens, max_tokens=0, prompt_logprobs={"start": 230, "top": 5}
    )
    assert choice.usage.cached_tokens == 224
    assert choice.prompt_logprobs == alone.logprobs[80:]


@pytest.mark.parametrize("flags", [(), ("--no-prefix-cache",)], ids=["cached", "recomputed"])
def test_after_preemption(serve, model_dir, alone, flags):
    # Of two requests only the younger is preempted, and these two outgrow the pool.
    server = serve("--kv-cache-tokens", 320, *flags, model=model_dir)
    assert server.run_together([*others(1, max_tokens=200), (PROMPT, SCORED)])[1] == [alone]
    assert server.metrics()("num_preemptions_total") > 0


def test_after_preemption_in_the_middle_of_scoring(serve, model_dir, alone):
    # The older request takes a block every 16 steps, while the younger scores a token a step.
    flags = ("--kv-cache-tokens", 256, "--max-num-seqs", 2, "--max-num-batched-tokens", 2)
    server = serve(*flags, model=model_dir)
    assert server.run_together([*others(1, max_tokens=200), (PROMPT, SCORED)])[1] == [alone]
    assert server.metrics()("num_preemptions_total") > 0


@pytest.mark.parametrize("flags", [(), ("--no-prefix-cache",)], ids=["cache on", "cache off"])
def test_choices_share_the_blocks_of_their_prompt(serve, model_dir, alone, flags):
    # Room for one prompt and each choice's own blocks, but not for a second prompt's.
    fields = {**SCORED, "n": 4, "max_tokens": 20}
    num_blocks = 9 + 4 * 2 + 1
    server = serve("--kv-cache-tokens", num_blocks * BLOCK_SIZE, *flags, model=model_dir)
    choices = collect(server.client.start(PROMPT, **fields))
    # The others start once the first has a token, by when its second step has been sent.
    assert server.status()["steps"] == 2 + 20, "the choices did not run side by side"
    assert server.metrics()("computed_tokens_total") == 150 + 3 * (150 - 144) + 4 * 19
    assert len({tuple(choice.tokens) for choice in choices}) == 4
    assert choices[0].logprobs == alone.logprobs[:20]
    for choice in choices:
        rescored = server.client.generate(
            PROMPT + choice.tokens, max_tokens=0, prompt_logprobs={"top": 5}
        )
        assert rescored.prompt_logprobs == choice.prompt_logprobs + choice.logprobs


def test_real_model_alone_among_others_and_from_the_cache(real_server):
    prompt = "A cistern is a tank that stores rain water. " * 3 + "The oldest known one"
    fields = {**SAMPLED, "max_tokens": 16}
    first = real_server.client.generate(prompt, cache_salt="alone", **fields)
    requests = [(f"Fact {index}:", fields) for index in range(15)]
    assert real_server.run_together([*requests, (prompt, fields)])[-1] == [first]
    again = real_server.client.generate(prompt, cache_salt="alone", **fields)
    assert (again, again.usage.cached_tokens) == (first, 32)
