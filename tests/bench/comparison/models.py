"""The models that are compared on, and the least work that a token of each takes."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Template
from safetensors import safe_open
from tokenizers import Tokenizer

from tests.bench._model import default_model
from tests.e2e.models import TinyModel, write_json

PLAIN_TITLES = {
    "smollm2": "SmolLM2-135M",
    "smollm2-360m": "SmolLM2-360M",
    "qwen": "Qwen2.5-0.5B's shape",
}

# A real model's size, and the type of a GGUF file of it.
_GGUF_MODELS = {
    f"smollm2-{size}-{gguf_type}".lower(): (size, gguf_type)
    for size in ("360M", "1.7B")
    for gguf_type in ("Q8_0", "Q4_0", "Q4_K_M")
}
TITLES = PLAIN_TITLES | {name: "SmolLM2-{}, {}".format(*of) for name, of in _GGUF_MODELS.items()}

_QWEN = TinyModel(
    family="qwen2",
    vocab_size=151_936,
    context=32_768,
    layers=24,
    hidden_size=896,
    intermediate_size=4864,
    heads=14,
    kv_heads=2,
    tied=True,
    config={"rms_norm_eps": 1e-6, "rope_theta": 1e6, "bos_token_id": 1, "eos_token_id": 2},
    generation_config={"eos_token_id": 2},
)


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path  # In Hugging Face's layout, with tied embeddings.
    gguf: Path | None = None  # If set, the servers both run this quantised file of the model.

    @property
    def plain_name(self) -> str:
        return self.name.rpartition("-")[0] if self.gguf else self.name

    @cached_property
    def config(self) -> Any:
        return json.loads((self.folder / "config.json").read_text())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def chat_prompt(self, message: str) -> list[int]:
        """The tokens of a user's first message, in the model's chat template."""
        source = json.loads((self.folder / "tokenizer_config.json").read_text())["chat_template"]
        messages = [{"role": "user", "content": message}]
        text = Template(source).render(messages=messages, add_generation_prompt=True)
        return list(self.tokenizer.encode(text).ids)

    @property
    def weight_bytes(self) -> int:
        return (self.gguf or self.folder / "model.safetensors").stat().st_size

    def matrix_flops(self) -> int:
        """For one token, in the layers' matrices but the last MLP, which a prompt can skip."""
        skipped = f".{self.config['num_hidden_layers'] - 1}.mlp."
        with safe_open(self.folder / "model.safetensors", "np") as file:
            names = [name for name in list(file.keys()) if name.endswith("_proj.weight")]
            shapes = [file.get_slice(name).get_shape() for name in names if skipped not in name]
            return 2 * sum(map(math.prod, shapes))

    def attention_flops(self, prompt_tokens: int) -> int:
        """For a prompt's average token, which attends to half of it: scores, then values."""
        return int(
            2 * prompt_tokens * self.config["hidden_size"] * self.config["num_hidden_layers"]
        )


def is_gguf(name: str) -> bool:
    return name in _GGUF_MODELS


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Has `make` write the file or folder, unless it is there. A failure leaves nothing there."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        make(partial)
        partial.rename(path)
    return path


def prepare(name: str, work_dir: Path) -> Model:
    if name in _GGUF_MODELS:
        return Model(name, default_model(_GGUF_MODELS[name][0]), work_dir / f"{name}.gguf")
    if name == "smollm2":
        return Model(name, default_model())
    if name == "smollm2-360m":
        return Model(name, default_model("360M"))
    return Model(name, made_once(work_dir / name, _write_qwen_shape))


def _write_qwen_shape(folder: Path) -> None:
    """Random weights, with SmolLM2's tokenizer padded to Qwen's vocabulary."""
    donor = prepare("smollm2", folder.parent)
    weights = _QWEN.weights()
    # A server holds back a token that is part of a character, which would upset the timing. So
    # only words get logits large enough to win.
    for token, row in enumerate(weights["model.embed_tokens.weight"]):
        word = donor.tokenizer.decode([token]).strip()
        if not (word.isascii() and word.isalpha()):
            row /= 8
    _QWEN.write(folder, weights)
    _write_padded_tokenizer(donor.folder, folder, _QWEN.vocab_size)


def _write_padded_tokenizer(source: Path, folder: Path, size: int) -> None:
    """Adds pairs of words, which cost as much to load as real tokens but occur in no text."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [token for token in vocab if token.startswith("Ġ") and token[1:].isalpha()]
    words = [word for word in words if word[1:].isascii()]
    for left, right in itertools.islice(itertools.product(words, words), size - len(vocab)):
        vocab[left + right] = len(vocab)
        merges.append(f"{left} {right}" if isinstance(merges[0], str) else [left, right])
    write_json(folder / "tokenizer.json", tokenizer)

    # Without an auto_map, transformers gives any qwen2 model Qwen's rules for splitting text, and
    # llama.cpp's converter would not recognise the mixture.
    config = json.loads((source / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": [config["tokenizer_class"], None]}
    write_json(folder / "tokenizer_config.json", config)
