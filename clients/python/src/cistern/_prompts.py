"""Tells one prompt from a batch, and brings each to a plain form."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias, cast

from ._errors import InvalidRequestError

PlainPrompt: TypeAlias = str | list[int] | list[dict[str, str]]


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
        if all(isinstance(item, Mapping) for item in items):
            return [_plain_message(item) for item in items]
        if not is_chat and all(isinstance(item, Integral) for item in items):
            return [int(item) for item in items]
    kinds = "a text" if is_chat else "a text, a list of token ids"
    raise InvalidRequestError(
        f"prompt: must be {kinds} or a list of messages, not {_describe(prompt)}"
    )


def _plain_message(message: Mapping[str, Any]) -> dict[str, str]:
    fields = {name: value for name, value in message.items() if value is not None}
    if fields.keys() != {"role", "content"} or not all(isinstance(v, str) for v in fields.values()):
        raise InvalidRequestError(
            f"messages: each must have just the texts 'role' and 'content', not {_describe(fields)}"
        )
    return fields


def _describe(value: object) -> str:
    return f"{' '.join(reprlib.repr(value).split())} ({type(value).__name__})"
