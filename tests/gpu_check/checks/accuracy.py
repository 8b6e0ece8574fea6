"""Logprobs on random weights, for every head size that the kernels take."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reports import Scored
from tests.gpu_check.machine import Machine
from tests.gpu_check.pytorch.reference import compare
from tests.gpu_check.results import Check, attempt
from tests.gpu_check.serving import GpuServer

# The odd vocabulary leaves a ragged edge in the logits.
_FULL = TinyModel(vocab_size=32_003, context=4096, intermediate_size=2816)
_TOY = TinyModel(vocab_size=301, context=64, layers=1, intermediate_size=64)

# For each head size: query heads and KV heads, at full and toy size, and what else differs.
_SHAPES = {
    64: ((14, 2), (2, 1), TinyModel(family="qwen2", tied=True)),
    96: ((8, 8), (1, 1), TinyModel()),
    128: ((16, 4), (2, 1), TinyModel()),
    256: ((8, 1), (1, 1), TinyModel(family="qwen2")),
}


def run_accuracy(dtype: Literal["bfloat16", "float16"], machine: Machine) -> Iterator[Check]:
    models = {}
    for head_size, (full, toy, variant) in _SHAPES.items():
        sizes = with_heads(machine, *machine.pick(full, toy), head_size)
        name = f"{variant.family}, {sizes.heads}/{sizes.kv_heads} heads of {head_size}"
        models[name] = replace(sizes, dtype=dtype, family=variant.family, tied=variant.tied)
    # Drawing a model takes seconds, so the later ones are drawn while the first is checked.
    with ThreadPoolExecutor(len(models)) as writers:
        folders = [
            writers.submit(model.write, machine.scratch / f"model-{index}")
            for index, model in enumerate(models.values())
        ]
        for (name, model), folder in zip(models.items(), folders):
            yield attempt(name, partial(_check_model, name, machine, model, folder.result()))


def _check_model(name: str, machine: Machine, model: TinyModel, folder: Path) -> Check:
    with GpuServer(machine, folder, "--kv-cache-tokens", 2 * model.context) as server:
        scored = score_ragged_prompts(machine, server, model)
    return compare(name, machine, folder, model.dtype, scored)


def with_heads(machine: Machine, heads: int, kv_heads: int, head_size: int) -> TinyModel:
    sizes = machine.pick(_FULL, _TOY)
    return replace(sizes, hidden_size=heads * head_size, heads=heads, kv_heads=kv_heads)


def score_ragged_prompts(machine: Machine, server: GpuServer, model: TinyModel) -> list[Scored]:
    """Each prompt with its answer, and the logprobs of both."""
    # The longest takes several steps to prefill, and its decoding is split along the context.
    lengths = machine.pick((1, 15, 16, 17, 300, 1000, 3500), toy=(1, 17, 36))
    fields = {"max_tokens": machine.pick(40, toy=3), "ignore_eos": True, "logprobs": 5}
    prompts = [random_tokens(length, length, model.vocab_size) for length in lengths]
    choices = server.generate_together(
        (prompt, {**fields, "echo": True, "temperature": index % 2, "seed": index})
        for index, prompt in enumerate(prompts)
    )
    scored = [
        (prompt + choice.tokens, choice.prompt_logprobs + choice.logprobs)
        for prompt, choice in zip(prompts, choices)
    ]
    expected_counts = [length + fields["max_tokens"] - 1 for length in lengths]
    assert [len(reported) for _, reported in scored] == expected_counts
    return scored
