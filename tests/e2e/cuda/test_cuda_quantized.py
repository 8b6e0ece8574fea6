"""Quantised models on the simulated GPU, against the CPU's f32 arithmetic on the same weights."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.e2e.client import GREEDY
from tests.e2e.cuda.answers import SAMPLED, SCORED, on_gpus
from tests.e2e.cuda_server import CUDA_MODEL, CudaServer, cuda_flags, cuda_prompt, simulator_env
from tests.e2e.packed_checkpoints import LAYERS, pack_gptq
from tests.e2e.server import Server, wait_for

# With biases, and with an MLP that two ranks can cut into whole groups.
MODEL = replace(CUDA_MODEL, family="qwen2", layers=1, intermediate_size=128, context=160)

# The prompt's chunks have 72 and 38 rows, and decoding has one, so every path is taken.
PROMPT = cuda_prompt(110, seed=7)
LONG_STEPS = ("--max-num-batched-tokens", 72, "--kv-cache-tokens", 160, "--max-num-seqs", 2)
ON_CPU = ("--dtype", "float32", "--threads", 1, "--kv-cache-tokens", 160)


def logprobs_of(choice):
    return np.array([at.logprob for at in choice.prompt_logprobs + choice.logprobs])


def generate(server):
    return server.client.generate(PROMPT, **{**SCORED, "max_tokens": 6})


def score(server, tokens):
    return logprobs_of(server.client.generate(tokens, max_tokens=0, prompt_logprobs={"top": 0}))


def mean_error(choice, cpu):
    return float(np.abs(logprobs_of(choice) - score(cpu, PROMPT + choice.tokens)).mean())


def launches(counted, kernel):
    return sum(n for name, n in counted.items() if re.match(f"launches .*{kernel}", name))


@pytest.fixture(scope="module")
def model(cuda_model_dir, tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("quantized"))


@pytest.fixture(scope="module")
def plain_cpu(build_dir, model):
    with Server(build_dir, model, *ON_CPU) as server:
        yield server


@pytest.fixture(scope="module")
def bar(build_dir, model, plain_cpu):
    """Twice what the GPU's 16-bit arithmetic costs the model when it is not quantised."""
    with CudaServer(build_dir, model, *LONG_STEPS) as server:
        return 2 * mean_error(generate(server), plain_cpu)


@pytest.fixture
def assert_near_cpu(serve, model, bar):
    def check(choice, *flags):
        error = mean_error(choice, serve(*flags, *ON_CPU, model=model))
        print(f"mean error {error:.4f}, and the bar is {bar:.4f}")
        assert error <= bar

    return check


@pytest.mark.parametrize("setting", ["int4", "int8", "fp8"])
def test_answers_are_near_the_cpus_and_allocate_nothing(
    serve_cuda, model, assert_near_cpu, setting
):
    server = serve_cuda("--quantization", setting, *LONG_STEPS, model=model)
    with server.counting() as counted:
        choice = generate(server)
    assert_near_cpu(choice, "--quantization", setting)
    assert launches(counted, "UnpackTiles") > 0 and launches(counted, "MultiplyPanel") > 0
    assert (counted["device_allocations"], counted["graph_launches"]) == (0, 5)
    assert server.counters()["peak_device_bytes"] <= server.plan["devices"][0]["total"]
    assert " warning " not in server.log()

    server.client.sleep()
    server.client.wake()
    assert generate(server) == choice


def test_fp8_products_cost_about_what_fp8_weights_do(serve_cuda, serve, model, plain_cpu):
    server = serve_cuda("--quantization", "fp8", *LONG_STEPS, model=model, kind="ada")
    with server.counting() as counted:
        choice = generate(server)
    # Four matrices, in each of the prompt's two chunks.
    assert (launches(counted, "RoundRowToFp8"), counted["device_allocations"]) == (8, 0)
    cpu = serve("--quantization", "fp8", *ON_CPU, model=model)
    of_weights = np.abs(score(cpu, PROMPT) - score(plain_cpu, PROMPT)).mean()
    of_rows = mean_error(choice, cpu)
    print(f"rounded rows cost {of_rows:.4f}, and rounded weights {of_weights:.4f}")
    assert of_rows <= 1.5 * of_weights


@pytest.mark.parametrize(
    ("setting", "fault"), [("int4", ""), ("int8", ""), ("fp8", ""), ("int4", "mma")]
)
def test_batch_invariant_bits_in_any_batch(serve_cuda, model, setting, fault):
    flags = ("--quantization", setting, "--batch-invariant", "--no-prefix-cache")
    server = serve_cuda(*flags, *LONG_STEPS, model=model, kind="ada", **{"break": fault})
    fields = {**SCORED, "max_tokens": 4}
    alone = server.client.generate(PROMPT, **fields)
    other = (cuda_prompt(9, seed=1), {**SAMPLED, "max_tokens": 6})
    assert server.run_together([other, (PROMPT, fields)])[1] == [alone]
    if fault:
        wait_for(lambda: re.search(" warning .*unpacks its matrix", server.log()), "the warning")


def test_two_gpus_are_near_two_cpu_ranks(serve_cuda, model, assert_near_cpu):
    server = on_gpus(serve_cuda, 2, "--quantization", "int4", *LONG_STEPS, model=model)
    assert_near_cpu(generate(server), "--quantization", "int4", "--tensor-parallel-size", 2)


def test_gptq_in_activation_order_beside_a_plain_band_on_two_gpus(serve_cuda, serve, tmp_path, bar):
    folder = MODEL.write(tmp_path)
    modules = rf"(?!.*k_proj){LAYERS}"
    pack_gptq(folder, modules, desc_act=True, sym=False, group_size=64)
    server = on_gpus(serve_cuda, 2, *LONG_STEPS, model=folder)
    with server.counting() as counted:
        error = mean_error(generate(server), serve(*ON_CPU, model=folder))
    print(f"mean error {error:.4f}, and the bar is {bar:.4f}")
    assert error <= bar
    assert launches(counted, "ReorderRow") > 0 == counted["device_allocations"]


def test_decode_step_reads_little_more_than_the_packed_weights(serve_cuda, model):
    server = serve_cuda("--quantization", "int4", model=model)
    with server.counting() as counted:
        server.client.generate([7], max_tokens=1, **GREEDY)
    assert (counted["graph_launches"], counted["gemms"]) == (1, 0)
    read = sum(n for name, n in counted.items() if re.match("bytes_read .*MultiplyPanel", name))
    multiplied = (each for name, each in MODEL.weights().items() if "embed" not in name)
    bits = 8 * read / sum(each.size for each in multiplied if each.ndim == 2)
    print(f"{bits:.2f} bits read for each weight")
    assert 4 < bits < 8


def test_gpu_that_is_wrong_on_every_path_is_refused(refusal, build_dir, model):
    env = simulator_env(build_dir, **{"break": "sums"})
    stderr = refusal(model, *cuda_flags("--quantization", "int8"), env=env)
    assert "8-bit weights gave wrong results on this GPU" in stderr.splitlines()[-1]
