"""Turns the messages and tools of the HTTP API, which are OpenAI's, into those of the proto."""

import json
from collections.abc import Mapping
from typing import Any

from ._proto import pb
from ._schemas import schema_text

_TEXT_PARTS = ("text", "input_text", "output_text")
_TOOL_MODES = {
    "auto": "TOOL_MODE_AUTO",
    "none": "TOOL_MODE_NONE",
    "required": "TOOL_MODE_REQUIRED",
    "any": "TOOL_MODE_REQUIRED",
}


def to_message(message: Mapping[str, Any]) -> Any:
    """What the proto has no field for goes to the template as it is, as it does over HTTP."""
    rest = dict(message)
    for name in ("audio", "images"):
        if rest.pop(name, None):
            raise ValueError(f"{name!r} is not supported")
    # An assistant that declined to answer has its words in `refusal`.
    content = rest.pop("content") if "content" in rest else rest.pop("refusal", "")
    turn = pb.ChatMessage(role=rest.pop("role"), content=_joined(content))
    if turn.role == "assistant":
        _take_assistants_fields(rest, turn)
    for name in ("tool_call_id", "name"):
        if rest.get(name) and isinstance(rest[name], str):
            setattr(turn, name, rest.pop(name))
    if rest:
        turn.other_fields = json.dumps(rest)
    return turn


def asks_to_continue(message: Mapping[str, Any]) -> bool:
    """How Mistral's, DeepSeek's and Moonshot's clients ask to go on with the last message."""
    return message.get("prefix") is True or message.get("partial") is True


def _joined(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(map(_text_of, content))


def _text_of(part: Mapping[str, Any]) -> Any:
    kind = part.get("type", "text")
    if kind not in (*_TEXT_PARTS, "refusal"):
        raise ValueError(f"a part of type {kind!r} is not supported")
    return part["refusal" if kind == "refusal" else "text"]


def _take_assistants_fields(rest: dict[str, Any], turn: Any) -> None:
    for added_by_a_library in ("parsed", "annotations"):
        rest.pop(added_by_a_library, None)
    turn.reasoning = rest.pop("reasoning_content", rest.pop("reasoning", ""))
    if all(map(_is_plain_call, rest.get("tool_calls", ()))):
        for call in rest.pop("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"].get("arguments")
            turn.tool_calls.add(id=call.get("id"), name=name, arguments=arguments)


def _is_plain_call(call: Mapping[str, Any]) -> bool:
    function = call.get("function") or {}
    return (
        call.keys() <= {"id", "type", "function", "index"}
        and function.keys() <= {"name", "arguments", "parsed_arguments"}
        and call.get("type") in ("function", None)
        and bool(function.get("name"))
        and isinstance(function.get("arguments"), str | None)
    )


def to_tool(tool: Mapping[str, Any]) -> Any:
    fields = dict(_function_of(tool))
    if fields.get("parameters") is not None:
        fields["parameters"] = schema_text(fields["parameters"])
    return pb.Tool(**fields)


def to_tool_choice(choice: str | Mapping[str, Any]) -> Any:
    if isinstance(choice, str):
        if choice not in _TOOL_MODES:
            raise ValueError('it must be "auto", "none", "required" or a dict')
        return pb.ToolChoice(mode=_TOOL_MODES[choice])
    if choice.get("type") != "allowed_tools":
        return pb.ToolChoice(name=_function_of(choice)["name"] or "")
    allowed = choice["allowed_tools"]
    if not allowed["tools"]:
        raise ValueError("it allows no tool")
    message = to_tool_choice(allowed.get("mode", "auto"))
    message.allowed_names.extend(_function_of(tool)["name"] for tool in allowed["tools"])
    return message


def _function_of(wrapper: Mapping[str, Any]) -> Any:
    known = {"type", "function", "cache_control"}
    is_tool = isinstance(wrapper, Mapping) and wrapper.keys() <= known
    if not is_tool or wrapper.get("type", "function") != "function":
        raise ValueError('a tool is written {"type": "function", "function": {"name": ...}}')
    return wrapper["function"]
