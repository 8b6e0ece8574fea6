"""What calls return, and how it is read from replies. It is all plain dicts that JSON can hold."""

from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict, cast

from ._prompts import PlainPrompt
from ._proto import enum_word, pb


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Alternative(TypedDict):
    token_id: int
    logprob: float


class Logprob(Alternative):
    """The token at one position, and the likeliest ones there, best first."""

    top: list[Alternative]


class Choice(TypedDict):
    """One continuation. It finished by "stop", "length", "abort" or "error"."""

    text: str
    token_ids: list[int]
    finish_reason: str
    stop_string: str | None
    stop_token_id: int | None
    usage: Usage
    logprobs: NotRequired[list[Logprob]]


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


def _choice(request: Any, reply: Any) -> Choice:
    choice: Choice = {
        "text": reply.text,
        "token_ids": list(reply.token_ids),
        "finish_reason": enum_word(reply, "finish_reason"),
        "stop_string": reply.stop_string if reply.HasField("stop_string") else None,
        "stop_token_id": reply.stop_token_id if reply.HasField("stop_token_id") else None,
        "usage": _scalars(reply.usage),
    }
    if request.sampling.HasField("logprobs"):
        choice["logprobs"] = _logprobs(reply.logprobs)
    return choice


def read_chunk(request: Any, part: Any) -> Chunk:
    chunk = cast(Chunk, {"index": part.index, **_choice(request, part)})
    if not part.finish_reason:
        chunk["finish_reason"] = chunk["usage"] = None
    if request.HasField("prompt_logprobs"):
        chunk["prompt_logprobs"] = _logprobs(part.prompt_logprobs.logprobs)
    return chunk


class CompletionBuilder:
    """Joins the parts of one Generate call."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._merged: dict[int, Any] = {}
        self._texts: dict[int, list[str]] = {}

    def add(self, part: Any) -> None:
        if part.index not in self._merged:
            self._merged[part.index], self._texts[part.index] = pb.GenerateResponse(), []
        self._merged[part.index].MergeFrom(part)  # This appends to lists, but replaces a text.
        self._texts[part.index].append(part.text)

    def build(self, prompt: PlainPrompt) -> Completion:
        for index, merged in self._merged.items():
            merged.text = "".join(self._texts[index])
        replies = [self._merged[index] for index in sorted(self._merged)]
        return _completion(self._request, prompt, replies)


def _completion(request: Any, prompt: PlainPrompt | None, replies: list[Any]) -> Completion:
    completion = cast(Completion, {"prompt": prompt, **_choice(request, replies[0]), "error": None})
    if request.HasField("prompt_logprobs"):
        completion["prompt_logprobs"] = _logprobs(replies[0].prompt_logprobs.logprobs)
    if request.sampling.HasField("n"):
        completion["choices"] = [_choice(request, reply) for reply in replies]
    return completion


def failed_completion(request: Any, prompt: PlainPrompt | None, error: Exception) -> Completion:
    """Has the same keys as the request's other results, so that they make one table."""
    completion = _completion(request, prompt, [pb.GenerateResponse()])
    completion["finish_reason"], completion["error"] = "error", str(error)
    completion.get("choices", []).clear()
    return completion


def read_score(prompt: PlainPrompt, reply: Any) -> Score:
    return {
        "prompt": prompt,
        "start": reply.start,
        "logprobs": _logprobs(reply.logprobs),
        "sum": reply.sum,
        "usage": _scalars(reply.usage),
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
    }
