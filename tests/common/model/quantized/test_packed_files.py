"""AWQ, GPTQ, FP8 and compressed-tensors checkpoints: their values, their sizes and their faults."""

import json
import math
import shutil
from functools import cache, partial

import numpy as np
import pytest

from tests.common.model.dumped_weights import dump_weights, expected_bytes, refusal_of
from tests.e2e.checkpoints import convert_to_torch, edit_weights, save_checkpoint
from tests.e2e.commands import run_cistern
from tests.e2e.models import shape, write_json, write_tokenizer
from tests.e2e.packed_checkpoints import (
    LAYERS,
    LAYERS_AND_HEAD,
    edit_config,
    pack_awq,
    pack_compressed,
    pack_fp8_blocks,
    pack_fp8_rows,
    pack_gptq,
)

SHAPE = {"vocab_size": 288, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
TOKENS = {"pad_token_id": 0, "bos_token_id": 257, "eos_token_id": 258}
MODELS = {
    "llama": ("llama", SHAPE),
    "tied": ("llama", SHAPE | {"tie_word_embeddings": True}),
    "ragged": ("llama", SHAPE | {"intermediate_size": 352}),  # Not whole groups or blocks of 128.
    "qwen2": ("qwen2", SHAPE),
    "phi3": ("phi3", SHAPE | TOKENS),
    "gpt2": ("gpt2", {"vocab_size": 288, "n_embd": 128, "n_head": 4, "n_layer": 1} | TOKENS),
}
DOWN = "model.layers.0.mlp.down_proj"


def weights(**settings):
    return {"weights": settings}


def activations(kind, **settings):
    return {"input_activations": {"num_bits": 8, "type": kind, **settings}}


def compressed(*groups, **options):
    return lambda folder: pack_compressed(folder, *groups, **options)


BY_TOKEN = {"strategy": "token", "dynamic": True}
W4A16 = weights(num_bits=4, group_size=64)
W8A8 = weights(strategy="channel") | activations("int", **BY_TOKEN)
FP8_BLOCKS = weights(type="float", strategy="block", block_structure=[128, 128])

# The plain model, and what packs it.
CASES = {
    "awq": ("qwen2", pack_awq),
    "awq-whole-rows": ("llama", partial(pack_awq, group_size=-1, version="GEMM")),
    "awq-fused": ("phi3", partial(pack_awq, group_size=32)),
    "awq-but-keys": (
        "llama",
        partial(pack_awq, modules=rf"(?!.*k_proj){LAYERS}", modules_to_not_convert=["k_proj"]),
    ),
    "gptq": ("llama", pack_gptq),
    "gptq-asymmetric": ("qwen2", partial(pack_gptq, sym=False, group_size=32)),
    "gptq-v2": ("llama", partial(pack_gptq, sym=False, checkpoint_format="gptq_v2")),
    "gptq-8": ("llama", partial(pack_gptq, bits=8, group_size=-1, desc_act=True)),
    "gptq-8-asymmetric": ("llama", partial(pack_gptq, bits=8, sym=False, group_size=96)),
    "gptq-ordered": ("ragged", partial(pack_gptq, desc_act=True, sym=False, group_size=128)),
    "gptq-ordered-fused": ("phi3", partial(pack_gptq, desc_act=True)),
    "gptq-static-groups": (
        "llama",
        partial(pack_gptq, desc_act=True, static_groups=True, shuffled=False),
    ),
    "gptq-conv1d": ("gpt2", pack_gptq),
    "gptq-head": ("llama", partial(pack_gptq, modules=LAYERS_AND_HEAD, lm_head=True)),
    "gptq-tied-head": ("tied", partial(pack_gptq, modules=LAYERS_AND_HEAD, lm_head=True)),
    "gptq-mlp-only": (
        "llama",
        partial(
            pack_gptq,
            modules=".*mlp",
            modules_in_block_to_quantize=[["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]],
        ),
    ),
    "gptq-dynamic": (
        "llama",
        partial(
            pack_gptq,
            modules=rf"(?!.*o_proj){LAYERS}",
            overrides=lambda module: {"bits": 8, "group_size": 32} if "v_proj" in module else {},
            dynamic={r"-:.*\.o_proj": {}, r"+:.*\.v_proj": {"bits": 8, "group_size": 32}},
        ),
    ),
    "fp8-blocks": (
        "llama",
        partial(pack_fp8_blocks, block=[64, 128], modules_to_not_convert=[DOWN]),
    ),
    "fp8-tensor": ("phi3", partial(pack_fp8_blocks, block=None)),
    "fp8-rows": ("llama", partial(pack_fp8_rows, quant_method="fp8")),
    "fbgemm": ("llama", pack_fp8_rows),
    "w8a8": ("llama", compressed(W8A8)),
    "w8a8-static-asymmetric": (
        "qwen2",
        compressed(weights(strategy="tensor", symmetric=False) | activations("int")),
    ),
    "w4a16": ("phi3", compressed(W4A16)),
    "w4a16-asymmetric": ("llama", compressed(weights(num_bits=4, group_size=32, symmetric=False))),
    "w8a16-asymmetric": ("llama", compressed(weights(strategy="channel", symmetric=False))),
    "w4a16-tables": (
        "llama",
        compressed(W4A16 | {"targets": ["Linear", "Embedding"]}, ignore=[]),
    ),
    "compressed-fp8-static": ("llama", compressed(weights(type="float") | activations("float"))),
    "compressed-fp8-blocks": ("ragged", compressed(FP8_BLOCKS | activations("float", **BY_TOKEN))),
    "compressed-mixed": (
        "llama",
        compressed(
            W4A16,
            W8A8 | {"targets": ["re:.*[kv]_proj$"]},
            weights(type="float", strategy="channel") | {"targets": [DOWN]},
            ignore=["lm_head", "re:.*gate_proj"],
        ),
    ),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """originals(case) is its folder, which a test must not change, and its matrices' values."""

    @cache
    def plain(model):
        family, settings = MODELS[model]
        return save_checkpoint(tmp_path_factory.mktemp(model), family, **settings)

    @cache
    def packed(case):
        model, pack = CASES[case]
        folder = shutil.copytree(plain(model), tmp_path_factory.mktemp(case) / "model")
        return folder, pack(folder)

    return packed


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy(case):
        folder, values = originals(case)
        return shutil.copytree(folder, tmp_path / "model"), dict(values)

    return copy


def assert_has_values(build_dir, folder, values):
    dumped = dump_weights(build_dir, folder)
    assert values
    for name, expected in values.items():
        np.testing.assert_array_equal(dumped[name].values, expected.numpy(), name, strict=True)


def plan(build_dir, folder, *flags):
    return run_cistern(build_dir, "plan", folder, "--device", "cpu", "--json", *flags)


def edit_settings(folder, **changes):
    edit_config(folder, lambda config: config["quantization_config"].update(changes))


def edit_tensor(folder, name, edit):
    edit_weights(folder, lambda tensors: tensors | {name: edit(tensors.get(name)).contiguous()})


def set_item(index, value):
    def edit(tensor):
        tensor.view(-1)[index] = value
        return tensor

    return edit


@pytest.mark.parametrize("case", CASES)
def test_values_are_exactly_the_librarys(build_dir, originals, case):
    assert_has_values(build_dir, *originals(case))


@pytest.mark.parametrize("case", CASES)
def test_config_alone_gives_sizes_that_are_near_the_files(build_dir, originals, case):
    from safetensors.torch import load_file

    folder, values = originals(case)
    sizes = {name: each.bytes_in_memory for name, each in dump_weights(build_dir, folder).items()}
    assert expected_bytes(build_dir, folder) == sizes

    stored = load_file(folder / "model.safetensors")
    for name in values:
        module = name.removesuffix("weight")
        in_file = sum(each.nbytes for key, each in stored.items() if key.startswith(module))
        assert sizes[name] <= 1.1 * in_file


def test_order_is_taken_from_g_idx_whatever_the_settings_say(build_dir, copy_of):
    folder, values = copy_of("gptq-ordered")
    edit_settings(folder, desc_act=False)
    assert_has_values(build_dir, folder, values)


def write_hollow_70b(folder, in_order):
    """Llama 3 70B as AutoGPTQ saves it, in one file that is a hole except for each g_idx."""
    hidden, mlp, vocab = 8192, 28672, 128256
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}
    config = shape("llama", vocab, hidden, mlp, 80, 64, 8, quantization_config=settings)
    write_json(folder / "config.json", config)
    write_tokenizer(folder, 1024)
    tensors = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("F16", vocab, hidden))
    tensors["model.norm.weight"] = ("F16", hidden)
    matrices = {f"self_attn.{name}": (hidden if name in "qo" else 1024, hidden) for name in "qkvo"}
    matrices |= {"mlp.gate": (mlp, hidden), "mlp.up": (mlp, hidden), "mlp.down": (hidden, mlp)}
    for layer in (f"model.layers.{index}" for index in range(80)):
        for norm in ("input", "post_attention"):
            tensors[f"{layer}.{norm}_layernorm.weight"] = ("F16", hidden)
        for name, (rows, cols) in matrices.items():
            own = {"qweight": ("I32", cols // 8, rows), "qzeros": ("I32", cols // 128, rows // 8)}
            own |= {
                "scales": ("F16", cols // 128, rows),
                "g_idx": ("I32", cols),
                "bias": ("F16", rows),
            }
            tensors |= {f"{layer}.{name}_proj.{suffix}": each for suffix, each in own.items()}

    header, end = {}, 0
    for name, (dtype, *sizes) in tensors.items():
        start, end = end, end + math.prod(sizes) * int(dtype[1:]) // 8
        header[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with (folder / "model.safetensors").open("wb") as file:
        data = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(data + end)
        for entry in (entry for name, entry in header.items() if name.endswith("g_idx")):
            groups = np.arange(entry["shape"][0], dtype=np.int32) // 128
            file.seek(data + entry["data_offsets"][0])
            file.write((groups if in_order else groups[::-1]).tobytes())
    print(f"{len(header)} tensors, in a header of {len(text)} bytes")
    return end


def test_plan_of_a_70b_model_is_the_same_before_its_download(build_dir, tmp_path):
    def planned(ranks):
        flags = ("--memory", "100GiB", "--tensor-parallel-size", str(ranks))
        return json.loads(plan(build_dir, tmp_path, *flags).stdout)["host"]["parts"]["weights"]

    size = write_hollow_70b(tmp_path, in_order=True)
    assert planned(2) == pytest.approx(size, rel=0.01)  # A g_idx in order needs no padding.
    write_hollow_70b(tmp_path, in_order=False)
    from_files = planned(1), planned(2)
    assert from_files[0] == pytest.approx(size, rel=0.01)
    (tmp_path / "model.safetensors").unlink()
    assert (planned(1), planned(2)) == from_files
    print(*(f"{planned(ranks) / size:.3f} of the file on {ranks}" for ranks in (1, 2, 4, 8)))


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_zero_point_of_zero_survives_being_stored_minus_one(build_dir, tmp_path, bits):
    folder = save_checkpoint(tmp_path, "llama", **SHAPE)
    # Every third row is positive, so its zero points are 0.
    edit_tensor(folder, f"{DOWN}.weight", lambda each: each.index_copy(0, *third_rows(each)))
    assert_has_values(build_dir, folder, pack_gptq(folder, bits=bits, sym=False))


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json"])
def test_gptq_that_wrongly_says_sym_loads_once_edited_as_advised(build_dir, copy_of, file):
    folder, values = copy_of("gptq-asymmetric")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, lambda config: config.pop("quantization_config"))

    def say_sym(sym):
        if file == "config.json":
            edit_config(folder, lambda config: config.update(quantization_config=settings))
            edit_settings(folder, sym=sym)
        else:
            write_json(folder / file, settings | {"sym": sym})

    say_sym(True)
    remedy = 'set "sym": false in quantization_config (or quantize_config.json)'
    assert remedy in refusal_of(build_dir, folder)
    say_sym(False)
    assert_has_values(build_dir, folder, values)


def test_gptq_in_the_other_format_is_told_to_check_that_first(build_dir, copy_of):
    folder, _ = copy_of("gptq")
    edit_settings(folder, checkpoint_format="gptq_v2")
    assert 'of 7, but "sym": true implies 8; check "checkpoint_format"' in refusal_of(
        build_dir, folder
    )


def third_rows(matrix):
    import torch

    rows = torch.arange(0, len(matrix), 3)
    return rows, matrix[rows].abs()


def test_what_older_releases_of_compressed_tensors_wrote(build_dir, copy_of):
    """Those had `compression_config`, zero points in bytes, and an order of the columns."""
    import torch
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    folder, values = copy_of("w4a16-asymmetric")

    def rewrite(tensors):
        for name in values:
            module = name.removesuffix(".weight")
            scales, sizes = tensors[f"{module}.weight_scale"], tensors[f"{module}.weight_shape"]
            zeros = unpack_from_int32(tensors[f"{module}.weight_zero_point"], 4, scales.shape, 0)
            tensors[f"{module}.weight_zero_point"] = zeros.contiguous()
            groups = torch.arange(sizes[1]) * 37 % sizes[1] // 32
            if module == DOWN:
                groups.fill_(-1)
            else:
                codes = unpack_from_int32(tensors[f"{module}.weight_packed"], 4, sizes)
                values[name] = (codes - zeros[:, groups]) * scales[:, groups].float()
            tensors[f"{module}.weight_g_idx"] = groups.int()
        return tensors

    def rename(config):
        settings = config["compression_config"] = config.pop("quantization_config")
        settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        settings["sparsity_config"] = {"format": "dense", "global_sparsity": 0.14}

    edit_weights(folder, rewrite)
    edit_config(folder, rename)
    assert_has_values(build_dir, folder, values)


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("gptq-ordered", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(build_dir, copy_of, case, file, settings):
    folder, values = copy_of(case)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    assert "config.json has no quantization_config" in refusal_of(build_dir, folder)
    write_json(folder / file, settings)
    assert_has_values(build_dir, folder, values)
    write_json(folder / file, settings | {"group_size": 48})
    assert f"{folder / file}: group_size: groups of 48" in refusal_of(build_dir, folder)


def test_static_scales_are_skipped_with_a_notice(build_dir, copy_of):
    import torch

    folder, _ = copy_of("compressed-fp8-static")
    edit_tensor(folder, "model.layers.0.self_attn.k_scale", lambda _: torch.ones(1))
    shown = plan(build_dir, folder)
    assert "static scales of activations and the KV cache (input_scale, k_scale)" in shown.stderr


def as_type(name):
    import torch

    return lambda tensor: tensor.view(getattr(torch, name))


def ones(*sizes, dtype="float16"):
    import torch

    return torch.ones(sizes, dtype=getattr(torch, dtype))


# The case, a tensor of DOWN, what is done to it, and what the line then says after its name.
BAD_TENSORS = [
    ("awq", "qweight", lambda each: each.T, "has shape [16, 384], but"),
    ("awq", "qzeros", lambda each: each[1:], "has shape [5, 16], but"),
    ("awq", "qweight", lambda each: each.float(), "has type F32, but the quantisation settings"),
    ("awq", "scales", set_item(200, float("inf")), "has a scale that is infinite"),
    ("gptq", "qzeros", set_item(20, 0), 'has a zero point of 1, but "sym": true implies 8'),
    ("gptq", "bias", set_item(127, 1), "is not all zeros, but the model"),
    ("gptq", "g_idx", set_item(3, 6), ": column 3 is in group 6, but there are 6 groups"),
    ("gptq", "g_idx", set_item(3, -1), ": column 3 is in group -1"),
    ("gptq", "g_idx", set_item(3, 5), ": group 5 has more columns than the group size of 64"),
    ("gptq", "g_idx", lambda each: each.long(), "has type I64"),
    ("gptq", "weight", lambda _: ones(128, 384), "has no place in the model"),
    ("fbgemm", "weight", lambda each: set_item(9, 0xFF)(as_type("uint8")(each)).view(each.dtype),
     "has a weight that is not a number"),
    ("fbgemm", "weight", lambda each: as_type("float8_e4m3fnuz")(each), "has type F8_E4M3FNUZ"),
    ("fbgemm", "weight", lambda each: as_type("float8_e5m2")(each), "has type F8_E5M2"),
    ("fbgemm", "weight_scale", lambda each: each[:2], "has shape [2, 1], but"),
    ("w8a8", "weight_zero_point", lambda _: ones(128, 1, dtype="int8"), "is not all zeros"),
    ("w8a8", "weight_global_scale", lambda _: ones(1), "has no place in the model"),
    ("w4a16-asymmetric", "weight_zero_point", lambda _: 8 * ones(128, 12, dtype="int8"),
     "has a zero point of 8, which does not fit 4 bits"),
]  # fmt: skip


@pytest.mark.parametrize(("case", "tensor", "edit", "words"), BAD_TENSORS)
def test_inconsistent_tensor_is_named(build_dir, copy_of, case, tensor, edit, words):
    folder, _ = copy_of(case)
    edit_tensor(folder, f"{DOWN}.{tensor}", edit)
    start = f"{folder}/model.safetensors: tensor {DOWN}.{tensor}"
    assert refusal_of(build_dir, folder).startswith(start + " " * (words[0] != ":") + words)


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("awq", "qzeros"),
        ("gptq", "scales"),
        ("gptq-ordered", "g_idx"),
        ("w8a8", "weight_scale"),
        ("w4a16-asymmetric", "weight_zero_point"),
    ],
)
def test_missing_tensor_is_named(build_dir, copy_of, case, tensor):
    folder, _ = copy_of(case)
    name = f"{DOWN}.{tensor}"
    edit_weights(folder, lambda tensors: {key: tensors[key] for key in tensors.keys() - {name}})
    assert refusal_of(build_dir, folder).endswith(f"tensor {name} is missing")


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("gptq", {"bits": 8}, "qweight has shape [16, 128], but"),
        ("gptq", {"group_size": 32}, "scales has shape [2, 128], but"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "has a zero point of 7"),
        ("gptq", {"quant_method": "awq"}, "qweight has shape [16, 128], but"),
        ("w8a8", {"config_groups": {}}, "q_proj is quantised, but config.json does not say how"),
    ],
)
def test_settings_of_other_weights_are_refused(build_dir, copy_of, case, changes, words):
    folder, _ = copy_of(case)
    edit_settings(folder, **changes)
    assert words in refusal_of(build_dir, folder)


def test_quantised_tensors_in_pytorchs_format_are_refused(build_dir, copy_of):
    folder, _ = copy_of("awq")
    assert "only safetensors" in refusal_of(build_dir, convert_to_torch(folder, sharded=False))
