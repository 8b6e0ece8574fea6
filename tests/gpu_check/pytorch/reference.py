"""What Cistern's logprobs are compared with: transformers if it imports, else a plain Llama."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tests.e2e.reference import ROWS_PER_TILE, Reference, table
from tests.e2e.reports import Scored
from tests.gpu_check.machine import Machine
from tests.gpu_check.pytorch.plain_llama import PlainLlama
from tests.gpu_check.pytorch.torch_device import open_device
from tests.gpu_check.results import Check, Figures, passed_if

try:
    from transformers import LlamaForCausalLM, Qwen2ForCausalLM  # noqa: F401
except Exception as error:  # A mismatch among its dependencies can raise anything.
    _WHY_NO_TRANSFORMERS = " ".join(f"{type(error).__name__}: {error}".split())[:200]
else:
    _WHY_NO_TRANSFORMERS = ""


class Transformers:
    def __init__(self, folder: Path, dtype: str, device: str) -> None:
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        self._model.requires_grad_(False)

    def hidden(self, tokens: Tensor) -> Tensor:
        """The last layer's normed output for [batch, positions] tokens."""
        return self._model.model(tokens, use_cache=False)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.lm_head(hidden)


class _Reference(Reference):
    def __init__(self, machine: Machine, folder: Path, dtype: str) -> None:
        self._device = open_device(machine)
        # cuDNN would spend up to a second on a plan for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        kind = PlainLlama if _WHY_NO_TRANSFORMERS else Transformers
        self._model = kind(folder, dtype, self._device)

    def _logit_tiles(self, tokens: Sequence[int], start: int) -> Iterator[Tensor]:
        hidden = self._model.hidden(torch.tensor([tokens], device=self._device))
        for tile in hidden[0, start - 1 : -1].split(ROWS_PER_TILE):
            yield self._model.logits(tile).float().cpu()


def compare(name: str, machine: Machine, folder: Path, dtype: str, scored: list[Scored]) -> Check:
    """Cistern's largest and mean error from fp32 must be within twice the reference's own."""
    exact, rounded = (_Reference(machine, folder, each) for each in ("float32", dtype))
    ours, theirs = [], []
    for tokens, reported in scored:
        expected = exact.logprobs(tokens, reported)
        ours.append(np.abs(table(reported) - expected))
        theirs.append(np.abs(rounded.logprobs(tokens, reported) - expected))
    peer, note = "transformers", ""
    if _WHY_NO_TRANSFORMERS:
        peer = "plain PyTorch"
        note = f"transformers cannot be imported ({_WHY_NO_TRANSFORMERS}), so {peer} stands in"
    figures: Figures = {"positions": sum(map(len, ours))}
    close = True
    for label, statistic in (("largest", np.max), ("mean", np.mean)):
        error, bar = (float(statistic(np.concatenate(errors))) for errors in (ours, theirs))
        figures |= {f"{label} error": error, f"{label} of {peer}": bar}
        close &= error <= 2 * bar
    return Check(name, passed_if(close), figures, note)
