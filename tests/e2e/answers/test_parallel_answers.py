"""What several ranks compute together: on the real model, and on simulated GPUs through NCCL."""

from dataclasses import replace

import numpy as np
import pytest

from tests.e2e.answers import same_bits
from tests.e2e.answers.same_bits import assert_same_bits_in_every_way
from tests.e2e.answers.transcripts import F32_TOLERANCE, PROMPTS, transcripts
from tests.e2e.cuda import answers as on_cuda
from tests.e2e.cuda.answers import on_gpus
from tests.e2e.cuda_server import CUDA_MODEL, cuda_prompt
from tests.e2e.models import random_tokens
from tests.e2e.reference import table
from tests.e2e.server import Server

pytestmark = pytest.mark.long

REAL_FLAGS = ("--kv-cache-dtype", "f32", "--kv-cache-tokens", 2048, "--threads", 1)
# SmolLM2-135M has 9 query heads over 3 KV heads, so two ranks split them 6 to 3.
KV_HEAD_SHARES = {2: [2 / 3, 1 / 3], 3: [1 / 3] * 3}


@pytest.fixture(scope="module")
def one_rank(build_dir, real_model_dir):
    with Server(build_dir, real_model_dir, *REAL_FLAGS) as server:
        yield server


@pytest.mark.parametrize("ranks", [2, 3])
def test_real_model_matches_one_rank_and_each_rank_holds_its_share(
    serve, real_model_dir, one_rank, ranks
):
    server = serve(*REAL_FLAGS, "--tensor-parallel-size", ranks, model=real_model_dir)
    # A draw can turn on the last bit, so one rank scores the tokens that several chose.
    answers = transcripts(server.client, PROMPTS)
    fields = {"max_tokens": 1, "prompt_logprobs": {"top": 5}}
    scored = one_rank.run_together((tokens, fields) for tokens, _ in answers)
    worst = max(
        np.abs(table(reported) - table(choice.prompt_logprobs)).max()
        for (_, reported), (choice,) in zip(answers, scored, strict=True)
    )
    print(f"{ranks} ranks: logprobs within {worst:.1e} of one rank's")
    assert worst < F32_TOLERANCE

    parts = one_rank.plan["host"]["parts"]
    undivided = one_rank.workers()[0].memory_info().rss - parts["weights"] - parts["kv_cache"]
    for worker, kv_share in zip(server.workers(), KV_HEAD_SHARES[ranks], strict=True):
        share = parts["weights"] / ranks + parts["kv_cache"] * kv_share
        held = worker.memory_info().rss - undivided
        print(f"  {held / 2**20:.0f} MiB held, of a share of {share / 2**20:.0f} MiB")
        assert held == pytest.approx(share, rel=0.1)
    server.assert_within_plan()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_same_bits_at_each_rank_count(serve, tmp_path, ranks):
    model = same_bits.MODEL.write(tmp_path)
    flags = ("--tensor-parallel-size", ranks, "--kv-cache-tokens", 512)
    others = [(random_tokens(100, seed), {"max_tokens": 90, "ignore_eos": True}) for seed in (1, 2)]
    alone = assert_same_bits_in_every_way(
        serve(*flags, model=model), same_bits.PROMPT, same_bits.SCORED, others
    )
    chunked = serve(*flags, "--max-num-batched-tokens", 7, "--threads", 2, model=model)
    assert chunked.client.generate(same_bits.PROMPT, **same_bits.SCORED) == alone


def test_two_gpus_are_near_fp32_with_one_graph_a_step_and_no_allocation(serve_cuda, tmp_path):
    model = replace(CUDA_MODEL, family="qwen2", tied=True).write(tmp_path)
    server = on_gpus(serve_cuda, 2, model=model)
    assert [row["device"] for row in server.status()["workers"]] == ["cuda:0", "cuda:1"]
    with server.counting() as rises:
        on_cuda.assert_near_fp32(model, on_cuda.ragged_answers(server))
    assert rises["device_allocations"] == 0
    # NCCL would start a thread for each call, so prefill too replays what warm-up recorded.
    assert rises["nccl_calls"] == 0 < server.counters()["nccl_calls"]
    with server.counting() as rises:
        server.client.generate([7], max_tokens=5, ignore_eos=True)
    assert (rises["steps"], rises["graph_launches"], rises["kernel_launches"]) == (5, 5, 0)


def test_three_gpus_give_the_same_bits_if_batch_invariant(serve_cuda):
    server = on_gpus(serve_cuda, 3, "--batch-invariant", "--kv-cache-tokens", 128)
    prompt = cuda_prompt(40, seed=0)
    others = [(cuda_prompt(30, seed=1), {"max_tokens": 50, "ignore_eos": True})]
    fields = {**on_cuda.SCORED, "max_tokens": 40}
    alone = assert_same_bits_in_every_way(server, prompt, fields, others)
    on_cuda.assert_near_fp32(server.model, [(prompt, alone)])
