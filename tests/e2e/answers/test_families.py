"""Each family against its reference: on one rank and on two, on the CPU and the simulated GPU."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest

from tests.e2e.answers import same_bits
from tests.e2e.answers.same_bits import assert_same_bits_in_every_way
from tests.e2e.answers.transcripts import F32_TOLERANCE, PROMPTS, transcripts
from tests.e2e.checkpoints import (
    LLAMA3_ROPE,
    edit_weights,
    rewrite_as_baichuan,
    rewrite_as_internlm2,
    save_checkpoint,
)
from tests.e2e.cuda import answers as on_cuda
from tests.e2e.cuda.answers import on_gpus
from tests.e2e.models import random_tokens
from tests.e2e.reference import AlibiReference, Reference
from tests.e2e.server import MIB

pytestmark = pytest.mark.long

VOCAB_SIZE = 509
WINDOW = 21
UNSCALED = 32  # The context before RoPE's scaling.
OWN_TOKENS = {"pad_token_id": 0, "bos_token_id": 257, "eos_token_id": 258}


@dataclass(frozen=True)
class Case:
    """The reference runs what transformers saves. Cistern gets that, or `rewrite` of it."""

    family: str
    settings: dict
    rewrite: Callable[[Path, Path], Path] | None = None
    reference: type[Reference] = Reference
    flags: tuple = ()
    cpu_lengths: tuple = (1, 17, 300)
    gpu_lengths: tuple = (2, 60)

    def save(self, folder):
        """Returns the folder to serve, and the reference's."""
        settings = {"vocab_size": VOCAB_SIZE, **OWN_TOKENS, **self.settings}
        saved = save_checkpoint(folder / "saved", self.family, **settings)
        return self.rewrite(saved, folder / "rewritten") if self.rewrite else saved, saved


def heads(count, kv_count, size):
    return {"num_attention_heads": count, "num_key_value_heads": kv_count, "head_dim": size}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def longrope(num_pairs, **settings):
    factors = {
        "short_factor": [1 + pair / 50 for pair in range(num_pairs)],
        "long_factor": [1 + pair / 3 for pair in range(num_pairs)],
    }
    return {"original_max_position_embeddings": UNSCALED, **rope("longrope", **factors, **settings)}


def untie_head(saved, _):
    """Stores a head that is not the table, though config.json says that they are tied."""
    table = "model.embed_tokens.weight"
    edit_weights(saved, lambda weights: weights | {"lm_head.weight": weights[table].flip(0)})
    return saved


def name_as_published(saved, folder):
    """Gemma 3's files have `language_model.model.` in front, whatever transformers now saves."""
    edit_weights(
        shutil.copytree(saved, folder),
        lambda weights: {
            re.sub(r"^model\.language_model\.", "language_model.model.", name): weight
            for name, weight in weights.items()
        },
    )
    assert b'"language_model.model.layers.0.' in (folder / "model.safetensors").read_bytes()
    return folder


def overflow_f16(saved, _):
    """Makes each MLP's output far larger than 65,504. The norm after it hides the factor."""
    edit_weights(
        saved,
        lambda weights: {
            name: weight * 1024 if "up_proj" in name or "down_proj" in name else weight
            for name, weight in weights.items()
        },
    )
    return saved


GEMMA = {
    "tie_word_embeddings": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 168,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
GPT2 = {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 512}
ALIBI = {"rewrite": partial(rewrite_as_baichuan, alibi=True), "reference": AlibiReference}

# Heads have the sizes of published models.
CASES = {
    "llama3": Case(
        "llama",
        heads(2, 1, 128)
        | rope("llama3", **LLAMA3_ROPE | {"original_max_position_embeddings": UNSCALED}),
    ),
    "mistral": Case("mistral", heads(4, 2, 64) | {"sliding_window": WINDOW}),
    # Transformers takes the long factors only for a long sequence, so each half is checked alone.
    "phi3-long": Case(
        "phi3",
        {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": WINDOW} | longrope(48),
        flags=("--max-model-len", 512),
        cpu_lengths=(UNSCALED, 300),
        gpu_lengths=(60,),
    ),
    "phi3-short-partial": Case(
        "phi3",
        {"hidden_size": 256, "tie_word_embeddings": True}
        | longrope(24, partial_rotary_factor=0.75),
        cpu_lengths=(1, UNSCALED - 12),
        gpu_lengths=(2, UNSCALED - 6),
    ),
    "qwen2-yarn-window": Case(
        "qwen2",
        heads(4, 2, 64)
        | rope("yarn", factor=16.0, original_max_position_embeddings=UNSCALED)
        | {"max_position_embeddings": UNSCALED}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": Case("qwen3", heads(4, 2, 128) | {"attention_bias": True, "dtype": "float16"}),
    "gemma3-text-overflowing-f16": Case(
        "gemma3_text", heads(2, 1, 256) | GEMMA | {"dtype": "float16"}, overflow_f16
    ),
    "gemma3-with-vision": Case("gemma3", heads(2, 2, 64) | GEMMA),
    "gpt2": Case("gpt2", GPT2 | {"dtype": "float32"}),
    "gpt2-other-settings": Case(
        "gpt2",
        GPT2
        | {"n_inner": 72, "activation_function": "gelu", "tie_word_embeddings": False}
        | {"scale_attn_by_inverse_layer_idx": True, "dtype": "float16"},
    ),
    "internlm2": Case(
        "llama",
        {"hidden_size": 384, "attention_bias": True}
        | heads(6, 3, 64)
        | rope("dynamic", factor=2.0),
        rewrite_as_internlm2,
    ),
    "baichuan-7b": Case(
        "llama", {"hidden_size": 128, "dtype": "float16"} | heads(2, 2, 64), rewrite_as_baichuan
    ),
    "baichuan-13b": Case("llama", {"hidden_size": 192} | heads(3, 3, 64), **ALIBI),
}
CPU_CASES = CASES | {
    "baichuan-13b-40-heads": Case("llama", {"hidden_size": 160} | heads(40, 40, 4), **ALIBI),
    "internlm2-one-group": Case("llama", heads(4, 1, 16), rewrite_as_internlm2),
    "gemma3-as-published": Case("gemma3", heads(2, 2, 64) | GEMMA, name_as_published),
    "llama-tied-in-name-only": Case("llama", {"tie_word_embeddings": True}, untie_head),
    "llama-linear-past-its-length": Case(
        "llama",
        rope("linear", factor=16.0) | {"max_position_embeddings": UNSCALED},
        flags=("--max-model-len", 512),
    ),
    "llama-yarn-other-settings": Case(
        "llama",
        heads(2, 2, 32)
        | rope(
            "yarn",
            factor=4.0,
            original_max_position_embeddings=128,
            beta_fast=8.0,
            beta_slow=2.0,
            truncate=False,
            mscale=2.0,
            mscale_all_dim=0.5,
        ),
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: CPU_CASES[name].save(tmp_path_factory.mktemp(name)))


def prompts_of(lengths):
    return [random_tokens(length, length, VOCAB_SIZE) for length in lengths]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", CPU_CASES)
def test_matches_its_reference(serve, folders, name, ranks):
    case, (model, saved) = CPU_CASES[name], folders(name)
    flags = ("--kv-cache-dtype", "f32", "--tensor-parallel-size", ranks, *case.flags)
    answers = transcripts(serve(*flags, model=model).client, prompts_of(case.cpu_lengths))
    reference = case.reference(saved)
    worst = max(reference.error(*each) for each in answers)
    print(f"{name} on {ranks}: within {worst:.1e}")
    assert worst < F32_TOLERANCE


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in CASES]
    + [(name, 2) for name in ("gemma3-text-overflowing-f16", "gpt2", "baichuan-13b")],
)
def test_is_near_fp32_on_a_gpu_and_allocates_nothing(serve_cuda, folders, name, ranks):
    case, (model, saved) = CASES[name], folders(name)
    server = on_gpus(serve_cuda, ranks, "--max-num-seqs", 2, *case.flags, model=model)
    prompts = prompts_of(case.gpu_lengths)
    with server.counting() as rises:
        choices = server.run_together(
            (each, on_cuda.SCORED | {"max_tokens": 6}) for each in prompts
        )
    on_cuda.assert_near_fp32(saved, zip(prompts, (one for (one,) in choices)), case.reference)
    assert rises["device_allocations"] == 0
    assert "plain kernel" not in server.log()


@pytest.mark.parametrize("name", ["gemma3-text-overflowing-f16", "gpt2", "baichuan-13b"])
def test_same_bits_in_every_way(serve, folders, name):
    model, _ = folders(name)
    prompt, *others = prompts_of([250, 100, 101])
    fields = same_bits.SCORED | {"max_tokens": 60}
    alone = assert_same_bits_in_every_way(
        serve("--kv-cache-tokens", 512, model=model),
        prompt,
        fields,
        [(each, {"max_tokens": 90, "ignore_eos": True}) for each in others],
    )
    chunked = serve("--max-num-batched-tokens", 7, "--threads", 3, model=model)
    assert chunked.client.generate(prompt, **fields) == alone


def test_short_sequence_keeps_the_long_factors_that_the_context_chose(serve, folders):
    server = serve(*CASES["phi3-long"].flags, model=folders("phi3-long")[0])
    (prompt,) = prompts_of([3 * UNSCALED])
    fields = {"max_tokens": 1, "prompt_logprobs": {"top": 5}}
    short = server.client.generate(prompt[:10], **fields).prompt_logprobs
    assert short == server.client.generate(prompt, **fields).prompt_logprobs[:9]


def assert_loading_had_no_peak(server):
    server.assert_within_plan()
    workers = slice(1, 1 + len(server.workers()))
    peaks, now = (server.memory_by_process(name)[workers] for name in ("VmHWM", "VmRSS"))
    print(f"workers' peaks are {(sum(peaks) - sum(now)) / MIB:.1f} MiB over what they hold")
    assert sum(peaks) - sum(now) < 2 * MIB


# In each, the tensor that must be rearranged has 24 MiB or more.
WIDE = {"hidden_size": 2048, "num_hidden_layers": 1} | heads(16, 16, 128)
LARGE_CASES = {
    "transposed": Case("gpt2", GPT2 | {"n_embd": 2048, "n_head": 16, "n_layer": 1, "n_inner": 96}),
    "interleaved": Case("llama", WIDE, rewrite_as_internlm2),
    "normalised": Case("llama", WIDE | {"vocab_size": 6200}, rewrite_as_baichuan),
}


@pytest.mark.parametrize("name", LARGE_CASES)
def test_weights_larger_than_the_buffer_load_within_the_plan(serve, tmp_path, name):
    model, saved = LARGE_CASES[name].save(tmp_path)
    reference = Reference(saved)
    for ranks in (1, 2):
        server = serve("--kv-cache-dtype", "f32", "--tensor-parallel-size", ranks, model=model)
        assert_loading_had_no_peak(server)
        (answer,) = transcripts(server.client, prompts_of([20]))
        assert reference.error(*answer) < F32_TOLERANCE


def test_published_gpt2_matches_fp32(serve, hub_file):
    names = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json")
    (folder,) = {hub_file("openai-community/gpt2", name).parent for name in names}
    reference = Reference(folder)
    prompts = [prompt for prompt in PROMPTS if isinstance(prompt, str)]
    for ranks, some in ((1, prompts), (2, prompts[:4])):
        server = serve("--kv-cache-dtype", "f32", "--tensor-parallel-size", ranks, model=folder)
        assert_loading_had_no_peak(server)
        worst = max(reference.error(*each) for each in transcripts(server.client, some))
        print(f"GPT-2 on {ranks}: within {worst:.1e}")
        assert worst < F32_TOLERANCE
