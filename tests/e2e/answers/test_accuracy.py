"""Logprobs against transformers: on the real model, and on checkpoints that transformers saved."""

import json
import shutil

import numpy as np
import pytest

from tests.e2e.answers.transcripts import F32_TOLERANCE, PROMPTS, transcripts
from tests.e2e.checkpoints import LLAMA3_ROPE, save_checkpoint
from tests.e2e.client import GREEDY
from tests.e2e.models import random_tokens, write_json
from tests.e2e.reference import Reference, table

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def real_reference(real_model_dir):
    return Reference(real_model_dir)


def test_real_model_with_an_f32_cache_matches_fp32(
    serve, real_model_dir, real_reference, record_property
):
    server = serve("--kv-cache-dtype", "f32", model=real_model_dir)
    worst = max(real_reference.error(*each) for each in transcripts(server.client, PROMPTS))
    record_property("max_error", worst)
    assert worst < F32_TOLERANCE


# Where the CPU has no bf16 unit, only the flag gives the arithmetic that is the default elsewhere.
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_real_model_has_at_most_half_the_mean_error_of_transformers_in_bf16(
    serve, real_server, real_model_dir, real_reference, record_property, dtype
):
    if dtype != "auto" and "bfloat16" in real_server.log():
        pytest.skip("auto is bfloat16 on this CPU")
    server = real_server if dtype == "auto" else serve("--dtype", dtype, model=real_model_dir)
    bf16 = Reference(real_model_dir, "bfloat16")
    ours, theirs = [], []
    for tokens, reported in transcripts(server.client, PROMPTS):
        exact = real_reference.logprobs(tokens, reported)
        ours.append(np.abs(table(reported) - exact))
        theirs.append(np.abs(bf16.logprobs(tokens, reported) - exact))
    for statistic, share in ((np.max, 1), (np.mean, 0.5)):
        error, bar = (float(statistic(np.concatenate(errors))) for errors in (ours, theirs))
        record_property(f"{statistic.__name__}_error", error)
        record_property(f"{statistic.__name__}_error_of_bf16", bar)
        assert error <= share * bar


CHECKPOINTS = {
    "llama-bf16": {"family": "llama"},
    "llama-f16-tied": {"family": "llama", "dtype": "float16", "tie_word_embeddings": True},
    "llama-f32-sharded": {"family": "llama", "dtype": "float32", "shard": "100KB"},
    "llama-biases": {"family": "llama", "attention_bias": True},
    "llama-one-kv-head-of-256": {"family": "llama", "num_key_value_heads": 1, "head_dim": 256},
    "llama-heads-of-2": {"family": "llama", "num_attention_heads": 32, "num_key_value_heads": 32},
    "llama-ragged": {
        "family": "llama",
        "vocab_size": 1031,
        "hidden_size": 90,
        "intermediate_size": 77,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "llama3-rope": {
        "family": "llama",
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE},
    },
    "qwen2-bf16-tied-sharded": {"family": "qwen2", "tie_word_embeddings": True, "shard": "50KB"},
    "qwen2-f16": {"family": "qwen2", "dtype": "float16", "rms_norm_eps": 0.1},
    "qwen2-f32-heads-of-22": {
        "family": "qwen2",
        "dtype": "float32",
        "hidden_size": 154,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_matches_the_model_that_saved_it(serve, tmp_path, name, record_property):
    folder = save_checkpoint(tmp_path, **CHECKPOINTS[name])
    server = serve("--kv-cache-dtype", "f32", "--threads", 2, model=folder)
    prompts = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 300)]
    reference = Reference(folder)
    worst = max(reference.error(*each) for each in transcripts(server.client, prompts))
    record_property("max_error", worst)
    assert worst < F32_TOLERANCE


def answer(server):
    return server.client.generate(random_tokens(100, 0), max_tokens=8, **GREEDY)


def test_every_spelling_of_rope_gives_the_same_bits(serve, tmp_path):
    folder = save_checkpoint(tmp_path, **CHECKPOINTS["llama3-rope"])
    expected = answer(serve(model=folder))
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    for key in ("type", "rope_type"):
        write_json(
            folder / "config.json", config | {"rope_scaling": {key: "llama3", **LLAMA3_ROPE}}
        )
        assert answer(serve(model=folder)) == expected


def test_tied_weights_give_the_same_bits_with_a_stored_head(serve, tmp_path):
    from safetensors.torch import load_file, save_file

    plain = save_checkpoint(tmp_path / "plain", "llama", tie_word_embeddings=True)
    with_head = shutil.copytree(plain, tmp_path / "with-head")
    weights = load_file(plain / "model.safetensors")
    assert "lm_head.weight" not in weights
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, with_head / "model.safetensors")
    assert answer(serve(model=with_head)) == answer(serve(model=plain))


def test_shards_beside_a_stray_file_give_the_same_bits_as_one_file(serve, tmp_path):
    whole = save_checkpoint(tmp_path / "whole", "qwen2")
    sharded = save_checkpoint(tmp_path / "sharded", "qwen2", shard="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    (sharded / "consolidated.safetensors").write_text("not in the index")
    assert answer(serve(model=sharded)) == answer(serve(model=whole))
