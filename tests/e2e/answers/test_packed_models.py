"""AWQ, GPTQ, FP8 and compressed-tensors models, against transformers on the same values."""

import shutil
from functools import cache, partial

import numpy as np
import pytest

from tests.e2e.answers import same_bits
from tests.e2e.answers.same_bits import assert_same_bits_in_every_way
from tests.e2e.answers.transcripts import F32_TOLERANCE, transcripts
from tests.e2e.checkpoints import edit_weights, save_checkpoint
from tests.e2e.models import random_tokens
from tests.e2e.packed_checkpoints import (
    LAYERS,
    LAYERS_AND_HEAD,
    pack_awq,
    pack_compressed,
    pack_fp8_blocks,
    pack_gptq,
    write_dequantized,
)
from tests.e2e.reference import Reference, table

VOCAB_SIZE = 512
# Two ranks cut the MLP inside a group, and three have unequal shares.
SHAPE = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 320}
TOKENS = {"pad_token_id": 0, "bos_token_id": 257, "eos_token_id": 258}
EXACT = ("--dtype", "float32", "--kv-cache-dtype", "f32")

W8A8 = {
    "targets": ["re:.*(k_proj|down_proj|lm_head)"],
    "weights": {"strategy": "channel"},
    "input_activations": {"strategy": "token", "dynamic": True},
}
W4A16 = {"targets": ["Linear", "Embedding"], "weights": {"num_bits": 4, "group_size": 64}}

# The family, what differs from SHAPE, and what packs it.
CASES = {
    "awq": (
        "qwen2",
        {},
        partial(pack_awq, modules=rf"(?!.*k_proj){LAYERS}", modules_to_not_convert=["k_proj"]),
    ),
    "gptq-ordered": (
        "llama",
        {},
        partial(
            pack_gptq,
            modules=LAYERS_AND_HEAD,
            lm_head=True,
            desc_act=True,
            sym=False,
            group_size=96,
        ),
    ),
    "gptq-ordered-fused": ("phi3", TOKENS, partial(pack_gptq, bits=8, desc_act=True)),
    "fp8": ("phi3", TOKENS, partial(pack_fp8_blocks, block=[64, 64])),
    "compressed": ("llama", {}, lambda folder: pack_compressed(folder, W4A16, W8A8, ignore=[])),
    # Its matrices pass through the loader's buffer in many batches.
    "awq-wide": ("llama", {"intermediate_size": 8256, "num_hidden_layers": 1}, pack_awq),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """models(case) is the folder to serve, and the reference."""

    @cache
    def make(case):
        family, settings, pack = CASES[case]
        root = tmp_path_factory.mktemp(case)
        plain = save_checkpoint(root / "plain", family, **SHAPE | settings)
        folder = shutil.copytree(plain, root / "packed")
        return folder, Reference(write_dequantized(plain, pack(folder), root / "dequantized"))

    return make


def prompts_of(*lengths):
    return [random_tokens(count, seed=count, vocab_size=VOCAB_SIZE) for count in lengths]


@pytest.mark.parametrize(
    ("case", "ranks"), [*((case, ranks) for case in CASES for ranks in (1, 2)), ("gptq-ordered", 3)]
)
def test_float32_matches_transformers_on_the_same_values(serve, models, case, ranks):
    folder, reference = models(case)
    server = serve(*EXACT, "--tensor-parallel-size", ranks, model=folder)
    worst = max(reference.error(*each) for each in transcripts(server.client, prompts_of(1, 70)))
    print(f"{case} on {ranks}: within {worst:.1e}")
    assert worst < F32_TOLERANCE
    server.assert_within_plan()


@pytest.mark.parametrize(
    ("case", "ranks"),
    [("awq", 1), ("gptq-ordered", 1), ("gptq-ordered", 2), ("fp8", 1), ("compressed", 1)],
)
def test_default_arithmetic_is_near_that_and_has_the_same_bits_in_a_batch(
    serve, models, case, ranks
):
    folder, reference = models(case)
    server = serve("--kv-cache-tokens", 512, "--tensor-parallel-size", ranks, model=folder)
    prompt, *others = prompts_of(250, 100, 101)
    alone = assert_same_bits_in_every_way(
        server,
        prompt,
        same_bits.SCORED | {"max_tokens": 60},
        [(each, {"max_tokens": 90, "ignore_eos": True}) for each in others],
    )
    reported = alone.prompt_logprobs + alone.logprobs
    errors = np.abs(table(reported) - reference.logprobs(prompt + alone.tokens, reported))
    print(f"{case} on {ranks}: mean {errors.mean():.1e}, most {errors.max():.1e}")
    # Random weights magnify the rounding of activations, to a mean of up to 0.05.
    assert errors.mean() < 0.1
    assert errors.max() < 0.75


def test_fault_that_only_loading_finds_stops_start_up_with_one_line(refusal, models, tmp_path):
    folder = shutil.copytree(models("awq")[0], tmp_path / "model")
    name = "model.layers.1.mlp.up_proj.scales"
    edit_weights(folder, lambda weights: weights | {name: weights[name] / 0})
    last = refusal(folder).splitlines()[-1]
    assert f"model.safetensors: tensor {name} has a scale that is infinite" in last
