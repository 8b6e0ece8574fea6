"""What the prefix cache may hit, and that a hit never changes an answer."""

import pytest

from tests.e2e.client import BULKY, GREEDY, SMALL_WINDOW, Client, collect
from tests.e2e.models import random_tokens
from tests.e2e.server import BLOCK_SIZE

PROMPT = random_tokens(100, seed=0)


def generate(server, prompt=PROMPT, **fields):
    return server.client.generate(prompt, max_tokens=8, **GREEDY, **fields)


@pytest.mark.parametrize("length", [95, 96, 97])
def test_scores_are_the_same_cold_and_warm_from_any_start(tiny_server, length):
    prompt = random_tokens(length, seed=length)
    cold = tiny_server.client.score(prompt, top=3)
    assert (cold.usage.cached_tokens, len(cold.logprobs)) == (0, length - 1)
    for start in (1, 16, 17, 18, 80, 81, length - 1):
        warm = tiny_server.client.score(prompt, top=3, start=start)
        # The token before the first scored one is computed, for its logits.
        assert warm.usage.cached_tokens == (start - 1) // BLOCK_SIZE * BLOCK_SIZE
        assert list(warm.logprobs) == cold.logprobs[start - 1 :]
        assert warm.sum == pytest.approx(sum(entry.logprob for entry in warm.logprobs))


def test_prompt_of_whole_blocks_recomputes_only_its_last(tiny_server):
    prompt = random_tokens(4 * BLOCK_SIZE, seed=1)
    cold, warm = generate(tiny_server, prompt), generate(tiny_server, prompt)
    assert (warm, warm.usage.cached_tokens) == (cold, 3 * BLOCK_SIZE)


def test_only_the_same_salt_hits(tiny_server):
    choices = [generate(tiny_server, cache_salt=salt) for salt in ("A", "A", "B", "A\0", "B")]
    assert [choice.usage.cached_tokens for choice in choices] == [0, 96, 0, 0, 96]
    assert all(choice == choices[0] for choice in choices)


def test_block_hits_only_after_the_same_prefix(tiny_server):
    first, second, third = (random_tokens(BLOCK_SIZE, seed) for seed in (2, 3, 4))
    generate(tiny_server, first + second + third)
    for prompt, cached_tokens in ((second + third, 0), (first + third + second, BLOCK_SIZE)):
        choice = generate(tiny_server, prompt)
        assert choice.usage.cached_tokens == cached_tokens
        assert choice == generate(tiny_server, prompt, cache_salt="cold")


def test_nothing_hits_when_the_cache_is_off(serve):
    server = serve("--no-prefix-cache")
    assert [generate(server).usage.cached_tokens for _ in range(2)] == [0, 0]
    assert server.wait_until_idle()["blocks"]["cached"] == 0


def test_cancelled_prefill_leaves_only_written_blocks_in_the_cache(serve):
    server = serve("--max-num-seqs", 1, "--max-num-batched-tokens", 40)
    prompt = random_tokens(1500, seed=5)
    with server.frozen():
        call = server.client.start(prompt)
        server.wait_for_requests(1)
        call.cancel()
        server.wait_for_requests(0)
    steps = server.wait_until_idle()["steps"]
    resent = generate(server, prompt)
    assert resent.usage.cached_tokens <= 40 * steps < len(prompt)
    assert resent == generate(server, prompt, cache_salt="cold")


def test_flush_empties_the_cache_and_spares_a_running_request(serve):
    server = serve()
    expected = server.client.generate(PROMPT, **BULKY)
    cached = server.wait_until_idle()["blocks"]["cached"]
    assert server.client.flush_cache() == cached == (len(PROMPT) + 999) // BLOCK_SIZE

    with Client(server.grpc_address, SMALL_WINDOW) as slow_client:
        call = slow_client.start(PROMPT, **BULKY)
        first = next(call)
        server.client.flush_cache()
        assert generate(server).usage.cached_tokens == 0
        assert collect([first, *call]) == [expected]
    server.wait_until_clean()
