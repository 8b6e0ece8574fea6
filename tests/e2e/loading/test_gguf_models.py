"""Servers on GGUF files, against transformers on the values that those files hold."""

import itertools
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.e2e.answers import same_bits
from tests.e2e.answers.same_bits import assert_same_bits_in_every_way
from tests.e2e.answers.transcripts import F32_TOLERANCE, transcripts
from tests.e2e.checkpoints import LLAMA3_ROPE, save_checkpoint
from tests.e2e.client import pb
from tests.e2e.gguf_models import TYPES, Stored, convert, tiny_gguf
from tests.e2e.live_streams import POOL_TOKENS, live_streams, undisturbed
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reference import AlibiReference, Reference
from tests.e2e.workers.answer import answer

pytestmark = pytest.mark.long

EXACT = ("--dtype", "float32", "--kv-cache-dtype", "f32")
VOCAB_SIZE = 509
THETA = 500.0
UNSCALED = 32  # The context before RoPE's scaling.
WINDOW = 21
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
SHORT_TYPES = ("Q8_0", "F16", "Q4_0", "Q5_1", "BF16", "IQ4_NL", "Q4_1", "Q5_0")


def in_turn(types):
    cycle = itertools.cycle(types)
    return lambda _: next(cycle)


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": THETA, **settings}}


def llama3_factors(saved):
    """How much transformers slows each pair."""
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(saved))[0].numpy()
    return {"rope_freqs.weight": THETA ** -(np.arange(len(scaled)) / len(scaled)) / scaled}


SHORT_FACTORS = [1 + pair / 50 for pair in range(12)]
LONG_FACTORS = [1 + pair / 3 for pair in range(12)]


@dataclass(frozen=True)
class Case:
    """`config` makes transformers' model, and `keys` say the same in GGUF."""

    architecture: str
    family: str
    config: dict
    keys: dict = field(default_factory=dict)
    factors: Callable[..., dict] = lambda _: {}
    types: tuple = SHORT_TYPES
    reference: type[Reference] = Reference
    flags: tuple = ()
    lengths: tuple = (1, 70)

    def save(self, folder):
        """Returns the GGUF model, and a folder with the same values for transformers."""
        tokens = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        saved = save_checkpoint(folder, self.family, "float32", **tokens, **self.config)
        file = saved / "model.safetensors"
        model, values = convert(saved, load_file(file), self.architecture, in_turn(self.types))
        if self.architecture == "baichuan":
            head = values["lm_head.weight"]
            values["lm_head.weight"] = head / np.linalg.norm(head, axis=1, keepdims=True)
        save_file(values, file, {"format": "pt"})
        factors = {name: Stored(np.float32(each)) for name, each in self.factors(saved).items()}
        return model.changed(self.keys, factors), saved


BASE = {"rope.freq_base": THETA}
PHI3 = Case(
    "phi3",
    "phi3",
    {"hidden_size": 128, "sliding_window": WINDOW, "original_max_position_embeddings": UNSCALED}
    | rope(
        "longrope", short_factor=SHORT_FACTORS, long_factor=LONG_FACTORS, partial_rotary_factor=0.75
    ),
    BASE
    | {
        "attention.sliding_window": WINDOW,
        "rope.dimension_count": 24,
        "rope.scaling.original_context_length": UNSCALED,
        "rope.scaling.attn_factor": math.sqrt(1 + math.log(512 / UNSCALED) / math.log(UNSCALED)),
    },
    lambda _: {
        "rope_factors_short.weight": SHORT_FACTORS,
        "rope_factors_long.weight": LONG_FACTORS,
    },
)
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": THETA, "factor": 8.0},
}
GEMMA = Case(
    "gemma3",
    "gemma3_text",
    {"num_hidden_layers": 7, "head_dim": 32, "query_pre_attn_scalar": 32}
    | {"tie_word_embeddings": True, "sliding_window": WINDOW, "rope_parameters": GEMMA_ROPES},
    BASE
    | {"attention.sliding_window": WINDOW, "rope.freq_base_swa": 100.0}
    | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
)
SLIDING_27B = [layer % 3 == 0 for layer in range(62)]
THIN = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}

CASES = {
    "llama3-in-every-type": Case(
        "llama",
        "llama",
        WIDE | rope("llama3", **LLAMA3_ROPE) | {"attention_bias": True, "mlp_bias": True},
        BASE,
        llama3_factors,
        TYPES,
    ),
    "llama-tied-linear": Case(
        "llama",
        "llama",
        WIDE | rope("linear", factor=4.0) | {"tie_word_embeddings": True},
        BASE | {"rope.scale_linear": 4.0},
        types=("Q6_K", "Q4_K", "IQ4_XS", "Q5_K"),
    ),
    "qwen2-yarn": Case(
        "qwen2",
        "qwen2",
        rope("yarn", factor=16.0, original_max_position_embeddings=UNSCALED, beta_fast=4.0),
        BASE
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
        | {"rope.scaling.original_context_length": UNSCALED, "rope.scaling.yarn_beta_fast": 4.0},
    ),
    "qwen3": Case("qwen3", "qwen3", {"head_dim": 32} | rope(), BASE),
    "gemma3": GEMMA,
    "gemma3-27b-with-a-list-of-windows": replace(
        GEMMA,
        config=GEMMA.config
        | THIN
        | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}
        | {"layer_types": [f"{'sliding' if each else 'full'}_attention" for each in SLIDING_27B]},
        keys=GEMMA.keys | {"attention.sliding_window_pattern": SLIDING_27B},
    ),
    "phi3-short": replace(PHI3, lengths=(1, UNSCALED - 12)),
    "phi3-long": replace(PHI3, lengths=(70,), flags=("--max-model-len", 512)),
    "gpt2": Case("gpt2", "gpt2", {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 512}),
    "internlm2": Case("internlm2", "llama", rope(), BASE),
    "baichuan-7b": Case("baichuan", "llama", THIN | {"num_hidden_layers": 32}),
    "baichuan-13b": Case(
        "baichuan", "llama", THIN | {"num_hidden_layers": 40}, reference=AlibiReference
    ),
}
ON_TWO_RANKS = ("llama3-in-every-type", "llama-tied-linear", "gpt2")


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(serve, tmp_path, name):
    case = CASES[name]
    model, saved = case.save(tmp_path / "saved")
    reference = case.reference(saved)
    prompts = [random_tokens(length, length, VOCAB_SIZE) for length in case.lengths]
    runs = {1: model.write(tmp_path / "whole.gguf")}
    if name in ON_TWO_RANKS:
        runs[2] = model.write(tmp_path / "split/model.gguf", split_max_tensors=10).parent
    for ranks, path in runs.items():
        server = serve(*EXACT, "--tensor-parallel-size", ranks, *case.flags, model=path)
        worst = max(reference.error(*each) for each in transcripts(server.client, prompts))
        print(f"{name} on {ranks}: within {worst:.1e}")
        assert worst < F32_TOLERANCE


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    shape = TinyModel(hidden_size=256, intermediate_size=256)
    return tiny_gguf(tmp_path_factory.mktemp("text"), shape, in_turn(TYPES[::-1]))[0]


def identity(server):
    return server.client.inference.GetModelInfo(pb.GetModelInfoRequest()).identity


def test_same_bits_in_every_way_and_after_sleep(serve, mixed, tmp_path):
    server = serve("--kv-cache-tokens", 512, model=mixed.write(tmp_path / "model.gguf"))
    prompt, *others = (random_tokens(length, length) for length in (250, 100, 101))
    fields = same_bits.SCORED | {"max_tokens": 60}
    crowd = [(each, {"max_tokens": 90, "ignore_eos": True}) for each in others]
    alone = assert_same_bits_in_every_way(server, prompt, fields, crowd)
    server.client.sleep()
    server.client.wake()
    assert server.client.generate(prompt, **fields) == alone
    server.assert_within_plan()


def test_streams_survive_a_killed_rank_of_a_split_model_in_a_cache(serve, mixed, tmp_path):
    """As in the Hugging Face cache, each part's name is a link to a file without an extension."""
    first = mixed.write(tmp_path / "snapshot/model.gguf", split_max_tensors=10)
    for number, part in enumerate(sorted(first.parent.iterdir())):
        part.symlink_to(f"../{part.rename(tmp_path / f'blob{number}').name}")
    (tmp_path / "current").symlink_to(first)
    flags = ("--tensor-parallel-size", 2, "--kv-cache-tokens", POOL_TOKENS)
    server = serve(*flags, model=tmp_path / "current")
    expected = undisturbed(server, 2)
    epoch = server.status()["epoch"]
    with live_streams(server, 2) as choices:
        server.workers()[-1].kill()
    assert choices == expected
    assert server.status()["epoch"] > epoch


def test_a_remote_worker_may_have_a_copy_in_other_files(
    serve, attach, start_worker, mixed, tmp_path
):
    whole = mixed.write(tmp_path / "model.gguf")
    split = mixed.write(tmp_path / "split/model.gguf", split_max_tensors=5, small_first_shard=True)
    remote, local = attach([start_worker("--model", split)], model=whole), serve(model=split)
    assert answer(remote) == answer(local)
    assert identity(remote) == identity(local)


@pytest.mark.parametrize("change", ["setting", "sampled row", "other row"])
def test_a_remote_worker_with_another_model_is_refused(
    refusal, start_worker, token, mixed, tmp_path, change
):
    name = "token_embd.weight"
    table = mixed.tensors[name].data.copy()
    table[0 if change == "sampled row" else 7, -1] ^= change != "setting"
    other = mixed.changed(
        {"rope.freq_base": THETA} if change == "setting" else {},
        {name: replace(mixed.tensors[name], data=table)},
    )
    worker = start_worker("--model", other.write(tmp_path / "other.gguf"))
    flags = ("--workers", worker.address, "--worker-token-file", token, "--kv-cache-tokens", 2048)
    message = refusal(mixed.write(tmp_path / "model.gguf"), *flags).splitlines()[-1]
    assert "is not the model that the scheduler has" in message
    assert ("what it loaded" in message) == (change == "other row")


def test_a_cut_or_inconsistent_file_gives_one_line(refusal, mixed, tmp_path):
    file = mixed.changed({"feed_forward_length": 512}).write(tmp_path / "model.gguf")
    (line,) = refusal(file).splitlines()
    assert f"{file}: tensor blk.0.ffn_gate.weight has shape [256, 256], but the meta" in line

    size = mixed.write(file).stat().st_size
    with file.open("r+b") as cut:
        cut.truncate(size // 2)
    (line,) = refusal(shutil.move(file, tmp_path / "sha256-0a1b")).splitlines()
    assert line.endswith(
        f"sha256-0a1b: cut short at {size // 2} of {size} bytes; download it again"
    )
