"""What callers pass: prompts, and keyword arguments. An option that is None is left unset."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, runtime_checkable

Message: TypeAlias = Mapping[str, Any]
"""One turn of a conversation, as the HTTP API takes it: {"role": "user", "content": "Hello"}."""

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
"""Text to continue, token ids to continue, or a conversation to answer."""

FilePath: TypeAlias = str | os.PathLike[str]


@runtime_checkable
class ModelClass(Protocol):
    """A subclass of pydantic.BaseModel."""

    def model_json_schema(self) -> dict[str, Any]: ...
    def model_validate_json(self, text: str, /) -> Any: ...


Schema: TypeAlias = str | Mapping[str, Any] | ModelClass
"""A JSON Schema, the text of one, or a Pydantic class."""


class PromptOptions(TypedDict, total=False):
    """How a prompt becomes tokens. All but the first are for conversations."""

    add_special_tokens: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None


class Constraints(TypedDict, total=False):
    """What the answer must look like. Give at most one. The first two add `parsed` to a result."""

    json_schema: Schema | None
    json_object: bool | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


class Options(PromptOptions, Constraints, total=False):
    """How to generate. inference.proto describes each; what is unset is the model's default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    thinking_token_budget: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    prompt_logprobs_start: int | None
    request_id: str | None
    cache_salt: str | None
    model_identity: str | None


class Pacing(TypedDict, total=False):
    """How many prompts to read ahead of the next result, and whether to show a progress bar."""

    window: int | None
    progress: bool | None


class BatchOptions(Options, Pacing, total=False):
    """With `keep_going`, a prompt that fails gives a result with an `error`, and the rest go on."""

    keep_going: bool | None


class ScoreOptions(PromptOptions, Pacing, total=False):
    """`start` is the first position to score, and `top` the number of alternatives at each."""

    start: int | None
    top: int | None
    request_id: str | None
    cache_salt: str | None
    model_identity: str | None


class ConnectOptions(TypedDict, total=False):
    """How to reach a server. `cistern.connect` describes each."""

    api_key: str | None
    admin_key: str | None
    tls: bool | None
    tls_ca: FilePath | None
    tls_cert: FilePath | None
    tls_key: FilePath | None
    tls_server_name: str | None
    timeout: float | None
    reconnect_timeout: float | None


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an unknown keyword, as Python does for a function that spells its own out."""
    for name in given:
        if name not in known:
            is_constraint = name in ("response_format", "structured_outputs")
            close = difflib.get_close_matches("json_schema" if is_constraint else name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"unexpected option {name!r}: {hint}")
