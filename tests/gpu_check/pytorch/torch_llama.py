"""A Llama as fast as PyTorch alone makes it. A whole step can be one CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from tests.e2e.models import TinyModel
from tests.gpu_check.large_model import WEIGHTS_FILE
from tests.gpu_check.pytorch.torch_attention import Group, Inputs, Kernel

_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor  # The static cache: [pool tokens, KV heads, head size].
    values: Tensor


class TorchLlama:
    """Loads what `write_checkpoint` wrote. Its cache starts full of noise, like one in use."""

    def __init__(
        self, model: TinyModel, folder: Path, pool_tokens: int, dtype: torch.dtype, device: str
    ) -> None:
        self._model, self._head_size = model, model.hidden_size // model.heads
        stored = torch.load(folder / WEIGHTS_FILE, map_location=device, weights_only=True)

        def joined(*names: str) -> Tensor:
            """A copy, since the stored tensors overlap."""
            return torch.cat([stored[f"{name}.weight"] for name in names]).to(dtype)

        def pool() -> Tensor:
            shape = (pool_tokens, model.kv_heads, self._head_size)
            return torch.randn(shape, dtype=dtype, device=device)

        self._embedding, self._head = joined("model.embed_tokens"), joined("lm_head")
        self._last_norm = joined("model.norm")
        self._layers = [
            _Layer(
                joined(f"{layer}.input_layernorm"),
                joined(*(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
                joined(f"{layer}.self_attn.o_proj"),
                joined(f"{layer}.post_attention_layernorm"),
                joined(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                joined(f"{layer}.mlp.down_proj"),
                keys=pool(),
                values=pool(),
            )
            for layer in (f"model.layers.{index}" for index in range(model.layers))
        ]
        self._rotations = _rotations(model, self._head_size, device)
        self.use_compiler(None)

    def use_compiler(self, backend: str | None) -> None:
        """Fuses what lies between the products with this backend of `torch.compile`, or none."""
        self._add_and_norm = _compiled(_add_and_norm, backend, num_by_row=2)
        self._rotate_and_store = _compiled(_rotate_and_store, backend, num_by_row=3)
        self._gated = _compiled(_gated, backend, num_by_row=1)

    def step(
        self,
        text: Tensor,
        rows: Tensor,
        groups: Sequence[tuple[Group, Kernel]],
        top_p: float | None = None,
    ) -> None:
        """Puts each sequence's next token into `text`, after the last of its rows' tokens.

        `rows` is [3, rows]: each row's index in `text`, its position, and its place in the cache.
        The rows of `groups` follow each other. A group that is not a prompt reads the cache from
        its start, where each of its sequences has `context` places.
        """
        sources, positions, places = rows
        places = places.clone()  # Compiled kernels want their inputs aligned.
        sizes = [group.rows for group, _ in groups]
        rotation = self._rotations[positions]
        lengths = (positions + 1).int().split(sizes)
        delta = self._embedding[text[sources]]
        x = torch.zeros_like(delta)
        for layer in self._layers:
            x, normed = self._add_and_norm(x, delta, layer.attention_norm)
            qkv = linear(normed, layer.qkv).unflatten(1, (-1, self._head_size))
            qk = self._rotate_and_store(qkv, rotation, places, layer.keys, layer.values)
            parts = zip(groups, qk.split(sizes), qkv.split(sizes), lengths)
            attended = [
                kernel(*self._attention_inputs(group, layer, *part)).reshape(group.rows, -1)
                for (group, kernel), *part in parts
            ]
            x, normed = self._add_and_norm(x, linear(_join(attended), layer.output), layer.mlp_norm)
            delta = linear(self._gated(linear(normed, layer.gate_up)), layer.down)
        _, normed = self._add_and_norm(x, delta, self._last_norm)

        def last_rows(tensor: Tensor) -> Tensor:
            parts = zip(tensor.split(sizes), (group.new_tokens for group, _ in groups))
            return _join([part[count - 1 :: count] for part, count in parts]).contiguous()

        text[last_rows(sources) + 1] = sample(linear(last_rows(normed), self._head), top_p)

    def trial_inputs(self, group: Group, num_layers: int) -> list[Inputs]:
        """Random inputs for attention, laid out as `step` lays them out."""
        like = {"dtype": self._head.dtype, "device": self._head.device}
        heads, kv_heads = self._model.heads, self._model.kv_heads
        qk = torch.randn(group.rows, heads + kv_heads, self._head_size, **like)
        qkv = torch.randn(group.rows, heads + 2 * kv_heads, self._head_size, **like)
        lengths = torch.linspace(2, group.context, group.sequences, device=qk.device).int()
        layers = self._layers[:num_layers]
        return [self._attention_inputs(group, layer, qk, qkv, lengths) for layer in layers]

    def _attention_inputs(
        self, group: Group, layer: _Layer, qk: Tensor, qkv: Tensor, lengths: Tensor
    ) -> Inputs:
        heads = self._model.heads
        if group.is_prompt:
            k, v = qk[:, heads:], qkv[:, -self._model.kv_heads :]
        else:
            k, v = (pool[: group.sequences * group.context] for pool in (layer.keys, layer.values))
        q, k, v = (x.unflatten(0, (group.sequences, -1)) for x in (qk[:, :heads], k, v))
        return q, k, v, lengths if group.ragged else None


def sample(logits: Tensor, top_p: float | None) -> Tensor:
    """A token for each row: the likeliest, or a draw from the fewest that have `top_p` together."""
    if top_p is None:
        return logits.argmax(-1)
    ranked, tokens = logits.sort(-1, descending=True)
    sums = ranked.softmax(-1, dtype=torch.float32).cumsum(-1)
    last_kept = torch.searchsorted(sums, torch.full_like(sums[:, :1], top_p))
    kept_sum = sums.gather(1, last_kept.clamp(max=sums.shape[1] - 1))
    rank = torch.searchsorted(sums, torch.rand_like(kept_sum) * kept_sum)
    return tokens.gather(1, rank.clamp(max=sums.shape[1] - 1))[:, 0]


def _add_and_norm(x: Tensor, delta: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float() + delta
    normed = wide * (wide.square().mean(-1, keepdim=True) + _NORM_EPSILON).rsqrt() * weight
    return wide.to(x.dtype), normed.to(x.dtype)


def _rotate_and_store(
    qkv: Tensor, rotation: Tensor, places: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Returns the rotated heads of the queries, and then of the keys."""
    kv_heads = keys.shape[1]
    halves = qkv[:, :-kv_heads].unflatten(2, (2, -1))
    rotated = halves * rotation[:, :1] + halves.flip(2) * rotation[:, 1:]
    qk = rotated.flatten(2).to(qkv.dtype)
    keys[places] = qk[:, -kv_heads:]
    values[places] = qkv[:, -kv_heads:]
    return qk


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate) * up


def _rotations(model: TinyModel, head_size: int, device: str) -> Tensor:
    """[positions, 2, 2, head size / 2]: the factors of a head's halves, and of them swapped."""
    exponents = torch.arange(0, head_size, 2, device=device) / head_size
    frequencies = 1 / model.config.get("rope_theta", 10_000.0) ** exponents
    angles = torch.arange(model.context, device=device)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, cos, -sin, sin], dim=1).unflatten(1, (2, 2))


def _compiled(
    function: Callable[..., Any], backend: str | None, num_by_row: int
) -> Callable[..., Any]:
    """Only the rows of the first `num_by_row` arguments may vary. One row is compiled apart."""
    if backend is None:
        return function
    compiled = torch.compile(function, backend=backend, fullgraph=True)

    def call(*tensors: Tensor) -> Any:
        for tensor in tensors[:num_by_row]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return call


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
