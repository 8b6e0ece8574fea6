"""What the CUDA worker computes, on the simulator: against transformers, and against itself."""

import re
from dataclasses import replace

import pytest

from tests.e2e.client import GREEDY
from tests.e2e.cuda.answers import SAMPLED, SCORED, assert_near_fp32, ragged_answers
from tests.e2e.cuda_server import CUDA_MODEL, CudaServer, cuda_prompt
from tests.e2e.reference import Reference, penalised
from tests.e2e.server import wait_for

# Long enough for decode attention to cut its context into pieces.
PROMPT = cuda_prompt(533, seed=0)


def test_bf16_llama_is_near_fp32(cuda_server):
    assert_near_fp32(cuda_server.model, ragged_answers(cuda_server))


@pytest.mark.parametrize(
    ("family", "dtype", "tied"),
    [("qwen2", "bfloat16", True), ("qwen2", "float16", False), ("llama", "float32", True)],
)
def test_other_checkpoints_are_near_fp32(serve_cuda, tmp_path, family, dtype, tied):
    model = replace(CUDA_MODEL, family=family, dtype=dtype, tied=tied).write(tmp_path)
    server = serve_cuda(model=model)
    assert_near_fp32(model, ragged_answers(server))
    server.stop()  # Its log is whole once it has exited.
    assert ("narrowed to bf16" in server.log()) == (dtype == "float32")
    assert f"on the GPU in {'f16' if dtype == 'float16' else 'bf16'}" in server.output()


def test_dtype_chooses_the_16_bit_type(serve_cuda):
    server = serve_cuda("--dtype", "float16")
    assert_near_fp32(server.model, ragged_answers(server))
    server.stop()  # Its log is whole once it has exited.
    assert "narrowed to f16" in server.log() and "gpusim, f16, portable attention" in server.log()


def test_faulty_tensor_cores_give_a_warning_and_right_answers(serve_cuda, cuda_server):
    server = serve_cuda(**{"break": "mma"})
    wait_for(lambda: re.search(r" warning .*plain", server.log()), "the warning")
    assert_near_fp32(server.model, ragged_answers(server))
    assert " warning " not in cuda_server.log()


def test_greedy_follows_the_penalised_logits(cuda_server):
    rules = {
        "logit_bias": dict.fromkeys(PROMPT[:8], 6),
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.8,
        "presence_penalty": 1.5,
    }
    choice = cuda_server.client.generate(PROMPT, max_tokens=40, **GREEDY, **rules)
    logits = Reference(cuda_server.model).logits(PROMPT + choice.tokens, len(PROMPT))

    def shortfall(rules):
        """The furthest that a chosen token is from the best one under these rules."""
        rows = (
            penalised(row.copy(), PROMPT, choice.tokens[:index], **rules)
            for index, row in enumerate(logits)
        )
        return max(row.max() - row[token] for row, token in zip(rows, choice.tokens))

    rounding = 0.15
    assert shortfall(rules) < rounding
    for name in rules:
        others = {other: value for other, value in rules.items() if other != name}
        assert shortfall(others) > rounding, f"{name} changed nothing"


def test_draws_vary_with_the_seed_and_stay_in_the_top_k(cuda_server):
    fields = {"max_tokens": 8, "ignore_eos": True, "temperature": 2, "top_k": 3, "logprobs": 3}
    requests = [(PROMPT[:5], {**fields, "seed": seed}) for seed in range(4)]
    choices = [choice for (choice,) in cuda_server.run_together(requests)]
    assert len({tuple(choice.tokens) for choice in choices}) == 4
    ranks = {
        [token for token, _ in at.top].index(at.token) for each in choices for at in each.logprobs
    }
    assert ranks == {0, 1, 2}


def test_few_tokens_on_a_long_cached_prefix_are_spread_over_the_gpu(serve_cuda, tmp_path):
    multiprocessors, cached = 16, 4096
    model = replace(CUDA_MODEL, layers=1, context=cached + 48).write(tmp_path)
    server = serve_cuda("--kv-cache-tokens", cached + 48, model=model)
    prompt = cuda_prompt(cached + 16, seed=5)
    server.client.generate(prompt[:cached], max_tokens=1)
    with server.counting() as counted:
        choice = server.client.generate(prompt, **SAMPLED)
    assert choice.usage.cached_tokens == cached
    blocks = sum(n for name, n in counted.items() if re.match("busy_blocks .*AttendPrefill", name))
    print(f"{blocks} blocks, where each of the {CUDA_MODEL.kv_heads} KV heads would take one")
    assert blocks >= multiprocessors
    assert_near_fp32(model, [(prompt, choice)])


def test_answers_from_the_prefix_cache_are_near_fp32(cuda_server):
    cuda_server.client.generate(PROMPT, max_tokens=1, cache_salt="hits")
    choice = cuda_server.client.generate(PROMPT, cache_salt="hits", **SAMPLED)
    assert choice.usage.cached_tokens == 528
    assert_near_fp32(cuda_server.model, [(PROMPT, choice)])


def test_answers_after_preemption_are_near_fp32(serve_cuda):
    server = serve_cuda("--kv-cache-tokens", 96)
    prompts = [PROMPT[:30], PROMPT[30:75]]
    choices = [choice for (choice,) in server.run_together((each, SCORED) for each in prompts)]
    assert server.metrics()("num_preemptions_total") > 0
    assert_near_fp32(server.model, zip(prompts, choices))


def test_graphs_change_no_bit(serve_cuda, cuda_server):
    # Three sequences leave a row of padding in the graph for four, and then leave one by one.
    requests = [
        (PROMPT[: 5 + 260 * index], {**SCORED, "max_tokens": 5 + 3 * index, "cache_salt": "graphs"})
        for index in range(3)
    ]
    eager = serve_cuda("--enforce-eager")
    with cuda_server.counting() as counted:
        assert cuda_server.run_together(requests) == eager.run_together(requests)
    assert counted["graph_launches"] > 0
    assert eager.counters()["graph_launches"] == 0


@pytest.fixture(scope="module")
def invariant(build_dir, cuda_model_dir):
    flags = ("--batch-invariant", "--kv-cache-tokens", 672, "--max-num-batched-tokens", 72)
    with CudaServer(build_dir, cuda_model_dir, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def alone(invariant):
    choice = invariant.client.generate(PROMPT, **SCORED)
    assert_near_fp32(invariant.model, [(PROMPT, choice)])
    return choice


def test_batch_invariant_bits_in_a_batch(invariant, alone):
    requests = [(cuda_prompt(3 + index, seed=1), SAMPLED) for index in range(3)]
    with invariant.counting() as counted:
        assert invariant.run_together([*requests, (PROMPT, SCORED)])[-1] == [alone]
    assert counted["steps"] < 2 * SAMPLED["max_tokens"], "they did not share their steps"


def test_batch_invariant_bits_in_chunks(serve_cuda, alone):
    # 533 tokens are 19 chunks of 28, and one of a single token that looks like a decode.
    server = serve_cuda("--batch-invariant", "--max-num-batched-tokens", 28)
    assert server.client.generate(PROMPT, **SCORED) == alone


def test_batch_invariant_bits_from_the_prefix_cache(invariant, alone):
    invariant.client.generate(PROMPT[:40], max_tokens=1, cache_salt="hits")
    for cached_tokens in (32, 528):
        choice = invariant.client.generate(PROMPT, cache_salt="hits", **SAMPLED)
        assert choice.usage.cached_tokens == cached_tokens
        assert choice == replace(alone, prompt_logprobs=[])


def test_batch_invariant_bits_after_preemption(invariant, alone):
    # Of two requests only the younger is preempted, and these two outgrow the pool.
    older = (cuda_prompt(110, seed=2), {**SAMPLED, "max_tokens": 30})
    preemptions = invariant.metrics()("num_preemptions_total")
    assert invariant.run_together([older, (PROMPT, SCORED)])[1] == [alone]
    assert invariant.metrics()("num_preemptions_total") > preemptions
