"""--kv-cache-dtype int8 and fp8, on the CPU and on the simulated GPU."""

import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from tests.e2e.answers.same_bits import SAMPLED, assert_same_bits_in_every_way
from tests.e2e.commands import run_cistern
from tests.e2e.cuda_server import CUDA_MODEL, CudaServer, cuda_prompt, simulator_env
from tests.e2e.server import Server

PROMPT = cuda_prompt(70, seed=0)
FIELDS = {**SAMPLED, "max_tokens": 16, "prompt_logprobs": {"top": 0}}

# The most that the prompt's logprobs may differ, on average, from those with a 16-bit pool.
MOST_ERROR = {"int8": 0.04, "fp8": 0.15}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def start(request, build_dir, tmp_path_factory):
    """start(format) gives a server that lasts until the device's tests are over.

    Only with two ranks is it not batch-invariant, and so uses a GPU's decode kernel.
    """
    on_gpu = request.param == "cuda"
    if on_gpu:
        request.getfixturevalue("cuda_model_dir")  # Skips without a CUDA worker.
    model = replace(CUDA_MODEL, family="qwen2").write(tmp_path_factory.mktemp("model"))
    with ExitStack() as servers:

        def start_server(kv_format, *, step_tokens=16, ranks=1):
            flags = (
                *("--kv-cache-dtype", kv_format, "--kv-cache-tokens", 128),
                *("--max-num-seqs", 2, "--max-num-batched-tokens", step_tokens),
                *("--tensor-parallel-size", ranks, "--threads", 1),
                *(["--batch-invariant"] if ranks == 1 else []),
            )
            if on_gpu:
                return servers.enter_context(CudaServer(build_dir, model, *flags, devices=ranks))
            return servers.enter_context(Server(build_dir, model, *flags))

        yield start_server


@pytest.fixture(scope="module")
def in_16_bits(start):
    return start("auto").client.generate(PROMPT, **FIELDS)


@pytest.fixture(scope="module", params=["int8", "fp8"])
def kv_format(request):
    return request.param


@pytest.fixture(scope="module")
def server(start, kv_format):
    return start(kv_format)


@pytest.fixture(scope="module")
def alone(server):
    return server.client.generate(PROMPT, **FIELDS)


def mean_error(choice, other):
    pairs = zip(choice.prompt_logprobs, other.prompt_logprobs, strict=True)
    error = np.mean([abs(ours.logprob - theirs.logprob) for ours, theirs in pairs])
    print(f"mean error {error:.4f}")
    return error


def test_answers_are_near_those_in_16_bits(alone, in_16_bits, kv_format):
    assert 0 < mean_error(alone, in_16_bits) < MOST_ERROR[kv_format]


def test_same_bits_from_the_cache_in_a_batch_and_after_preemption(server, alone):
    older = (cuda_prompt(20, seed=1), {**SAMPLED, "max_tokens": 30})
    assert assert_same_bits_in_every_way(server, PROMPT, FIELDS, [older]) == alone


def test_same_bits_in_other_chunks(start, kv_format, alone):
    assert start(kv_format, step_tokens=3).client.generate(PROMPT, **FIELDS) == alone


def test_same_bits_after_a_sleep(server, alone):
    assert server.client.sleep() > 0
    server.client.wake()
    assert server.client.generate(PROMPT, **FIELDS) == alone


def test_metrics_name_the_format(server, kv_format):
    assert server.metrics()("cache_config_info", cache_dtype=kv_format) == 1


def test_two_ranks_are_near_one_in_16_bits(start, in_16_bits):
    choice = start("int8", ranks=2).client.generate(PROMPT, **FIELDS)
    assert mean_error(choice, in_16_bits) < MOST_ERROR["int8"]


@pytest.mark.parametrize(("device", "budget"), [("cpu", "--memory"), ("cuda", "--gpu-memory")])
def test_a_budget_holds_nearly_twice_the_tokens(request, build_dir, tmp_path, device, budget):
    if device == "cuda":
        request.getfixturevalue("cuda_model_dir")
    replace(CUDA_MODEL, layers=24).write(tmp_path)

    def tokens(kv_format):
        flags = ("--device", device, budget, "2GiB", "--kv-cache-dtype", kv_format, "--json")
        plan = run_cistern(build_dir, "plan", tmp_path, *flags, env=simulator_env(build_dir))
        return json.loads(plan.stdout)["kv_cache_tokens"]

    assert tokens("int8") == tokens("fp8") == tokens("fp8_e4m3")
    assert 1.8 < tokens("int8") / tokens("auto") < 2


def test_e5m2_is_refused_by_name(refusal, tiny_model_dir):
    error = refusal(tiny_model_dir, "--kv-cache-dtype", "fp8_e5m2", status=2)
    assert "fp8_e5m2 is not supported" in error
