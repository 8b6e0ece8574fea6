"""Turns a call's options and prompts into request messages."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._errors import invalid
from ._messages import asks_to_continue, to_message, to_tool, to_tool_choice
from ._prompts import PlainPrompt, is_conversation
from ._proto import pb
from ._schemas import schema_text

_RECENT_FIELDS = {
    *("constraint", "thinking_token_budget", "reasoning_effort", "tools", "tool_choice"),
    *("tool_calls", "tool_call_id", "reasoning", "name", "other_fields"),
}


@contextmanager
def blaming(field: str, value: object) -> Iterator[None]:
    """Names the field in protobuf's complaint about a value."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, OverflowError, KeyError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise invalid(field, f"cannot be {reprlib.repr(value)}: {problem}") from None


def _merge(message: Any, field: str, value: object) -> None:
    message.MergeFrom(type(message)(**{field: value}))


def needs_recent_server(request: Any) -> bool:
    """Whether it has fields that a server which predates `takes_constraints` would ignore."""
    fields = [field for field, _ in request.ListFields()]
    if hasattr(request, "sampling"):
        fields += [field for field, _ in request.sampling.ListFields()]
    if hasattr(request, "chat"):
        fields += [field for field, _ in request.chat.ListFields()]
        fields += [field for turn in request.chat.messages for field, _ in turn.ListFields()]
    return any(field.name in _RECENT_FIELDS for field in fields)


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
        if is_conversation(prompt):
            self._fill_chat(request.chat, prompt)
            return request
        with blaming("prompt", prompt):
            _merge(request, "text" if isinstance(prompt, str) else "token_ids", prompt)
        for field, _ in self._chat.ListFields():
            raise invalid(field.name, "is only for a list of messages")
        return request

    def _fill_chat(self, chat: Any, messages: list[dict[str, Any]]) -> None:
        if asks_to_continue(messages[-1]) and not self._chat.add_generation_prompt:
            chat.continue_final_message = True
        chat.MergeFrom(self._chat)
        for index, message in enumerate(messages):
            with blaming(f"messages[{index}]", message):
                chat.messages.append(to_message(message))

    def _constrain(self, name: str, value: Any) -> None:
        if name == "json_object" and value is False:
            return
        if other := self.base.constraint.WhichOneof("kind"):
            raise ValueError(f"it cannot go with {other}")
        if name == "json_schema":
            value = schema_text(value)
        elif name == "choices":
            if isinstance(value, str):
                raise TypeError("it must be a list of texts")
            value = pb.Choices(values=list(value))
        _merge(self.base.constraint, name, value)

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
        elif name == "thinking_token_budget" and value == -1:
            pass  # No limit, as over HTTP.
        elif name == "tools":
            self._chat.tools.extend([to_tool(tool) for tool in value])
        elif name == "tool_choice":
            _merge(self._chat, name, to_tool_choice(value))
        elif name in pb.Constraint.DESCRIPTOR.fields_by_name:
            self._constrain(name, value)
        elif name in pb.Chat.DESCRIPTOR.fields_by_name:
            _merge(self._chat, name, value)
        elif name in request.DESCRIPTOR.fields_by_name:
            _merge(request, name, value)
        else:
            _merge(request.sampling, name, value)
