"""The choice of tokens, against the same rules applied to transformers' logits."""

import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.e2e.client import GREEDY, collect
from tests.e2e.models import IM_END, TinyModel, random_tokens
from tests.e2e.reference import Reference, penalised
from tests.e2e.server import Server

PROMPT = random_tokens(120, seed=1)


@pytest.fixture(scope="module")
def server(build_dir, tiny_model_dir):
    flags = ("--kv-cache-dtype", "f32", "--kv-cache-tokens", 4096, "--threads", 1)
    with Server(build_dir, tiny_model_dir, *flags) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="module")
def reference(tiny_model_dir):
    return Reference(tiny_model_dir)


@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.4},
        {"repetition_penalty": 0.7},
        {"frequency_penalty": 0.6},
        {"frequency_penalty": -0.3},
        {"presence_penalty": 1.5},
        {"presence_penalty": -1.5},
        {"logit_bias": {token: token % 7 - 3 for token in range(0, 1024, 3)}},
        {
            "logit_bias": dict.fromkeys(PROMPT[:20], 5),
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.2,
            "presence_penalty": 0.4,
        },
    ],
    ids=lambda rules: "+".join(rules),
)
def test_greedy_follows_the_penalised_logits_and_reports_the_raw_ones(client, reference, rules):
    choice = client.generate(PROMPT, max_tokens=150, **GREEDY, **rules)
    tokens = PROMPT + choice.tokens
    logits = reference.logits(tokens, len(PROMPT))
    assert logits.argmax(1).tolist() != choice.tokens, "the rules changed nothing"
    for index, token in enumerate(choice.tokens):
        expected = penalised(logits[index], PROMPT, choice.tokens[:index], **rules)
        assert expected[token] > expected.max() - 1e-3, f"token {index}"
    assert reference.error(tokens, choice.logprobs) < 2e-3


@pytest.mark.parametrize(("token", "stop_token_ids"), [(IM_END, []), (300, [300])])
def test_min_tokens_bans_stop_tokens_for_exactly_that_long(client, token, stop_token_ids):
    fields = {"temperature": 0, "stop_token_ids": stop_token_ids, "max_tokens": 20}
    without = client.generate(PROMPT, logit_bias={token: -100}, **fields)
    held_back = client.generate(PROMPT, logit_bias={token: 100}, min_tokens=7, **fields)
    assert held_back.tokens == [*without.tokens[:7], token]
    assert (held_back.finish_reason, held_back.stop_reason) == ("stop", token)


def test_greedy_takes_the_likeliest_token_that_the_regex_allows(server, client, reference):
    prompt, length = "Letters:", 60
    choice = client.generate(
        prompt, constraint={"regex": f"[a-m]{{{length}}}"}, temperature=0, max_tokens=100
    )
    vocabulary = Tokenizer.from_file(str(server.model / "tokenizer.json")).get_vocab()
    lengths = {
        token: len(text) for text, token in vocabulary.items() if re.fullmatch("[a-m]+", text)
    }
    tokens = client.tokenize(prompt)
    logits = reference.logits(tokens + choice.tokens, len(tokens))
    assert choice.finish_reason == "stop"
    for row, token in zip(logits, choice.tokens[:-1]):
        allowed = [each for each in lengths if lengths[each] <= length]
        assert token in allowed
        assert row[token] > np.max(row[allowed]) - 0.05
        length -= lengths[token]
    assert length == 0


def distribution(logits, temperature, min_p=0, top_k=0, top_p=1):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = torch.tensor(logits).double() / temperature
    warpers = MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 1024), TopPLogitsWarper(top_p)
    for warper in warpers:
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "rules",
    [
        {"temperature": 0.7},
        {"temperature": 1.5, "top_k": 6},
        {"temperature": 1, "top_p": 0.4},
        {"temperature": 1, "min_p": 0.2},
        {"temperature": 1.3, "min_p": 0.02, "top_k": 20, "top_p": 0.7},
    ],
    ids=lambda rules: "+".join(rules),
)
def test_draws_follow_the_filtered_distribution(client, reference, rules):
    prompt, draws = PROMPT[:3], 2048
    counts = np.zeros(1024)
    for seed in range(draws // 128):
        call = client.start(prompt, n=128, seed=seed, max_tokens=1, ignore_eos=True, **rules)
        np.add.at(counts, [choice.tokens[0] for choice in collect(call)], 1)

    expected = draws * distribution(reference.logits([*prompt, 0], len(prompt)), **rules)
    assert not counts[expected == 0].any(), "a filtered token was drawn"
    common = expected >= 10
    assert common.sum() > 1
    assert counts[common].all(), "a likely token was never drawn"
    # Pearson's statistic has about this mean, and twice it as its variance.
    mean = common.sum()
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert statistic < mean + 5 * (2 * mean) ** 0.5


def test_requests_without_a_seed_differ(client):
    first, second = (client.generate(PROMPT, max_tokens=30, ignore_eos=True) for _ in range(2))
    assert first.tokens != second.tokens


def test_defaults_come_from_the_generation_config(serve, tiny_server):
    defaults = {"temperature": 0.6, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.2}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    configured = serve(model=TinyModel(generation_config={"do_sample": True, **defaults}))

    def sample(server, **rules):
        return server.client.generate(PROMPT, max_tokens=60, seed=3, ignore_eos=True, **rules)

    assert sample(configured) == sample(tiny_server, **defaults)
    assert sample(configured, **neutral) == sample(tiny_server) != sample(configured)


def test_both_end_ids_of_the_generation_config_stop(serve):
    server = serve(model=TinyModel(generation_config={"eos_token_id": [400, 500]}))
    for token in (400, 500):
        choice = server.client.generate(PROMPT, max_tokens=5, logit_bias={token: 100})
        assert (choice.tokens, choice.finish_reason) == ([token], "stop")
