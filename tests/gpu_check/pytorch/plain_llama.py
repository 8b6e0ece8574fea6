"""Llama and Qwen2 in plain PyTorch, rounded where transformers rounds, for machines without it."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional


class PlainLlama:
    def __init__(self, folder: Path, dtype: str, device: str) -> None:
        self._config = json.loads((folder / "config.json").read_text())
        self._head_size = self._config["hidden_size"] // self._config["num_attention_heads"]
        self._weights = {
            name: tensor.to(device, getattr(torch, dtype))
            for path in folder.glob("*.safetensors")
            for name, tensor in _read_safetensors(path)
        }

    def hidden(self, tokens: Tensor) -> Tensor:
        x = self._weights["model.embed_tokens.weight"][tokens]
        rotation = self._rotation(x)
        for index in range(self._config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            q, k, v = (self._heads(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            x = x + self._linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        return self._norm(x, "model.norm")

    def logits(self, hidden: Tensor) -> Tensor:
        tied = self._config["tie_word_embeddings"]
        return self._linear(hidden, "model.embed_tokens" if tied else "lm_head")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return functional.linear(x, weight, bias)

    def _heads(self, x: Tensor, name: str) -> Tensor:
        return self._linear(x, name).unflatten(2, (-1, self._head_size)).transpose(1, 2)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        wide = x.float()
        wide = wide * (wide.square().mean(-1, keepdim=True) + self._config["rms_norm_eps"]).rsqrt()
        return wide.to(x.dtype) * self._weights[f"{name}.weight"]

    def _rotation(self, x: Tensor) -> tuple[Tensor, Tensor]:
        exponents = torch.arange(0, self._head_size, 2, device=x.device) / self._head_size
        positions = torch.arange(x.shape[1], device=x.device)
        angles = positions[:, None] * (1 / self._config["rope_theta"] ** exponents)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    dtypes = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)[start:]
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        yield name, data[begin:end].view(dtypes[entry["dtype"]]).view(entry["shape"])
