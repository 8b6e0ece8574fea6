"""What transformers computes for a checkpoint. Torch is imported only when one is loaded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.e2e.choices import Position

Array = NDArray[Any]

# Few enough that malloc reuses a tile of the widest vocabulary, rather than mapping it afresh.
ROWS_PER_TILE = 48


class Reference:
    def __init__(self, folder: Path, dtype: str = "float32") -> None:
        import torch
        from transformers import AutoModelForCausalLM

        # Torch's threads spin while they wait for each other, which crawls on a busy machine.
        torch.set_num_threads(1)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model.requires_grad_(False)

    def logits(self, tokens: Sequence[int], start: int) -> Array:
        """A row for each position from `start` on: the logits that its token was drawn from."""
        return np.concatenate([tile.numpy() for tile in self._logit_tiles(tokens, start)])

    def logprobs(self, tokens: Sequence[int], reported: Sequence[Position]) -> Array:
        """The counterpart of `table(reported)`, which is about the last of `tokens`."""
        import torch

        start = len(tokens) - len(reported)
        assert [position.token for position in reported] == list(tokens[start:])
        ids = torch.tensor([[at.token, *(token for token, _ in at.top)] for at in reported])
        rows = []
        for logits, tile_ids in zip(self._logit_tiles(tokens, start), ids.split(ROWS_PER_TILE)):
            logprobs = logits.log_softmax(-1)
            best = logprobs.topk(ids.shape[1] - 1).values
            rows.append(torch.cat([logprobs.gather(1, tile_ids), best], dim=1).numpy())
        return np.concatenate(rows)

    def error(self, tokens: Sequence[int], reported: Sequence[Position]) -> float:
        """The largest difference in any logprob."""
        return float(np.abs(table(reported) - self.logprobs(tokens, reported)).max())

    def _logit_tiles(self, tokens: Sequence[int], start: int) -> Iterator[Any]:
        for tile in self._hidden_states(tokens)[start - 1 : -1].split(ROWS_PER_TILE):
            yield self._model.lm_head(tile).float()

    def _hidden_states(self, tokens: Sequence[int]) -> Any:
        import torch

        return self._model.base_model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]


class AlibiReference(Reference):
    """A Llama without grouped queries, with BLOOM's slopes in place of its RoPE."""

    def _hidden_states(self, tokens: Sequence[int]) -> Any:
        import torch
        from transformers.models.bloom.modeling_bloom import build_alibi_tensor

        model, count = self._model.model, len(tokens)
        num_heads = model.config.num_attention_heads
        slopes = build_alibi_tensor(torch.ones(1, 2), num_heads, torch.float32)[:, :, 1:]
        distances = torch.arange(count)[:, None] - torch.arange(count)
        bias = (-slopes * distances).masked_fill(distances < 0, -torch.inf)

        hidden = model.embed_tokens(torch.tensor(tokens))
        for layer in model.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            queries, keys, values = (
                project(normed).view(count, num_heads, -1).transpose(0, 1)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            scores = queries @ keys.mT / attention.head_dim**0.5 + bias
            attended = scores.softmax(-1).to(values.dtype) @ values
            hidden = hidden + attention.o_proj(attended.transpose(0, 1).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return model.norm(hidden)


def table(reported: Sequence[Position]) -> Array:
    """A row for each position: its token's logprob, then the alternatives' twice.

    The reference gives the alternatives once by id and once by rank. That checks that they are the
    likeliest, in order, yet lets near ties fall either way.
    """
    return np.array([[at.logprob, *[logprob for _, logprob in at.top] * 2] for at in reported])


def penalised(
    logits: Array,
    prompt: Sequence[int],
    output: Sequence[int],
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1,
    frequency_penalty: float = 0,
    presence_penalty: float = 0,
) -> Array:
    """Changes one row of logits as a request's rules do, after `output` has been generated."""
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
    for token, count in Counter(output).items():
        logits[token] -= frequency_penalty * count + presence_penalty
    return logits
