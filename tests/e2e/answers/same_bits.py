"""A model and a seeded request for tests that an answer's bits do not depend on how it was run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tests.e2e.choices import Choice, Prompt
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.server import Server

# No size is a multiple of a vector's width, and each is large enough to be split among threads.
MODEL = TinyModel(
    family="qwen2", vocab_size=5003, hidden_size=198, intermediate_size=523, heads=9, kv_heads=3
)
# Widths that AMX takes, where the CPU has it.
EVEN_MODEL = replace(MODEL, hidden_size=288, intermediate_size=1056)
PROMPT = random_tokens(150, seed=0)
SAMPLED = {
    "max_tokens": 100,
    "ignore_eos": True,
    "seed": 11,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "logprobs": 5,
}
SCORED = {**SAMPLED, "prompt_logprobs": {"top": 5}}


def assert_same_bits_in_every_way(
    server: Server,
    prompt: Prompt,
    fields: Mapping[str, Any],
    others: Sequence[tuple[Prompt, Mapping[str, Any]]],
) -> Choice:
    """`others` are requests that, with this one, overflow the pool and the step."""
    alone = server.client.generate(prompt, **fields)
    unscored = {name: value for name, value in fields.items() if name != "prompt_logprobs"}
    cached = server.client.generate(prompt, **unscored)
    assert cached.usage.cached_tokens > 0
    assert (cached.tokens, cached.logprobs) == (alone.tokens, alone.logprobs)

    assert server.run_together([*others, (prompt, {**fields, "cache_salt": "x"})])[-1] == [alone]
    assert server.metrics()("num_preemptions_total") > 0
    return alone
