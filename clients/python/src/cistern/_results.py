"""What calls return, and how it is read from replies.

It is all plain dicts that JSON can hold, except for what a Pydantic class has parsed.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict, cast

from ._prompts import PlainPrompt
from ._proto import enum_word, pb


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: NotRequired[int]


class Alternative(TypedDict):
    token_id: int
    logprob: float


class Logprob(Alternative):
    """The token at one position, and the likeliest ones there, best first."""

    top: list[Alternative]


class Function(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    """As in the HTTP API. Its arguments are the text of a JSON object, unless it was cut short."""

    id: str
    type: str
    function: Function


class ToolCallDelta(ToolCall):
    """More of the arguments of call number `index`. Only its first delta has an id and a name."""

    index: int


class Choice(TypedDict):
    """One continuation. It finished by "stop", "tool_calls", "length", "abort" or "error".

    A conversation's has `reasoning`, `tool_calls` and the `message` to go on with it.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    stop_string: str | None
    stop_token_id: int | None
    usage: Usage
    logprobs: NotRequired[list[Logprob]]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    message: NotRequired[dict[str, Any]]
    parsed: NotRequired[Any]


class Completion(Choice):
    """A prompt and its first choice. `choices` has them all, if `n` was given."""

    prompt: PlainPrompt | None
    error: str | None
    prompt_logprobs: NotRequired[list[Logprob]]
    choices: NotRequired[list[Choice]]


class Chunk(TypedDict):
    """What is new in choice number `index`. Its last chunk has `finish_reason` and `usage`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_string: str | None
    stop_token_id: int | None
    usage: Usage | None
    logprobs: NotRequired[list[Logprob]]
    prompt_logprobs: NotRequired[list[Logprob]]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallDelta]]


class Score(TypedDict):
    """The logprobs of a prompt's tokens from position `start` on, and their sum."""

    prompt: PlainPrompt
    start: int
    logprobs: list[Logprob]
    sum: float
    usage: Usage


class ModelInfo(TypedDict):
    name: str
    model_type: str
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    eos_token_ids: list[int]
    has_chat_template: bool
    identity: str


class WorkerStatus(TypedDict):
    rank: int
    pid: int
    device: str
    sequences: int
    blocks_held: int


class Status(TypedDict):
    """As `cistern status --json` prints it."""

    state: str
    epoch: int
    steps: int
    requests: dict[str, int]
    blocks: dict[str, int]
    request_memory: dict[str, int]
    workers: list[WorkerStatus]
    grammars: dict[str, int]


def _scalars(message: Any) -> Any:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _logprobs(entries: Iterable[Any]) -> list[Logprob]:
    return [
        {
            "token_id": entry.token_id,
            "logprob": entry.logprob,
            "top": [{"token_id": top.token_id, "logprob": top.logprob} for top in entry.top],
        }
        for entry in entries
    ]


def _usage(usage: Any) -> Usage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }


def _tool_call(call: Any) -> ToolCall:
    function: Function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _output(request: Any, reply: Any) -> Choice:
    """What a chunk and a choice have in common."""
    output: Choice = {
        "text": reply.text,
        "token_ids": list(reply.token_ids),
        "finish_reason": enum_word(reply, "finish_reason"),
        "stop_string": reply.stop_string if reply.HasField("stop_string") else None,
        "stop_token_id": reply.stop_token_id if reply.HasField("stop_token_id") else None,
        "usage": _usage(reply.usage),
    }
    if request.sampling.HasField("logprobs"):
        output["logprobs"] = _logprobs(reply.logprobs)
    if request.HasField("chat"):
        output["usage"]["reasoning_tokens"] = reply.usage.reasoning_tokens
        output["reasoning"] = reply.reasoning
    return output


def _choice(request: Any, reply: Any) -> Choice:
    choice = _output(request, reply)
    if request.HasField("chat"):
        choice["tool_calls"] = [_tool_call(call) for call in reply.tool_calls]
        message = choice["message"] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in reply.tool_calls]
    return choice


def read_chunk(request: Any, part: Any) -> Chunk:
    chunk = cast(Chunk, {"index": part.index, **_output(request, part)})
    if not part.finish_reason:
        chunk["finish_reason"] = chunk["usage"] = None
    if request.HasField("prompt_logprobs"):
        chunk["prompt_logprobs"] = _logprobs(part.prompt_logprobs.logprobs)
    if request.HasField("chat"):
        chunk["tool_calls"] = [
            {"index": each.index, **_tool_call(each)} for each in part.tool_calls
        ]
    return chunk


class CompletionBuilder:
    """Joins the parts of one Generate call."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._merged: dict[int, Any] = {}
        self._texts: dict[int, list[tuple[str, str]]] = {}

    def add(self, part: Any) -> None:
        if part.index not in self._merged:
            self._merged[part.index], self._texts[part.index] = pb.GenerateResponse(), []
        self._merged[part.index].MergeFrom(part)  # This appends to lists, but replaces a text.
        self._texts[part.index].append((part.reasoning, part.text))

    def build(self, prompt: PlainPrompt) -> Completion:
        for index, merged in self._merged.items():
            merged.reasoning, merged.text = map("".join, zip(*self._texts[index], strict=True))
            _join_calls(merged.tool_calls)
        choices = [self._merged[index] for index in sorted(self._merged)]
        return _completion(self._request, prompt, choices, choices[0].prompt_logprobs)


def _join_calls(deltas: Any) -> None:
    calls = []
    for index, group in itertools.groupby(deltas, key=lambda delta: delta.index):
        parts = list(group)
        arguments = "".join(part.arguments for part in parts)
        calls.append(
            {"index": index, "id": parts[0].id, "name": parts[0].name, "arguments": arguments}
        )
    del deltas[:]
    for call in calls:
        deltas.add(**call)


def _completion(
    request: Any, prompt: PlainPrompt | None, choices: Sequence[Any], scores: Any
) -> Completion:
    completion = cast(Completion, {"prompt": prompt, **_choice(request, choices[0]), "error": None})
    if request.HasField("prompt_logprobs"):
        completion["prompt_logprobs"] = _logprobs(scores.logprobs)
    if request.sampling.HasField("n"):
        completion["choices"] = [_choice(request, choice) for choice in choices]
    return completion


def read_completion(request: Any, prompt: PlainPrompt, reply: Any) -> Completion:
    return _completion(request, prompt, reply.choices, reply.prompt_logprobs)


def failed_completion(request: Any, prompt: PlainPrompt | None, error: Exception) -> Completion:
    """Has the same keys as the request's other results, so that they make one table."""
    completion = _completion(request, prompt, [pb.Choice()], pb.PromptLogprobs())
    completion["finish_reason"], completion["error"] = "error", str(error)
    completion.get("choices", []).clear()
    return completion


def read_score(prompt: PlainPrompt, reply: Any) -> Score:
    return {
        "prompt": prompt,
        "start": reply.start,
        "logprobs": _logprobs(reply.logprobs),
        "sum": reply.sum,
        "usage": _usage(reply.usage),
    }


def read_model_info(reply: Any) -> ModelInfo:
    return {
        "name": reply.name,
        "model_type": reply.model_type,
        "vocab_size": reply.vocab_size,
        "max_model_len": reply.max_model_len,
        "kv_cache_tokens": reply.kv_cache_tokens,
        "eos_token_ids": list(reply.eos_token_ids),
        "has_chat_template": reply.has_chat_template,
        "identity": reply.identity,
    }


def read_status(reply: Any) -> Status:
    return {
        "state": enum_word(reply, "state"),
        "epoch": reply.epoch,
        "steps": reply.steps,
        "requests": _scalars(reply.requests),
        "blocks": _scalars(reply.blocks),
        "request_memory": _scalars(reply.request_memory),
        "workers": [_scalars(worker) for worker in reply.workers],
        "grammars": _scalars(reply.grammars),
    }
