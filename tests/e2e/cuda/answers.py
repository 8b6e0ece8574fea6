"""Requests that are small enough for the GPU simulator, and the check of their answers."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from tests.e2e.answers import same_bits
from tests.e2e.choices import Choice
from tests.e2e.cuda_server import CudaServer, cuda_prompt
from tests.e2e.reference import Reference, table
from tests.e2e.server import Server

SAMPLED = {**same_bits.SAMPLED, "max_tokens": 20}
SCORED = {**SAMPLED, "prompt_logprobs": {"top": 5}}


def assert_near_fp32(
    model_dir: Path,
    answers: Iterable[tuple[list[int], Choice]],
    reference: type[Reference] = Reference,
) -> None:
    """`answers` are pairs of a prompt and its choice. The bar is twice transformers' bf16 error."""
    exact, bf16 = reference(model_dir), reference(model_dir, "bfloat16")
    ours, theirs = [], []
    for prompt, choice in answers:
        tokens, reported = prompt + choice.tokens, choice.prompt_logprobs + choice.logprobs
        expected = exact.logprobs(tokens, reported)
        ours.append(np.abs(table(reported) - expected))
        theirs.append(np.abs(bf16.logprobs(tokens, reported) - expected))
    for statistic in (np.max, np.mean):
        error, bar = (float(statistic(np.concatenate(errors))) for errors in (ours, theirs))
        print(f"{statistic.__name__} error {error:.4f}, and transformers' in bf16 {bar:.4f}")
        assert error <= 2 * bar


def ragged_answers(server: Server) -> list[tuple[list[int], Choice]]:
    prompts = [cuda_prompt(length, seed=length) for length in (1, 16, 17, 75)]
    fields = {**SCORED, "max_tokens": 6}
    choices = [choice for (choice,) in server.run_together((each, fields) for each in prompts)]
    for prompt, choice in zip(prompts, choices):
        assert (len(choice.prompt_logprobs), len(choice.logprobs)) == (len(prompt) - 1, 6)
    return list(zip(prompts, choices))


def on_gpus(
    serve_cuda: Callable[..., CudaServer], ranks: int, *flags: object, **options: object
) -> CudaServer:
    return serve_cuda("--tensor-parallel-size", ranks, *flags, devices=ranks, **options)
