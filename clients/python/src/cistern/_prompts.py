"""Tells one prompt from a batch, and brings each to a plain form."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeGuard, cast

from ._errors import invalid

PlainPrompt: TypeAlias = str | list[int] | list[dict[str, Any]]


def _unwrapped(value: Any) -> Any:
    """Arrays, tensors and series become lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_batch(value: Any) -> bool:
    """Whether iterating gives prompts, rather than characters, keys or a table's column names."""
    is_table = hasattr(value, "columns")
    return isinstance(value, Iterable) and not (
        isinstance(value, str | bytes | Mapping) or is_table
    )


def as_batch(value: Any) -> Iterable[Any] | None:
    """The prompts in a call's argument, or None if it is not a batch."""
    value = _unwrapped(value)
    if not _is_batch(value):
        return None
    first = value[0] if isinstance(value, Sequence) and value else None
    return None if isinstance(first, Integral | Mapping) else cast(Iterable[Any], value)


def check_batch(prompts: Any) -> None:
    if not _is_batch(prompts):
        raise TypeError(f"expected an iterable of prompts, not a {type(prompts).__name__}")


def plain_prompt(prompt: Any, *, is_chat: bool = False) -> PlainPrompt:
    """A copy that JSON can hold. In a chat, a text is what the user says."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": str(prompt)}] if is_chat else str(prompt)
    items = _unwrapped(prompt)
    if isinstance(items, Sequence) and not isinstance(items, bytes):
        if all(isinstance(item, Mapping) or hasattr(item, "model_dump") for item in items):
            return [_plain_message(item) for item in items]
        if not is_chat and all(isinstance(item, Integral) for item in items):
            return [int(item) for item in items]
    kinds = "a text" if is_chat else "a text, a list of token ids"
    raise invalid("prompt", f"must be {kinds} or a list of messages, not {_describe(prompt)}")


def is_conversation(prompt: PlainPrompt | None) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):  # A reply of OpenAI's client.
        message = message.model_dump(exclude_none=True)
    fields = {name: value for name, value in message.items() if value is not None}
    may_be_empty = fields.get("role") == "assistant" or fields.keys() & {"tool_call_id", "tools"}
    if not (
        isinstance(fields.get("role"), str)
        and isinstance(fields.get("content", "" if may_be_empty else None), str | list | tuple)
        and isinstance(fields.get("tool_calls", ()), list | tuple)
    ):
        raise invalid(
            "messages",
            "each must have a 'role', a 'content' that is a text or a list of parts, and any "
            f"'tool_calls' in a list, not {_describe(fields)}",
        )
    if all(isinstance(value, str) for value in fields.values()):
        return fields
    try:
        return dict(json.loads(json.dumps(fields, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise invalid("messages", f"cannot have {_describe(fields)}: {error}") from None


def _describe(value: object) -> str:
    return f"{' '.join(reprlib.repr(value).split())} ({type(value).__name__})"
