"""Files that the `gguf` package writes: each unpacks exactly, or is refused in one line."""

import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.common.model.dumped_weights import dump_weights, refusal_of
from tests.e2e.gguf_models import TYPES, Stored, interleaved, tiny_gguf
from tests.e2e.models import TinyModel

SMALL = TinyModel(vocab_size=300, hidden_size=32, intermediate_size=64, heads=2, kv_heads=1)
UP = "blk.0.ffn_up.weight"
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


def floats(*shape):
    return Stored(np.ones(shape, np.float32))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("small"), SMALL)[0]


@pytest.fixture
def assert_loads(build_dir, small):
    """Checks that a path gives every tensor of `model` the values that the package gives."""

    def check(path, model=small, head_size=16):
        dumped = dump_weights(build_dir, path)
        assert dumped.keys() == model.tensors.keys()
        for name, tensor in model.tensors.items():
            values = dumped[name].values
            if model.architecture == "llama" and ("attn_q." in name or "attn_k." in name):
                values = interleaved(values, head_size)
            expected = tensor.values().reshape(len(values), -1)
            assert np.array_equal(values, expected, equal_nan=True), name
            assert dumped[name].bytes_in_memory <= 1.1 * tensor.data.nbytes

    return check


@pytest.fixture
def refusal(build_dir):
    def run(path, about=None):
        line = refusal_of(build_dir, path)
        assert line.startswith(f"{about or path}: ")
        return line

    return run


@pytest.mark.parametrize("kind", TYPES)
def test_any_bytes_of_a_type_unpack_as_in_the_package(assert_loads, tmp_path, kind):
    """Random scales include subnormal numbers, infinities and NaNs."""
    shape = replace(SMALL, hidden_size=256, intermediate_size=2048, layers=1)
    model, _ = tiny_gguf(tmp_path / "text", shape)
    matrices = {
        name: Stored.random_bytes(kind, *tensor.data.shape, seed)
        for seed, (name, tensor) in enumerate(model.tensors.items())
        if tensor.data.ndim == 2
    }
    model = model.changed(tensors=matrices)
    assert_loads(model.write(tmp_path / "model.gguf"), model, head_size=128)


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_stacked_queries_and_keys_are_interleaved_but_values_are_not(build_dir, tmp_path, kind):
    model, values = tiny_gguf(tmp_path / "text", replace(SMALL, layers=1), lambda _: kind)
    names = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    stack = Stored(np.concatenate([model.tensors[name].data for name in names]), kind)
    model = model.changed(tensors={**dict.fromkeys(names), "blk.0.attn_qkv.weight": stack})
    dumped = dump_weights(build_dir, model.write(tmp_path / "model.gguf"))
    expected = [values[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"]
    assert np.array_equal(dumped["blk.0.attn_qkv.weight"].values, np.concatenate(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"alignment": 4096},
        {"split_max_tensors": 8},
        {"split_max_tensors": 8, "small_first_shard": True},
    ],
    ids=str,
)
def test_a_model_is_found_by_its_file_or_folder(assert_loads, small, tmp_path, options):
    first = small.write(tmp_path / "model.gguf", **options)
    for other in ("mmproj-model-f16.gguf", "imatrix.gguf", "._model.gguf", "config.json"):
        (tmp_path / other).write_text("{}")
    assert_loads(first)
    assert_loads(tmp_path)


def test_version_2_loads_without_an_extension(assert_loads, small, tmp_path):
    data = small.write(tmp_path / "model.gguf").read_bytes()
    (tmp_path / "sha256-0a1b").write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    assert_loads(tmp_path / "sha256-0a1b")


def test_a_checkpoint_is_taken_before_a_gguf_file_beside_it(build_dir, small, tmp_path):
    small.write(SMALL.write(tmp_path) / "model.gguf")
    assert "model.norm.weight" in dump_weights(build_dir, tmp_path)


def test_several_models_in_a_folder_are_listed(refusal, small, tmp_path):
    small.write(tmp_path / "a-Q4_0.gguf")
    small.write(tmp_path / "a-Q8_0.gguf", split_max_tensors=8)
    assert refusal(tmp_path).endswith(
        "has 2 GGUF models, so name one of their files: a-Q4_0.gguf, a-Q8_0-00001-of-00003.gguf"
    )


def test_settings_that_change_nothing_pass(assert_loads, small, tmp_path):
    settings = {
        "expert_count": 0,
        "final_logit_softcapping": 0.0,
        "use_parallel_residual": False,
        "attention.causal": True,
        "attention.head_count": [2, 2],
        "attention.sliding_window": SMALL.context,
        "rope.scaling.type": "none",
        "rope.scaling.finetuned": True,
        "tensor_data_layout": "Meta AI original pth",
    }
    model = small.changed(settings, other_keys={"quantize.imatrix.file": "a", "anyone.note": 1})
    assert_loads(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    "value", [1.138629436111989, 0.8782488562869419], ids=["usual", "DeepSeek"]
)
def test_a_yarn_attention_factor_that_changes_nothing_passes(assert_loads, small, tmp_path, value):
    model = small.changed(YARN | {"rope.scaling.yarn_attn_factor": value})
    assert_loads(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_count": None}, "llama.block_count is missing"),
        ({"block_count": "2"}, "llama.block_count must be one integer, but is one string"),
        ({"block_count": 0}, "llama.block_count: expected an integer from 1 to 1024, found 0"),
        ({"block_count": 3}, "tensor blk.2.attn_norm.weight is missing"),
        ({"block_count": 1}, "tensor blk.1.attn_k.weight has no place in the llama model"),
        ({"attention.head_count": 0}, "llama.attention.head_count: expected an integer"),
        ({"attention.head_count_kv": 3}, "_kv: 3 does not divide llama.attention.head_count, 2"),
        ({"feed_forward_length": 96}, "has shape [64, 32], but the metadata implies [96, 32]"),
        ({"feed_forward_length": [64, 96]}, "layers of different shapes are not supported"),
        ({"attention.value_length": 8}, "value_length: must be the same as the keys' length"),
        ({"attention.layer_norm_rms_epsilon": np.nan}, "rms_epsilon: expected a positive number"),
        ({"attention.causal": False}, "this model does not generate text"),
        ({"attention.sliding_window": 8}, "sliding_window: is not supported in this architecture"),
        ({"pooling_type": 3}, "marks an embedding or reranking model"),
        ({"expert_count": 8}, "this llama model is a mixture of 8 experts"),
        ({"logit_scale": 2.0}, "llama.logit_scale is not supported, and leaving it out could"),
        ({"rope.dimension_count": 8}, "dimension_count: must be the size of a head"),
        ({"rope.scaling.type": "cubic"}, 'llama.rope.scaling.type: "cubic" is not supported'),
        ({"rope.scaling.type": "longrope"}, "tensor rope_factors_short.weight is missing"),
        ({"rope.scaling.factor": -2.0}, "llama.rope.scaling.factor: expected a positive number"),
        ({"rope.scaling.attn_factor": 2.0}, "attn_factor: is 2, but only 1 is supported"),
        (YARN | {"rope.scaling.yarn_attn_factor": 1.0}, "is 1, but only 1.13863 and its inverse"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_named(refusal, small, tmp_path, settings, cause):
    assert cause in refusal(small.changed(settings).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, None, "is missing"),
        ("token_embd.weight", None, "is missing"),
        (UP, Stored.random_bytes("MXFP4", 64, 32), "has type MXFP4, which is not supported"),
        ("output_norm.weight", Stored(np.zeros(34, np.uint8), "Q8_0"), "has type Q8_0, which is"),
        ("output.bias", floats(300), "has no place"),
        ("blk.1.attn_q.bias", floats(32), "has no place"),
        ("rope_freqs.weight", floats(7), "must be 8 numbers of type F32"),
        ("rope_freqs.weight", Stored(np.zeros(8, np.float32)), "has a factor that is not"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(refusal, small, tmp_path, name, tensor, cause):
    model = small.changed(tensors={name: tensor})
    assert f"tensor {name} {cause}" in refusal(model.write(tmp_path / "model.gguf"))


def test_every_other_type_is_refused_by_its_name(refusal, tmp_path):
    model, _ = tiny_gguf(tmp_path / "text", replace(SMALL, hidden_size=256, layers=1))
    # The package has Q8_1's size from before its scales became f16.
    for kind in {each.name for each in gguf.GGMLQuantizationType} - {*TYPES, "Q8_1"}:
        other = model.changed(tensors={UP: Stored.random_bytes(kind, 64, 256)})
        assert f"tensor {UP} has type {kind}, which" in refusal(other.write(tmp_path / "a.gguf"))


def test_what_is_not_a_supported_model_is_named(refusal, small, tmp_path):
    def cause(model):
        return refusal(model.write(tmp_path / "model.gguf"))

    assert '"mamba" is not supported (supported: b' in cause(replace(small, architecture="mamba"))
    assert "must be 32 or 40" in cause(replace(small, architecture="baichuan"))
    gemma = replace(small, architecture="gemma3")
    assert "Ollama's own layout" in cause(gemma.changed({"rope.local.freq_base": 1e4}))
    assert "Ollama's own layout" in cause(gemma.changed({"vision.block_count": 27}))
    assert "is an adapter" in cause(small.changed(other_keys={"general.type": "adapter"}))
    assert "not a language model" in cause(small.changed(other_keys={"general.type": "mmproj"}))
    assert "big-endian" in refusal(small.write(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


def put(after, skip, kind, value):
    """Overwrites the field that starts `skip` bytes past some text."""

    def edit(data):
        at = data.index(after.encode()) + len(after) + skip
        return data[:at] + struct.pack("<" + kind, value) + data[at + struct.calcsize(kind) :]

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda _: b"", "cut short at 0 bytes, in its header"),
        (lambda data: data[:1000], "cut short at 1000 bytes, in its header; download it again"),
        (lambda data: data[:-1], "bytes; download it again"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (lambda _: b"<!DOCTYPE html>", "not a GGUF file"),
        (put("GGUF", 0, "I", 1), "GGUF version 1 is not supported (supported: 2, 3)"),
        (put("GGUF", 0, "I", 4), "GGUF version 4 is not supported"),
        (put("GGUF", 4, "Q", 1 << 63), "tensors are over the limit of 16384"),
        (put("GGUF", 12, "Q", 4097), "its 4097 keys are over the limit of 4096"),
        (put("GGUF", 20, "Q", 257), "the name of key 1 has 257 bytes"),
        (put("general.architecture", 0, "I", 13), "key general.architecture: unknown type 13"),
        (put("general.architecture", 4, "q", -1), "damaged, or over the limit of 134217728 bytes"),
        (put("ggml.tokens", 4, "I", 9), "arrays of arrays are not supported"),
        (put("ggml.tokens", 8, "Q", 1 << 40), "elements are over the limit of 4194304"),
        (put("general.alignment", 4, "I", 48), "is 48, but must be a power of two"),
        (put(UP, 0, "I", 5), "its 5 dimensions are over the limit of 4"),
        (put(UP, 12, "q", -1), "its size is over the limit"),
        (put(UP, 20, "I", 99), f"tensor {UP}: unknown type 99"),
        (put(UP, 20, "I", 12), "its rows of 32 are not whole Q4_K blocks of 256"),
        (put(UP, 24, "Q", 8), "does not start at a multiple of the alignment, which is 32"),
        (put(UP, 24, "Q", 32), f"tensors token_embd.weight and {UP} overlap"),
        (put(UP, 24, "q", -32), "its offset is over the limit"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), f"{UP} is listed twice"),
        (
            lambda data: data.replace(b"general.alignment", b"llama.block_count"),
            "key llama.block_count is listed twice",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(refusal, small, tmp_path, edit, cause):
    file = small.write(tmp_path / "model.gguf", alignment=32)
    file.write_bytes(edit(file.read_bytes()))
    assert cause in refusal(file)


def test_parts_must_all_be_there_and_belong_together(refusal, small, tmp_path):
    small.write(tmp_path / "a.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert refusal(second).endswith("part 2 of 3 of a split model; name the first, " + first.name)
    for part, cause in ((first, "must end in -00001-of-00003.gguf"), (third, "name the first")):
        (tmp_path / "renamed").write_bytes(part.read_bytes())
        assert cause in refusal(tmp_path / "renamed")

    whole = third.read_bytes()
    for data, about, cause in [
        (whole[:-1], third, "cut short"),
        (put("split.no", 4, "H", 1)(whole), third, "says that it is part 2 of 3"),
        (put("split.count", 4, "H", 300)(whole), third, "at most 256 parts"),
        (second.read_bytes(), second, f"is also in {third.name}"),
    ]:
        third.write_bytes(data)
        assert cause in refusal(first, about)

    third.write_bytes(whole)
    for part in (first, second, third):
        part.write_bytes(put("split.tensors.count", 4, "i", 22)(part.read_bytes()))
    assert "split.tensors.count is 22, but the parts have 21 tensors" in refusal(first)
    third.unlink()
    assert "is missing, and is part 3 of the model's 3" in refusal(tmp_path, third)
