"""Writes small random-weight checkpoints in Hugging Face's layout, without importing torch."""

import itertools
import json
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# Ids 0 to 255 are the bytes. The markers follow, and then runs of lower-case letters.
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
MARKERS = {"<|endoftext|>": END_OF_TEXT, "<|im_start|>": IM_START, "<|im_end|>": IM_END}
FIRST_MERGED_TOKEN = 259
MAX_TOKENIZER_SIZE = 1024  # A larger model has ids without text, as real ones do.

CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Tensor = NDArray[np.float32]


@dataclass(frozen=True)
class TinyModel:
    """A model's shape. `config` and `generation_config` add to the files of those names."""

    family: Literal["llama", "qwen2"] = "llama"
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    vocab_size: int = 1024
    context: int = 2048
    layers: int = 2
    hidden_size: int = 64
    intermediate_size: int = 128
    heads: int = 4
    kv_heads: int = 2
    tied: bool = False
    seed: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    def write(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> Path:
        """Writes the checkpoint, with `weights` in place of the random ones if given."""
        self.write_without_weights(folder)
        _write_safetensors(folder / "model.safetensors", weights or self.weights(), self.dtype)
        return folder

    def write_without_weights(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", self._config())
        write_json(
            folder / "generation_config.json", {"eos_token_id": IM_END, **self.generation_config}
        )
        write_tokenizer(folder, self.vocab_size)

    def weights(self) -> dict[str, Tensor]:
        """Scaled so that every layer matters and the logits have a deviation of about 2."""
        random = np.random.default_rng(self.seed)
        hidden, inner = self.hidden_size, self.intermediate_size
        kv_size = hidden // self.heads * self.kv_heads

        def noise(deviation: float, *shape: int) -> Tensor:
            return random.standard_normal(shape, dtype=np.float32) * np.float32(deviation)

        def matrix(rows: int, columns: int, gain: float = 1) -> Tensor:
            return noise(gain / columns**0.5, rows, columns)

        def norm() -> Tensor:
            return noise(0.2, hidden) + np.float32(1)

        weights = {"model.embed_tokens.weight": matrix(self.vocab_size, hidden, gain=2)}
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            weights[f"{layer}.input_layernorm.weight"] = norm()
            for name, rows in (("q", hidden), ("k", kv_size), ("v", kv_size)):
                weights[f"{layer}.self_attn.{name}_proj.weight"] = matrix(rows, hidden, gain=1.3)
                if self.family == "qwen2":
                    weights[f"{layer}.self_attn.{name}_proj.bias"] = noise(0.3, rows)
            weights[f"{layer}.self_attn.o_proj.weight"] = matrix(hidden, hidden)
            weights[f"{layer}.post_attention_layernorm.weight"] = norm()
            weights[f"{layer}.mlp.gate_proj.weight"] = matrix(inner, hidden)
            weights[f"{layer}.mlp.up_proj.weight"] = matrix(inner, hidden)
            weights[f"{layer}.mlp.down_proj.weight"] = matrix(hidden, inner)
        weights["model.norm.weight"] = norm()
        if not self.tied:
            weights["lm_head.weight"] = matrix(self.vocab_size, hidden, gain=2)
        return weights

    def _config(self) -> dict[str, Any]:
        return {
            "architectures": [f"{self.family.capitalize()}ForCausalLM"],
            "model_type": self.family,
            "torch_dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": self.tied,
            "eos_token_id": IM_END,
            **self.config,
        }


def random_tokens(count: int, seed: int, vocab_size: int = MAX_TOKENIZER_SIZE) -> list[int]:
    """A prompt without bytes or markers."""
    tokens = np.random.default_rng(seed).integers(FIRST_MERGED_TOKEN, vocab_size, count)
    return [int(token) for token in tokens]


def shape(
    family: str,
    vocab: int | None,
    hidden: int,
    mlp: int,
    layers: int,
    heads: int | None,
    kv_heads: int | None = None,
    **others: object,
) -> dict[str, Any]:
    """A config.json for a model of these sizes, for tests that need no weights."""
    sizes = {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    given = {field: size for field, size in sizes.items() if size}
    return {"model_type": family, "torch_dtype": "bfloat16", **given, **others}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level BPE tokenizer that adds no token of its own, with a ChatML template."""
    size = min(vocab_size, MAX_TOKENIZER_SIZE)
    merges = list(itertools.islice(_letter_merges(), size - FIRST_MERGED_TOKEN))
    spellings = [*_byte_spellings(), *MARKERS, *(left + right for left, right in merges)]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": marker, "special": True, **exact}
            for marker, token in MARKERS.items()
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {spelling: token for token, spelling in enumerate(spellings)},
            "merges": merges,
        },
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )


def _byte_spellings() -> list[str]:
    """A visible byte spells itself; the others take the code points from 256 on, in order."""
    spare = itertools.count(256)
    return [
        chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare))
        for byte in range(256)
    ]


def _letter_merges() -> Iterator[tuple[str, str]]:
    letters = string.ascii_lowercase
    space = _byte_spellings()[ord(" ")]
    yield from itertools.product(space + letters, letters)
    yield from ((space + first, second) for first, second in itertools.product(letters, letters))


def _write_safetensors(path: Path, tensors: Mapping[str, Tensor], dtype: str) -> None:
    # The safetensors package cannot do this: numpy has no bfloat16.
    stored: dict[str, NDArray[Any]] = {
        name: (tensor.view(np.uint32) >> 16).astype(np.uint16)
        if dtype == "bfloat16"
        else tensor.astype(dtype)
        for name, tensor in tensors.items()
    }
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in stored.items():
        header[name] = {
            "dtype": {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in stored.values():
            file.write(tensor.data)
