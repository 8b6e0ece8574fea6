"""Workloads under which other engines ran out of memory, each at a scale of up to 1.

Scale 1 is the size that was reported. A workload yields the share of its requests that have ended.
It uses only what the gRPC client has in common with gpu-check's HTTP client.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tests.e2e.choices import Position
from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.reference import Reference
from tests.e2e.server import GIB, MIB, Server

THIN = TinyModel(hidden_size=128, intermediate_size=256, context=4096)
WIDE_VOCABULARY = replace(THIN, family="qwen2", vocab_size=151_936, context=9216, tied=True)

# With --dtype float32, which rounds only keys and values. The logits have a deviation of 2.
LOGPROB_TOLERANCE = 0.02

# Tokens, and what the server reported of the last of them.
Scored = tuple[list[int], list[Position]]


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def shortened(num_tokens: int, scale: float) -> int:
    """Under a scale of 0.1, which is for the GPU simulator, requests get shorter as well."""
    return max(2, scaled(num_tokens, min(1, 10 * scale)))


def growing_batches(server: Server, scale: float) -> Iterator[float]:
    """5,000 prompts in batches of 500, each batch longer than the last."""
    size, answer = scaled(500, scale), shortened(32, scale)
    for batch in range(10):
        length = shortened(100 * (batch + 1), scale)
        prompts = [random_tokens(length, batch * size + row) for row in range(size)]
        calls = [server.client.start(each, max_tokens=answer, ignore_eos=True) for each in prompts]
        for choice in map(server.client.finish, calls):
            assert len(choice.tokens) == answer
        yield (batch + 1) / 10


def one_request_then_silence(server: Server, scale: float) -> Iterator[float]:
    """One request, whose blocks no later step can free."""
    prompt, answer = random_tokens(scaled(3000, scale), 0), shortened(64, scale)
    assert len(server.client.generate(prompt, max_tokens=answer, ignore_eos=True).tokens) == answer
    steps = server.status()["steps"]
    yield 1
    assert server.wait_until_idle()["steps"] == steps


def conversations_then_flush(server: Server, scale: float) -> Iterator[float]:
    """10,000 conversations of two turns in a loop, then a flush."""
    count = scaled(10_000, scale)
    for index in range(count):
        chat: dict[str, Any] = {"messages": []}
        for question in (f"Ticket {index}: the pump in shed {index % 97} is dry.", "And now?"):
            chat["messages"].append({"role": "user", "content": question})
            answer = server.client.generate(chat, max_tokens=6, seed=index, ignore_eos=True)
            chat["messages"].append({"role": "assistant", "content": answer.text})
        assert answer.usage.cached_tokens > 0
        yield (index + 1) / count
    cached = server.wait_until_idle()["blocks"]["cached"]
    assert server.client.flush_cache() == cached > 0
    blocks = server.status()["blocks"]
    assert blocks["free"] == blocks["total"]


def serial_streams(server: Server, scale: float) -> Iterator[float]:
    """2,000 streamed requests, one after another."""
    count, answer = scaled(2000, scale), shortened(40, scale)
    for index in range(count):
        prompt = random_tokens(shortened(20 + index * 37 % 400, scale), index)
        choice = server.client.generate(prompt, max_tokens=answer, logprobs=1, ignore_eos=True)
        assert len(choice.logprobs) == answer
        yield (index + 1) / count


def score_long_prompts(server: Server, scale: float) -> Generator[float, None, list[Scored]]:
    """50 concurrent prompts of 9,000 tokens, scored from position 3,000, through /generate."""
    count, length, start = (max(4, scaled(number, scale)) for number in (50, 9000, 3000))
    prompts = [random_tokens(length, seed, WIDE_VOCABULARY.vocab_size) for seed in range(count)]
    assert server.plan["kv_cache_tokens"] < count * length

    def score(prompt: list[int]) -> Any:
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": start,
        }
        # The last reply waits for all the others.
        reply = server.post("/generate", body, timeout=3600)
        assert reply.status == 200, reply.body
        return reply.json()["meta_info"]["input_token_logprobs"]

    with ThreadPoolExecutor(count) as threads:
        replies = [threads.submit(score, prompt) for prompt in prompts]
        for ended, _ in enumerate(as_completed(replies), 1):
            yield ended / count
    scored = []
    for prompt, reply in zip(prompts, replies):
        first, *rest = reply.result()
        assert (first, len(rest)) == ([None, prompt[start], None], length - start - 1)
        scored.append((prompt, [Position(token, logprob, []) for logprob, token, _ in rest]))
    return scored


def long_prompt_logprobs(server: Server, scale: float) -> Iterator[float]:
    """`score_long_prompts` in 1 GiB, with every logprob checked."""
    assert server.plan["host"]["total"] <= GIB
    scored = yield from score_long_prompts(server, scale)
    reference = Reference(server.model)
    for prompt, reported in scored:
        assert reference.error(prompt, reported) < LOGPROB_TOLERANCE


def distinct_one_token_requests(server: Server, scale: float) -> Iterator[float]:
    """100,000 requests for one token, each with a new id, salt and cached block."""
    count = scaled(100_000, scale)
    calls: deque[Any] = deque()
    for index in range(count):
        labels: dict[str, Any] = {"request_id": f"request-{index}", "cache_salt": f"salt-{index}"}
        calls.append(server.client.start(random_tokens(17, index), max_tokens=1, **labels))
        while len(calls) > min(8, count - 1 - index):
            assert len(server.client.finish(calls.popleft()).tokens) == 1
        yield (index + 1) / count


@dataclass(frozen=True)
class Measurement:
    planned_bytes: int
    peak_bytes: list[int]  # The scheduler's, then each worker's.
    drift_bytes: int  # RSS after the last request, less RSS after the first tenth.


@dataclass(frozen=True)
class Report:
    workload: Callable[[Server, float], Iterator[float]]
    model: TinyModel = THIN
    pool_tokens: Callable[[float], int] = lambda scale: scaled(65_536, scale)
    max_drift_bytes: int = 16 * MIB
    dtype: str = "auto"

    @property
    def name(self) -> str:
        return self.workload.__name__

    def measure(self, build_dir: Path, folder: Path, scale: float) -> Measurement:
        pool = self.pool_tokens(scale)
        flags = ("--memory", "1GiB", "--kv-cache-tokens", pool, "--dtype", self.dtype)
        with Server(build_dir, self.model.write(folder), *flags) as server:
            early = None
            for share in self.workload(server, scale):
                if early is None and share >= 0.1:
                    early = server.rss_bytes()
            assert early is not None
            server.wait_until_idle()
            drift = server.rss_bytes() - early
            return Measurement(
                server.plan["host"]["total"], server.memory_by_process("VmHWM"), drift
            )

    def holds(self, measured: Measurement) -> bool:
        return (
            sum(measured.peak_bytes) <= measured.planned_bytes
            and abs(measured.drift_bytes) <= self.max_drift_bytes
        )


REPORTS = [
    Report(growing_batches),
    Report(one_request_then_silence),
    Report(conversations_then_flush),
    Report(serial_streams),
    # The pool holds a quarter of the prompts.
    Report(
        long_prompt_logprobs,
        WIDE_VOCABULARY,
        lambda scale: scaled(112_500, scale**2),
        dtype="float32",
    ),
    # At scale 1, a leak of one smallest allocation a request would be almost three times this.
    Report(distinct_one_token_requests, max_drift_bytes=MIB),
]
