"""Writes small GGUF models through the `gguf` package, without importing torch."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from numpy.typing import NDArray

from tests.e2e.models import CHAT_TEMPLATE, IM_END, MARKERS, Tensor, TinyModel

PLAIN_TYPES = ("F32", "F16", "BF16")

# Where a block has its f16 scale. For a type with a minimum, also where that is, and how many
# scales it must be for the weights to average zero.
SCALE_FIELDS = {
    "Q8_0": [(0, 1)],
    "Q4_0": [(0, 1)],
    "Q4_1": [(0, 1), (2, -7.5)],
    "Q5_0": [(0, 1)],
    "Q5_1": [(0, 1), (2, -15.5)],
    "Q4_K": [(0, 1), (2, 7.5)],
    "Q5_K": [(0, 1), (2, 15.5)],
    "Q6_K": [(208, 1)],
    "IQ4_NL": [(0, 1)],
    "IQ4_XS": [(0, 1)],
}
TYPES = (*PLAIN_TYPES, *SCALE_FIELDS)


@dataclass(frozen=True)
class Stored:
    """A tensor as a file has it. Each row of a matrix is a row of `data`."""

    data: NDArray[Any]
    type: str = "F32"

    @classmethod
    def random_bytes(cls, kind: str, rows: int, cols: int, seed: int = 0) -> Self:
        block_cols, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        shape = (rows, cols // block_cols * block_bytes)
        return cls(np.random.default_rng(seed).integers(0, 256, shape, np.uint8), kind)

    @classmethod
    def like(cls, kind: str, matrix: Tensor, seed: int) -> Self:
        """The package cannot quantise to every type, so blocks are random, with the same spread."""
        if kind in PLAIN_TYPES:
            return cls(gguf.quantize(matrix, gguf.GGMLQuantizationType[kind]), kind)
        stored = cls.random_bytes(kind, *matrix.shape, seed)
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        halves = stored.data.reshape(-1, block_bytes).view(np.float16)
        scales = np.random.default_rng(seed).uniform(0.5, 1.5, len(halves))
        for _ in range(2):
            for offset, multiple in SCALE_FIELDS[kind]:
                halves[:, offset // 2] = scales * multiple
            scales *= matrix.std() / stored.values().std()
        return stored

    def values(self) -> Tensor:
        with np.errstate(invalid="ignore"):
            return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])


def interleaved(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Puts row i of each head's second half after row i of its first."""
    halves = np.arange(len(rows)).reshape(-1, 2, head_size // 2)
    return rows[halves.transpose(0, 2, 1).ravel()]


@dataclass(frozen=True)
class GgufModel:
    """`settings` are the keys that start with the architecture, without that prefix."""

    architecture: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    other_keys: Mapping[str, Any]

    def changed(
        self,
        settings: Mapping[str, Any] = {},
        tensors: Mapping[str, Stored | None] = {},
        other_keys: Mapping[str, Any] = {},
    ) -> Self:
        """None removes an entry."""

        def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in {**old, **new}.items() if value is not None}

        return replace(
            self,
            settings=merged(self.settings, settings),
            tensors=merged(self.tensors, tensors),
            other_keys=merged(self.other_keys, other_keys),
        )

    def write(self, path: Path, alignment: int | None = None, **options: Any) -> Path:
        """Returns the first file. `options` are GGUFWriter's, such as `split_max_tensors`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        own = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        for key, value in {**own, **self.other_keys}.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_size = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_size else kind)
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(writer.format_shard_names(path)[0])


def tokenizer_keys(folder: Path) -> dict[str, Any]:
    """For the tokenizer that `write_tokenizer` left in the folder."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    kinds = gguf.TokenType
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(model["vocab"]),
        "tokenizer.ggml.token_type": [
            int(kinds.CONTROL if token in MARKERS else kinds.NORMAL) for token in model["vocab"]
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def convert(
    folder: Path,
    weights: Mapping[str, Tensor],
    architecture: str,
    type_of: Callable[[str], str] = lambda _: "F32",
) -> tuple[GgufModel, dict[str, Tensor]]:
    """Does to a checkpoint's sizes and tensors what llama.cpp's converter does.

    `type_of` gives a matrix's type from its GGUF name. Also returns `weights` with the values that
    the GGUF model has.
    """
    config = json.loads((folder / "config.json").read_text())
    settings = _gpt2_sizes(config) if architecture == "gpt2" else _llama_sizes(config)
    (kind,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, settings["block_count"])
    head_size = settings.get("attention.key_length", 0) or (
        settings["embedding_length"] // settings["attention.head_count"]
    )
    tensors, values = {}, dict(weights)
    for seed, (name, weight) in enumerate(weights.items()):
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 1:
            stored = Stored(weight + np.float32(architecture == "gemma3" and "norm" in name))
        elif ".c_" in name:
            stored = Stored.like(type_of(own), np.ascontiguousarray(weight.T), seed)
            values[name] = np.ascontiguousarray(stored.values().T)
        else:
            stored = Stored.like(type_of(own), weight, seed)
            values[name] = stored.values()
        is_rotated = ".q_proj." in name or ".k_proj." in name
        if is_rotated and architecture in ("llama", "internlm2", "baichuan"):
            stored = replace(stored, data=interleaved(stored.data, head_size))
        tensors[own] = stored
    return GgufModel(architecture, settings, tensors, tokenizer_keys(folder)), values


def tiny_gguf(
    folder: Path, model: TinyModel, type_of: Callable[[str], str] = lambda _: "F32"
) -> tuple[GgufModel, dict[str, Tensor]]:
    """As `convert`. Leaves all of the model's files but its weights in `folder`."""
    model.write_without_weights(folder)
    return convert(folder, model.weights(), model.family, type_of)


def _llama_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }
    if size := config.get("head_dim"):
        sizes |= {"attention.key_length": size, "attention.value_length": size}
    return sizes


def _gpt2_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "block_count": config["n_layer"],
        "context_length": config["n_positions"],
        "embedding_length": config["n_embd"],
        "feed_forward_length": 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
    }
