"""Writes a random Llama of any size in a second or two, without PyTorch.

In the format of `torch.save` a tensor is a view of a storage, and views may overlap. Here every
matrix is a different window on one storage of noise. So the file is little larger than the largest
matrix, though whoever loads it holds and multiplies all the weights.
"""

import math
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.e2e.models import TinyModel

LLAMA_8B = TinyModel(
    vocab_size=128_256,
    context=131_072,
    layers=32,
    hidden_size=4096,
    intermediate_size=14_336,
    heads=32,
    kv_heads=8,
    config={"rope_theta": 500_000.0},
)
WEIGHTS_FILE = "pytorch_model.bin"

# Both are odd, so that neither a repeat of the noise nor another window lines up with a row.
_NOISE_PERIOD, _WINDOW_SHIFT = (1 << 22) + 1, 1001


@dataclass(frozen=True)
class _Storage:
    key: str
    mean: float
    deviation: float


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]


def kv_size(model: TinyModel) -> int:
    return model.hidden_size // model.heads * model.kv_heads


def layer_matrices(model: TinyModel) -> dict[str, tuple[int, int]]:
    hidden, inner = model.hidden_size, model.intermediate_size
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_size(model), hidden),
        "self_attn.v_proj": (kv_size(model), hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def write_checkpoint(model: TinyModel, folder: Path) -> Path:
    """`model` must be an untied Llama in bf16. Its logits have a deviation of about 2."""
    assert (model.family, model.dtype, model.tied) == ("llama", "bfloat16", False)
    model.write_without_weights(folder)
    views = _views(model)
    sizes: dict[_Storage, int] = {}
    for view in views.values():
        end = view.offset + math.prod(view.shape)
        sizes[view.storage] = max(sizes.get(view.storage, 0), end)
    random = np.random.default_rng(model.seed)
    with zipfile.ZipFile(folder / WEIGHTS_FILE, "w") as archive:
        archive.writestr("model/data.pkl", _pickle(views, sizes))
        archive.writestr("model/version", "3\n")
        for storage, size in sizes.items():
            noise = random.normal(storage.mean, storage.deviation, min(size, _NOISE_PERIOD))
            bfloat16 = (noise.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
            with archive.open(f"model/data/{storage.key}", "w") as file:
                for start in range(0, size, _NOISE_PERIOD):
                    file.write(bfloat16[: size - start].tobytes())
    return folder


def _views(model: TinyModel) -> dict[str, _View]:
    matrices = _Storage("matrices", mean=0, deviation=model.hidden_size**-0.5)
    norm = _Storage("norms", mean=1.2, deviation=0.2), (model.hidden_size,)
    last_norm = _Storage("last-norm", mean=2, deviation=0.4), (model.hidden_size,)
    table = matrices, (model.vocab_size, model.hidden_size)
    tensors = {"model.embed_tokens": table, "lm_head": table, "model.norm": last_norm}
    for layer in (f"model.layers.{index}" for index in range(model.layers)):
        tensors[f"{layer}.input_layernorm"] = tensors[f"{layer}.post_attention_layernorm"] = norm
        for name, shape in layer_matrices(model).items():
            tensors[f"{layer}.{name}"] = matrices, shape
    return {
        f"{name}.weight": _View(storage, index * _WINDOW_SHIFT, shape)
        for index, (name, (storage, shape)) in enumerate(tensors.items())
    }


def _pickle(views: dict[str, _View], sizes: dict[_Storage, int]) -> bytes:
    """The state dict. `pickle.dumps` would have to import the PyTorch names that it mentions."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + len(value).to_bytes(4, "little") + value.encode()

    def number(value: int) -> bytes:
        return pickle.BININT + value.to_bytes(4, "little", signed=True)

    def name(module: str, member: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{member}\n".encode()

    def row(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def tensor(view: _View) -> bytes:
        kind, size = name("torch", "BFloat16Storage"), number(sizes[view.storage])
        storage = row(text("storage"), kind, text(view.storage.key), text("cpu"), size)
        arguments = row(
            storage + pickle.BINPERSID,
            number(view.offset),
            row(*map(number, view.shape)),
            row(*map(number, (*view.shape[1:], 1))),  # The strides of a matrix or a vector.
            pickle.NEWFALSE,  # No gradient.
            name("collections", "OrderedDict") + row() + pickle.REDUCE,  # No hooks.
        )
        return name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE

    items = b"".join(text(key) + tensor(view) for key, view in views.items())
    state_dict = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.PROTO + b"\x02" + state_dict + pickle.STOP
