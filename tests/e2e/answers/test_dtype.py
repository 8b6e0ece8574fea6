"""--dtype on the CPU."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.checkpoints import edit_weights, save_checkpoint
from tests.e2e.client import GREEDY
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reference import Reference, table
from tests.e2e.server import wait_for

PROMPT = random_tokens(300, seed=0)
CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
UNIT = "AMX" if "amx_bf16" in CPU_FLAGS else "AVX-512 BF16" if "avx512_bf16" in CPU_FLAGS else None


def answer(server):
    return server.client.generate(PROMPT, max_tokens=8, **{**GREEDY, "prompt_logprobs": {"top": 5}})


def backend(server):
    """The kernels and the type that the start-up line names."""
    wait_for(lambda: "backend" in server.log(), "the log")
    return re.search(r"CPU, (.*), (b?float\d+|int8), 1 thread", server.log()).groups()


def test_auto_is_bfloat16_exactly_where_the_cpu_has_it(serve):
    auto, exact, rounded = serve(), serve("--dtype", "float32"), serve("--dtype", "bfloat16")
    assert answer(exact) != answer(rounded)
    assert answer(auto) == answer(rounded if UNIT else exact)
    assert backend(auto) == ((UNIT, "bfloat16") if UNIT else backend(exact))
    assert (backend(exact)[1], backend(rounded)[1]) == ("float32", "bfloat16")
    rounded.stop()  # Its log is whole once it has exited.
    assert ("is slower than auto" in rounded.log()) == (UNIT is None)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_auto_rounds_nothing_for_a_checkpoint_of_another_type(serve, dtype):
    model = TinyModel(dtype=dtype)
    auto = serve(model=model)
    assert answer(auto) == answer(serve("--dtype", "float32", model=model))
    kernels, activations = backend(auto)
    assert activations == "float32" and not re.search("AMX|BF16", kernels)


def test_f32_cache_implies_float32(serve):
    implied = serve("--kv-cache-dtype", "f32")
    assert backend(implied)[1] == "float32"
    assert answer(implied) == answer(serve("--kv-cache-dtype", "f32", "--dtype", "float32"))


@pytest.mark.skipif(UNIT is None, reason="without a bf16 unit, every kernel has the same name")
def test_start_up_line_names_the_kernel_of_a_matrix_that_the_unit_cannot_take(serve):
    kernels, _ = backend(serve(model=TinyModel(intermediate_size=77)))
    assert set(kernels.split(" and ")) == {UNIT, "AVX-512"}


def test_quantised_matrices_meet_int8_activations_unless_float32_is_asked_for(serve):
    auto, exact = (serve("--quantization", "int8", "--dtype", each) for each in ("auto", "float32"))
    assert (backend(auto)[1], backend(exact)[1]) == ("int8", "float32")
    assert answer(auto) != answer(exact)


def test_bfloat16_warns_that_it_slows_quantised_matrices(serve):
    server = serve("--quantization", "int8", "--dtype", "bfloat16")
    wait_for(lambda: "multiplies quantised matrices in float32" in server.log(), "the warning")


@pytest.mark.skipif("avx2" not in CPU_FLAGS, reason="this CPU has no AVX2")
def test_worker_can_be_limited_to_avx2(serve, refusal, tiny_model_dir):
    limited = serve("--quantization", "int8", env=os.environ | {"CISTERN_MAX_ISA": "avx2"})
    assert backend(limited) == ("AVX2", "int8")
    assert "CISTERN_MAX_ISA can only be avx2" in refusal(
        tiny_model_dir, env=os.environ | {"CISTERN_MAX_ISA": "x"}
    )


def test_bfloat16_narrows_a_wider_checkpoint_as_pytorch_does(serve, tmp_path):
    wide, narrow = (save_checkpoint(tmp_path / name, "llama", "float32") for name in "ab")
    edit_weights(
        narrow, lambda weights: {k: v.bfloat16() if v.ndim == 2 else v for k, v in weights.items()}
    )
    server = serve("--dtype", "bfloat16", model=wide)
    expected = serve("--dtype", "bfloat16", model=narrow)
    assert answer(server) == answer(expected)
    assert server.plan | {"notices": []} == expected.plan
    wait_for(lambda: "weights are narrowed to bf16 on the CPU" in server.log(), "the notice")


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", {}, 1),
        ("qwen2", {}, 2),
        ("mistral", {"sliding_window": 37}, 1),
        ("llama", {"num_attention_heads": 32, "num_key_value_heads": 32}, 1),
    ],
    ids=["llama", "two ranks", "window", "heads of 2"],
)
def test_bfloat16_is_closer_to_fp32_than_transformers_is_in_bf16(
    serve, tmp_path, family, settings, ranks
):
    folder = save_checkpoint(tmp_path, family, **settings)
    choice = answer(serve("--dtype", "bfloat16", "--tensor-parallel-size", ranks, model=folder))
    transcript = PROMPT, choice.prompt_logprobs
    exact = Reference(folder).logprobs(*transcript)
    theirs = Reference(folder, "bfloat16").logprobs(*transcript)
    assert np.abs(table(choice.prompt_logprobs) - exact).mean() < np.abs(theirs - exact).mean()


def test_memory_plan_does_not_depend_on_the_arithmetic(serve):
    plans = [serve("--memory", "400MiB", "--dtype", each).plan for each in ("auto", "float32")]
    assert plans[0] == plans[1]


def test_float16_is_refused_with_the_reason(refusal, tiny_model_dir):
    assert "--dtype float16 is only for a GPU" in refusal(tiny_model_dir, "--dtype", "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_f32_cache_with_16_bit_products_is_wrong_usage(refusal, tiny_model_dir, dtype):
    error = refusal(tiny_model_dir, "--kv-cache-dtype", "f32", "--dtype", dtype, status=2)
    assert "f32 goes only with --dtype auto or float32" in error
