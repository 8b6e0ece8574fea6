"""The ways that PyTorch has to compute attention, and the choice of the fastest correct one.

Queries and results are [sequences, new tokens, heads, head size], and keys and values are
[sequences, context, KV heads, head size]. The new tokens are the last of their context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tests.gpu_check.pytorch.torch_device import recorded, steady_seconds

# Queries, keys, values, and for a ragged group each sequence's length in int32.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_MAX_RELATIVE_ERROR = 0.015  # Rounding to bf16 gives about a fifth of this.
_CHECKED_QUERIES = 16


@dataclass(frozen=True)
class Group:
    """Sequences whose attention is one call. If ragged, `context` only bounds their lengths."""

    sequences: int
    new_tokens: int
    context: int
    ragged: bool = False

    @property
    def rows(self) -> int:
        return self.sequences * self.new_tokens

    @property
    def is_prompt(self) -> bool:
        return self.new_tokens == self.context


@dataclass(frozen=True)
class Choice:
    name: str
    kernel: Kernel
    trials: str  # What became of every candidate.


def candidates(group: Group) -> dict[str, Kernel]:
    """A kernel is "folded" if it gives a KV head's queries to one head, which reads it once."""
    flash, cudnn = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
    if group.ragged:
        return {
            "flash varlen": _varlen,
            "flash varlen folded": partial(_folded, _varlen),
            "masked": partial(_folded, _masked),
        }
    if group.is_prompt:
        return {"flash": partial(_sdpa, flash, True), "cuDNN": partial(_sdpa, cudnn, True)}
    if group.new_tokens > 1:
        return {"flash": _lower_right, "flash folded": _past_and_new}
    return {
        "flash": partial(_sdpa, flash, False),
        "cuDNN": partial(_sdpa, cudnn, False),
        "cuDNN folded": partial(_folded, partial(_sdpa, cudnn, False)),
    }


def choose(group: Group, layers: Sequence[Inputs], round_seconds: float) -> Choice:
    """Tries each candidate on the inputs of several layers, so that no cache holds them all."""
    kernels, times, trials = candidates(group), {}, []
    device = layers[0][0].device.type
    for name, kernel in kernels.items():
        try:
            error = relative_error(kernel, layers[0])
            if not error <= _MAX_RELATIVE_ERROR:
                raise ArithmeticError(f"its relative error is {error:.2g}")
            run = recorded(lambda kernel=kernel: [kernel(*inputs) for inputs in layers], device)
            times[name] = steady_seconds(run, device, round_seconds) / len(layers)
            trials.append(f"{name} {1e6 * times[name]:,.1f} us")
        except Exception as failure:
            trials.append(f"{name} is unusable ({' '.join(str(failure).split())[:100]})")
    assert times, f"no attention kernel works for {group}: {trials}"
    fastest = min(times, key=times.__getitem__)
    return Choice(fastest, kernels[fastest], "; ".join(trials))


def relative_error(kernel: Kernel, inputs: Inputs) -> float:
    """Against the definition in fp32, for the last queries of the first and the last sequence."""
    q, k, v, lengths = inputs
    found, errors = kernel(*inputs), []
    for index in (0, len(q) - 1):
        length = k.shape[1] if lengths is None else int(lengths[index])
        queries = q[index, -_CHECKED_QUERIES:].float().unflatten(1, (k.shape[2], -1))
        scores = torch.einsum("qhgd,khd->hgqk", queries, k[index, :length].float())
        positions = torch.arange(length, device=q.device)
        is_future = positions > positions[-len(queries) :, None]
        weights = (scores / q.shape[-1] ** 0.5).masked_fill(is_future, -torch.inf).softmax(-1)
        expected = torch.einsum("hgqk,khd->qhgd", weights, v[index, :length].float()).flatten(1, 2)
        errors.append((found[index, -len(queries) :] - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())


def _sdpa(
    backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None
) -> Tensor:
    with sdpa_kernel(backend):
        result = scaled_dot_product_attention(
            *_heads_first(q, k, v), is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]
        )
    return result.transpose(1, 2)


def _folded(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    """`kernel` must not be causal."""
    return _unfold(kernel(_fold(q, k.shape[2]), k, v, lengths), q.shape[1])


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """[sequences, tokens, heads, size] as [sequences, tokens x group, KV heads, size]."""
    return x.unflatten(2, (kv_heads, -1)).transpose(2, 3).flatten(1, 2)


def _unfold(x: Tensor, num_tokens: int) -> Tensor:
    return x.unflatten(1, (num_tokens, -1)).transpose(2, 3).flatten(2, 3)


def _lower_right(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
    """On a GPU, flash attention's own causal mask ends at the last key."""
    return _flash(q, k, v, causal=True)[0]


def _past_and_new(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
    """The past needs no mask, so it can be folded. The two results are weighed by their sums."""
    count = q.shape[1]
    past, past_log_sum = _flash(_fold(q, k.shape[2]), k[:, :-count], v[:, :-count], causal=False)
    new, new_log_sum = _flash(q, k[:, -count:], v[:, -count:], causal=True)
    share_of_new = torch.sigmoid(new_log_sum - _unfold(past_log_sum, count))
    return torch.lerp(_unfold(past, count), new, share_of_new.to(q.dtype))


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each softmax's sum, with a head size of 1."""
    on_gpu = torch.ops.aten._scaled_dot_product_flash_attention
    on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    result, log_sum, *_ = (on_gpu if q.is_cuda else on_cpu)(*_heads_first(q, k, v), 0.0, causal)
    return result.transpose(1, 2), log_sum.transpose(1, 2)[..., None]


def _varlen(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    """Reads only the live keys, whose number is on the GPU, so one graph serves every step."""
    sequences, count, capacity = len(q), q.shape[1], k.shape[1]
    result, *_ = torch.ops.aten._flash_attention_forward(
        *(x.flatten(0, 1) for x in (q, k, v)),
        _starts(sequences, count, q.device),
        _starts(sequences, capacity, q.device),
        count,
        capacity,
        0.0,  # Dropout.
        False,  # Causal.
        False,  # A mask for debugging.
        seqused_k=lengths,
    )
    return result.reshape(q.shape)


@cache
def _starts(sequences: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(sequences + 1, dtype=torch.int32, device=device) * length


def _masked(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    """For where there is no flash attention, as on the CPU. It reads dead keys too."""
    assert lengths is not None
    is_live = torch.arange(k.shape[1], device=k.device) < lengths[:, None, None, None]
    return scaled_dot_product_attention(*_heads_first(q, k, v), attn_mask=is_live).transpose(1, 2)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]
