"""What must not change a token or a logprob: CUDA graphs, and with --batch-invariant, the batch."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tests.e2e.choices import Choice
from tests.e2e.models import TinyModel, random_tokens
from tests.gpu_check.large_model import LLAMA_8B, write_checkpoint
from tests.gpu_check.machine import Machine
from tests.gpu_check.results import Check, Figures, passed_if
from tests.gpu_check.serving import GpuServer, Request

# cuBLAS chooses by shape, so the layers are as wide as a real model's.
_FULL = replace(LLAMA_8B, layers=2, vocab_size=32_000, context=3072)
_TOY = TinyModel(vocab_size=304, context=64, layers=1, intermediate_size=64, heads=1, kv_heads=1)

_SAMPLING = (
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2},
    {"temperature": 0.7, "top_k": 40, "min_p": 0.02, "frequency_penalty": 0.5},
)


def run_graphs(machine: Machine) -> Iterator[Check]:
    folder, requests = _prepare(machine)
    flags = ("--kv-cache-tokens", _roomy_pool(machine), "--no-prefix-cache")
    alone, together = [], []
    for mode in (["--enforce-eager"], []):
        with GpuServer(machine, folder, *flags, *mode) as server:
            alone.append(_one_by_one(server, requests))
            together.append(server.generate_together(requests))
    yield compare_bits("one request at a time", *alone)
    yield compare_bits("all together", *together)


def run_batch_invariant(machine: Machine) -> Iterator[Check]:
    folder, requests = _prepare(machine)
    # When a constrained request joins a batch depends on timing, so only this stage has any.
    regex, constrained = _constrained(machine)
    requests += constrained

    def serve(pool_tokens: int, *flags: object) -> GpuServer:
        return GpuServer(
            machine, folder, "--batch-invariant", "--kv-cache-tokens", pool_tokens, *flags
        )

    with serve(_roomy_pool(machine), "--enforce-eager", "--no-prefix-cache") as server:
        expected = _one_by_one(server, requests)
    texts = [choice.text for choice in expected[-len(constrained) :]]
    wrong = [text for text in texts if not re.fullmatch(regex, text)]
    figures: Figures = {"requests": len(texts), "requests that do not": len(wrong)}
    yield Check("constrained replies match", passed_if(not wrong), figures, "\n".join(wrong[:5]))
    with serve(_roomy_pool(machine)) as server:
        yield compare_bits(
            "all together, with graphs", expected, server.generate_together(requests)
        )
        again = server.generate_together(requests)
        assert any(choice.usage.cached_tokens for choice in again), "nothing came from the cache"
        yield compare_bits("from the prefix cache", expected, again)
    small_steps = (
        "--max-num-batched-tokens",
        machine.pick(77, 7),
        "--max-num-seqs",
        machine.pick(64, 4),
    )
    with serve(machine.pick(_FULL, _TOY).context, *small_steps) as server:
        squeezed = server.generate_together(requests)
        assert server.metrics()("num_preemptions_total") > 0, "nothing was preempted"
        yield compare_bits("in small steps, with preemption", expected, squeezed)


def _prepare(machine: Machine) -> tuple[Path, list[Request]]:
    model = machine.pick(_FULL, _TOY)
    # Prompts and answers. The first two together outgrow a pool of one context. The rest end at
    # different steps, so that the batch passes through many sizes.
    full = [(1, 1600), (6, 1600), *((5 * n, 40 + n) for n in range(2, 40)), (1000, 80), (2900, 81)]
    requests: list[Request] = []
    for index, (length, answer) in enumerate(machine.pick(full, toy=[(15, 22), (14, 22), (17, 3)])):
        fields = {"max_tokens": answer, "seed": index, "logprobs": 5}
        sampling = {**fields, **_SAMPLING[index % len(_SAMPLING)], "ignore_eos": True}
        requests.append((random_tokens(length, index, model.vocab_size), sampling))
    return write_checkpoint(model, machine.scratch / "model"), requests


def _constrained(machine: Machine) -> tuple[str, list[Request]]:
    """A regex, and requests that must match it."""
    regex = f"([a-z]{{2,6}} [0-9]{{2}};){{{machine.pick(20, toy=1)}}}"
    vocab_size = machine.pick(_FULL, _TOY).vocab_size
    fields = {"max_tokens": machine.pick(256, toy=12), "structured_outputs": {"regex": regex}}
    return regex, [
        (random_tokens(5 + index, index, vocab_size), {**fields, **rules, "seed": 1, "logprobs": 5})
        for index, rules in enumerate(machine.pick(_SAMPLING * 2, toy=_SAMPLING[1:2]))
    ]


def _roomy_pool(machine: Machine) -> int:
    return machine.pick(16_384, toy=256)


def _one_by_one(server: GpuServer, requests: list[Request]) -> list[Choice]:
    return [server.client.generate(prompt, **fields) for prompt, fields in requests]


def compare_bits(name: str, expected: list[Choice], found: list[Choice]) -> Check:
    differences = [
        next(
            (
                f"request {index}, token {at}: {one} became {other}"
                for at, (one, other) in enumerate(zip(before.logprobs, after.logprobs))
                if one != other
            ),
            f"request {index}: {before.tokens} became {after.tokens}",
        )
        for index, (before, after) in enumerate(zip(expected, found, strict=True))
        if before != after
    ]
    num_positions = sum(len(choice.logprobs) for choice in expected)
    figures: Figures = {
        "requests": len(expected),
        "positions": num_positions,
        "requests that differ": len(differences),
    }
    same = num_positions > 0 and not differences
    return Check(name, passed_if(same), figures, "\n".join(differences[:5]))
