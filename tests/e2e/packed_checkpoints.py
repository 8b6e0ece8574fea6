"""Quantises a saved checkpoint in place, with the code of the tools that publish such models.

Each function returns the float32 values of the matrices that it packed, a row for each output, as
the tool's own library unpacks them.
"""

import importlib.util
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from tests.e2e.checkpoints import edit_weights
from tests.e2e.models import write_json

Tensors = dict[str, Any]

LAYERS = r".*\.\d+\."  # The matrices in the layers.
LAYERS_AND_HEAD = rf"{LAYERS}|lm_head"


def edit_config(folder: Path, edit: Callable[[dict[str, Any]], object]) -> None:
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    write_json(folder / "config.json", config)


def write_dequantized(plain: Path, values: Tensors, folder: Path) -> Path:
    """A copy of `plain` that has those values, for transformers to run."""
    edit_weights(
        shutil.copytree(plain, folder),
        lambda weights: weights | {name: _as_stored(name, each) for name, each in values.items()},
    )
    if "lm_head.weight" in values:
        edit_config(folder, lambda config: config.update(tie_word_embeddings=False))
    return folder


def pack_awq(folder: Path, group_size: int = 64, modules: str = LAYERS, **settings: Any) -> Tensors:
    import torch

    gemm, packing = _autoawq()

    def pack(_: str, weight: Any) -> tuple[Tensors, Any]:
        rows, cols = weight.shape
        size = cols if group_size == -1 else group_size
        groups = torch.arange(cols) // size
        codes, scales, zeros = _round_to_nearest(weight, groups, bits=4, sym=False)
        linear = torch.nn.Linear(cols, rows, bias=False)
        linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
        packed = gemm.WQLinear_GEMM.from_linear(
            linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        values = packing.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, size
        )
        return packed.state_dict(), values.T

    settings = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True} | settings
    return _pack_modules(folder, modules, pack, {"group_size": group_size} | settings)


def pack_gptq(
    folder: Path,
    modules: str = LAYERS,
    shuffled: bool | None = None,
    overrides: Callable[[str], dict[str, Any]] = lambda _: {},
    **settings: Any,
) -> Tensors:
    """AutoAWQ has a packer for this layout too. AutoGPTQ's wheel would shadow our `tests`.

    `shuffled` says whether g_idx is, if not as `desc_act` says. `overrides` gives a module's own
    settings.
    """
    import torch

    _, packing = _autoawq()
    defaults = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
    settings = defaults | settings
    random = torch.Generator().manual_seed(0)

    def pack(module: str, weight: Any) -> tuple[Tensors, Any]:
        own = SimpleNamespace(**settings | overrides(module))
        rows, cols = weight.shape
        groups = torch.arange(cols) // (cols if own.group_size == -1 else own.group_size)
        if own.desc_act if shuffled is None else shuffled:
            groups = groups[torch.randperm(cols, generator=random)]
        codes, scales, zeros = _round_to_nearest(weight, groups, own.bits, own.sym)
        qweight, qzeros = packing.pack_exllama(
            codes.T.contiguous().long(), zeros.T.contiguous().long(), own.bits
        )
        if settings.get("checkpoint_format") != "gptq_v2":
            qzeros -= 0x11111111 if own.bits == 4 else 0x01010101  # As GPTQModel does it.
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}
        tensors |= {"g_idx": groups.int(), "bias": torch.zeros(rows).half()}
        return tensors, (codes - zeros[:, groups]) * scales[:, groups]

    return _pack_modules(folder, modules, pack, settings)


def pack_fp8_blocks(folder: Path, block: list[int] | None, **settings: Any) -> Tensors:
    """By transformers' own FP8 integration. Without a block, a tensor has one scale."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, **settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(_: str, weight: Any) -> tuple[Tensors, Any]:
        packed = Fp8Quantize(quantizer).convert({"m.weight": weight})
        tensors = {name.removeprefix("m."): tensor for name, tensor in packed.items()}
        return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]

    plain = "".join(f"(?!{re.escape(name)})" for name in config.modules_to_not_convert or [])
    return _pack_modules(folder, plain + LAYERS, pack, json.loads(config.to_json_string()))


def pack_fp8_rows(folder: Path, quant_method: str = "fbgemm_fp8") -> Tensors:
    """FBGEMM quantises only on a GPU, so this lays the tensors out as FbgemmFp8Linear has them."""
    import torch

    def pack(_: str, weight: Any) -> tuple[Tensors, Any]:
        scales = weight.abs().amax(dim=1, keepdim=True) / 448
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    settings = {"quant_method": quant_method, "modules_to_not_convert": ["lm_head"]}
    return _pack_modules(folder, LAYERS, pack, settings)


def pack_compressed(folder: Path, *groups: dict[str, Any], ignore: Any = ("lm_head",)) -> Tensors:
    """By compressed-tensors, from its `config_groups`."""
    import torch
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import ModelCompressor
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    schemes = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    config = library.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    library.apply_quantization_config(model, config, show_progress=False)
    packed = {
        name: each for name, each in model.named_modules() if hasattr(each, "quantization_scheme")
    }
    for module in packed.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    tensors = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    # The library multiplies in the scales' type, which would round the products.
    for module in packed.values():
        module.weight_scale.data = module.weight_scale.data.to(torch.float32)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in packed.items()}


def _calibrate(module: Any) -> None:
    """Sets the scales from the weights' ranges, as llm-compressor's plainest observer does."""
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, weight = module.quantization_scheme.weights, module.weight.data
    rows, cols = weight.shape
    height, width = settings.block_structure or (1, settings.group_size or cols)
    if settings.strategy == "tensor":
        height = rows
    padded = torch.nn.functional.pad(weight, (0, -cols % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings)
    module.weight_scale.data.copy_(scales.view(module.weight_scale.shape))
    module.weight_zero_point.data.copy_(zeros.view(module.weight_zero_point.shape))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.05)


def _round_to_nearest(weight: Any, groups: Any, bits: int, sym: bool) -> tuple[Any, Any, Any]:
    """Unsigned codes, and each group's scale and zero point. The scales are exact in float16."""
    import torch

    largest = 2**bits - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(1) for each in members], dim=1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], dim=1).clamp(min=0)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / largest).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, largest)
    return codes, scales, zeros


def _as_stored(name: str, matrix: Any) -> Any:
    """GPT-2's matrices are transposed."""
    return (matrix.T if ".c_" in name else matrix).contiguous()


def _matrices(weights: Tensors, modules: str) -> Iterator[tuple[str, Any]]:
    head = {"lm_head.weight": weights.get("model.embed_tokens.weight")}  # If it is tied.
    for name, weight in (head | weights).items():
        if re.match(modules, name) and weight.ndim == 2:
            yield name, _as_stored(name, weight.float())


def _pack_modules(
    folder: Path,
    modules: str,
    pack: Callable[[str, Any], tuple[Tensors, Any]],
    settings: dict[str, Any],
) -> Tensors:
    values = {}

    def replace(weights: Tensors) -> Tensors:
        for name, matrix in _matrices(weights, modules):
            module = name.removesuffix(".weight")
            tensors, values[name] = pack(module, matrix)
            weights.pop(name, None)
            for suffix, tensor in tensors.items():
                weights.setdefault(f"{module}.{suffix}", tensor.contiguous())
        return weights

    edit_weights(folder, replace)
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return values


@cache
def _autoawq() -> tuple[ModuleType, ModuleType]:
    """Two of AutoAWQ's modules, without the rest, which needs an older transformers."""
    spec = importlib.util.find_spec("awq")
    assert spec and spec.origin, "install tests/requirements-data.txt"
    package = ModuleType("awq")
    package.__path__ = [str(Path(spec.origin).parent)]
    linear = ModuleType("awq.modules.linear")
    linear.__path__ = [f"{package.__path__[0]}/modules/linear"]
    stand_ins = {
        "awq": package,
        "awq.modules.linear": linear,
        "awq.modules.triton.gemm": None,
        "awq.utils.utils": SimpleNamespace(get_best_device=lambda: "cpu"),
    }
    with mock.patch.dict(sys.modules, stand_ins):
        return (
            importlib.import_module("awq.modules.linear.gemm"),
            importlib.import_module("awq.utils.packing_utils"),
        )
