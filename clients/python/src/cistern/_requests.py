"""Turns a call's options and prompts into request messages."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._errors import InvalidRequestError
from ._prompts import PlainPrompt
from ._proto import pb


@contextmanager
def blaming(field: str, value: object) -> Iterator[None]:
    """Names the field in protobuf's complaint about a value."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InvalidRequestError(f"{field}: cannot be {reprlib.repr(value)}: {error}") from None


def _merge(message: Any, field: str, value: object) -> None:
    message.MergeFrom(type(message)(**{field: value}))


class RequestTemplate:
    """A call's options, checked once, for any number of prompts."""

    def __init__(self, kind: Any, options: Mapping[str, Any]) -> None:
        self.base = kind()
        self._chat = pb.Chat()
        for name, value in options.items():
            if value is not None:
                with blaming(name, value):
                    self._set(name, value)

    def fill(self, prompt: PlainPrompt) -> Any:
        request = type(self.base)()
        request.CopyFrom(self.base)
        with blaming("prompt", prompt):
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                request.chat.CopyFrom(self._chat)
                _merge(request.chat, "messages", prompt)
                return request
            _merge(request, "text" if isinstance(prompt, str) else "token_ids", prompt)
        for field, _ in self._chat.ListFields():
            raise InvalidRequestError(f"{field.name}: is only for a list of messages")
        return request

    def _set(self, name: str, value: Any) -> None:
        request = self.base
        if name == "prompt_logprobs":
            request.prompt_logprobs.top = value
        elif name == "prompt_logprobs_start":
            request.prompt_logprobs.start = value
        elif name == "chat_template_kwargs":
            self._chat.chat_template_kwargs = json.dumps(dict(value))
        elif name == "stop" and isinstance(value, str):
            request.sampling.stop.append(value)
        elif name == "logit_bias":  # Its keys are texts if it came from JSON.
            _merge(request.sampling, name, {int(token): bias for token, bias in value.items()})
        elif name in pb.Chat.DESCRIPTOR.fields_by_name:
            _merge(self._chat, name, value)
        elif name in request.DESCRIPTOR.fields_by_name:
            _merge(request, name, value)
        else:
            _merge(request.sampling, name, value)
