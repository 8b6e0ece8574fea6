"""Real questions, asked all at once and streamed."""

import http.client
import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from tests.bench.comparison.measures import Kind, Load
from tests.bench.comparison.models import Model
from tests.bench.comparison.workload import (
    MODEL_ALIAS,
    TIMEOUT_SECONDS,
    ComparisonError,
    Timing,
    Workload,
)

_QUESTIONS = [
    "Why is the sky blue during the day but red at sunset?",
    "Write a Python function that merges two sorted lists.",
    "I have eggs, rice, spinach and half an onion. What can I cook tonight?",
    "Explain the difference between a process and a thread.",
    "Draft a polite email asking my landlord to repair the heating before the weekend.",
    "What caused the fall of the Western Roman Empire?",
    "Plan three days in Lisbon for a family with two young children and no car.",
    "How does compound interest work? Give an example with numbers.",
    "Tell me a short story about a lighthouse keeper who is afraid of the dark.",
    "My SQL query on a table of ten million rows takes a minute. How do I find out why?",
    "What should I know before adopting an older dog?",
    "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive? Show your steps.",
    "Compare electric and petrol cars for someone who drives mostly in town.",
    "How do vaccines train the immune system?",
    "Give me a four-week plan to go from no exercise to running five kilometres.",
    "How large a tank do I need to collect the rain from a roof of 80 square metres?",
]


class Chats(Workload):
    """Every engine gets the same tokens, so none pays for the chat template."""

    def __init__(self, model: Model, load: Load, fields: Mapping[str, Any] | None = None) -> None:
        """`fields` are added to each request."""
        self._fields = fields or {}
        prompts = [model.chat_prompt(question) for question in _QUESTIONS[: load.requests]]
        max_tokens = [load.output_tokens[1]] * len(prompts)
        super().__init__(model, Kind.CHATS, load, prompts, max_tokens)

    def send_to(self, port: int) -> Timing:
        with ExitStack() as stack:
            began = time.perf_counter()
            connections = []
            for prompt, max_tokens in zip(self.prompts, self.max_tokens):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
                connections.append(stack.enter_context(closing(connection)))
                body = _request(prompt, max_tokens, self._fields)
                connection.request("POST", "/v1/completions", body, _HEADERS)
            # The other replies wait in their sockets, which leaves the cores to the server.
            streams = [connection.getresponse().read() for connection in connections]
            seconds = time.perf_counter() - began
        usages = [_usage(stream) for stream in streams]
        if [usage["prompt_tokens"] for usage in usages] != list(map(len, self.prompts)):
            raise ComparisonError(f"the server counted other prompt tokens: {usages}")
        return Timing(seconds, seconds, sum(usage["completion_tokens"] for usage in usages))


_HEADERS = {"Content-Type": "application/json"}


def _request(prompt: list[int], max_tokens: int, more: Mapping[str, Any]) -> str:
    fields = {"model": MODEL_ALIAS, "prompt": prompt, "max_tokens": max_tokens}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({**fields, **streamed, "temperature": 0, "ignore_eos": True, **more})


def _usage(stream: bytes) -> Any:
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    if not events or not events[-1].get("usage"):
        raise ComparisonError(f"a chat did not finish: {stream[-300:]!r}")
    return events[-1]["usage"]
