"""Plans for models of the published sizes, written as their own config.json files spell them."""

import json
import subprocess

import pytest

from tests.e2e.models import shape, write_json, write_tokenizer
from tests.e2e.server import MIB


def longrope(num_pairs):
    factors = {"short_factor": [1.0] * num_pairs, "long_factor": [4.0] * num_pairs}
    return {
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "sliding_window": 262144,
        "rope_scaling": {"type": "longrope", **factors},
    }


LONG = {"max_position_embeddings": 32768}
LLAMA3 = {
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
DYNAMIC = {"bias": False, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
GEMMA_4B = shape(
    "gemma3_text", None, 2560, 10240, 34, None, sliding_window=1024,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)  # fmt: skip

# The configuration, its default context, and its parameters in millions.
# fmt: off
PUBLISHED = {
    "internlm2-chat-7b": (
        shape("internlm2", 92544, 4096, 14336, 32, 32, 8, **LONG, **DYNAMIC), 32768, 7738),
    "Baichuan2-7B": (
        shape("baichuan", 125696, 4096, 11008, 32, 32, max_position_embeddings=4096), 4096, 7506),
    "Baichuan2-13B": (
        shape("baichuan", 125696, 5120, 13696, 40, 40, model_max_length=4096), 4096, 13897),
    "Mistral-7B-v0.1": (
        shape("mistral", 32000, 4096, 14336, 32, 32, 8, sliding_window=4096, **LONG), 32768, 7242),
    "Llama-3.1-8B": (shape("llama", 128256, 4096, 14336, 32, 32, 8, **LLAMA3), 131072, 8030),
    "Phi-3-mini-128k": (shape("phi3", 32064, 3072, 8192, 32, 32, 32, **longrope(48)), 4096, 3821),
    "Phi-4-mini": (
        shape("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75,
              tie_word_embeddings=True, **longrope(48)), 4096, 3836),
    "Qwen2.5-7B": (shape("qwen2", 152064, 3584, 18944, 28, 28, 4, **LONG), 32768, 7616),
    "Qwen3-0.6B": (
        shape("qwen3", 151936, 1024, 3072, 28, 16, 8, head_dim=128, tie_word_embeddings=True,
              max_position_embeddings=40960), 40960, 596),
    "gemma-3-1b": (
        shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512,
              **LONG), 32768, 1000),
    "gemma-3-4b": (
        {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": GEMMA_4B}, 131072, 3880),
    "gpt2-xl": (
        {"model_type": "gpt2", "torch_dtype": "bfloat16", "n_embd": 1600, "n_head": 25,
         "n_layer": 48}, 1024, 1558),
}
# fmt: on


@pytest.mark.parametrize("name", PUBLISHED)
def test_plan_has_the_published_size_and_context(build_dir, tmp_path, name):
    config, context, millions = PUBLISHED[name]
    write_json(tmp_path / "config.json", config)
    write_tokenizer(tmp_path, 1024)

    def plan(*flags):
        command = [build_dir / "bin" / "cistern", "plan", tmp_path, "--json", *flags]
        return json.loads(subprocess.check_output([*command, "--kv-cache-tokens", "131072"]))

    on_cpu = plan("--device", "cpu", "--memory", "200GiB")
    assert on_cpu["max_model_len"] == context
    weights = on_cpu["host"]["parts"]["weights"]
    assert weights == pytest.approx(2e6 * millions, abs=3 * MIB)

    on_gpus = plan("--device", "cuda", "--gpu-memory", "80GiB", "--tensor-parallel-size", "2")
    for gpu in on_gpus["devices"]:
        assert gpu["parts"]["weights"] == pytest.approx(weights / 2, rel=0.03)
