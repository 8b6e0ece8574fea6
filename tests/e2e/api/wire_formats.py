"""Holds replies of /v1/responses and /v1/messages to the types of the official clients, and streams
to the order of their events. The clients themselves check neither."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import anthropic.types
import openai.types.responses
import pydantic

from tests.e2e.server import HttpReply

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

_RESPONSE_EVENT: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
    openai.types.responses.ResponseStreamEvent
)
_MESSAGE_EVENT: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
    anthropic.types.RawMessageStreamEvent
)


def _unknown_fields(value: object) -> Iterator[str]:
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or {}
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            yield from _unknown_fields(item)


def _checked(kind: Any, value: Any, extra: str = "") -> Any:
    """`value`, which must be of the type, with no conversion and no unknown field but `extra`."""
    validate = getattr(kind, "validate_json", None) or kind.model_validate_json
    assert set(_unknown_fields(validate(json.dumps(value), strict=True))) <= set(extra.split())
    return value


def _events(reply: HttpReply) -> list[Any]:
    assert (reply.status, reply.headers["Content-Type"]) == (200, "text/event-stream"), reply.body
    *frames, end = re.sub(r"(?m)^: keep-alive\n\n", "", reply.body.decode()).split("\n\n")
    assert not end
    events = []
    for frame in frames:
        name, data = frame.splitlines()  # This also splits at Unicode's line separators.
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def anthropic_error(body: Any) -> tuple[str, str]:
    """Its type and message."""
    error = _checked(anthropic.types.ErrorResponse, body)["error"]
    return error["type"], error["message"]


def whole_response(reply: HttpReply) -> Any:
    assert reply.status == 200, reply.body
    return _checked(openai.types.responses.Response, reply.json(), "store")


def whole_message(reply: HttpReply) -> Any:
    assert reply.status == 200, reply.body
    return _checked(anthropic.types.Message, reply.json())


def _events_of_item(index: int, item: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The events that must give the item, with its deltas as one."""
    place = {"output_index": index, "item_id": item["id"]}
    empty: dict[str, Any]
    if item["type"] == "function_call":
        name, text, empty = "response.function_call_arguments", item["arguments"], {"arguments": ""}
        inner = [
            {"type": f"{name}.delta", **place, "delta": text},
            {"type": f"{name}.done", **place, "arguments": text},
        ]
    else:
        (part,) = item["content"]
        name, text, empty = f"response.{part['type']}", part["text"], {"content": []}
        place["content_index"] = 0
        logprobs: dict[str, Any] = {"logprobs": []} if item["type"] == "message" else {}
        inner = [
            {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
            {"type": f"{name}.delta", **place, **logprobs, "delta": text},
            {"type": f"{name}.done", **place, **logprobs, "text": text},
            {"type": "response.content_part.done", **place, "part": part},
        ]
    begun = {**item, **empty, "status": "in_progress"}
    return [
        {"type": "response.output_item.added", "output_index": index, "item": begun},
        *(event for event in inner if event.get("delta") != ""),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def streamed_response(reply: HttpReply) -> Any:
    """The response in the last event, which all of the others must agree with."""
    events: list[Any] = []
    for number, event in enumerate(_events(reply)):
        assert _checked(_RESPONSE_EVENT, event, "store error").pop("sequence_number") == number
        if "delta" in event and "delta" in events[-1]:
            assert event | {"delta": ""} == events[-1] | {"delta": ""}
            events[-1]["delta"] += event["delta"]
        else:
            events.append(event)
    created, in_progress, *middle, last = events
    response = last["response"]
    unset = dict.fromkeys(("error", "incomplete_details", "usage"))
    begun = response | unset | {"status": "in_progress", "output": []}
    assert created == {"type": "response.created", "response": begun}
    assert in_progress == {"type": "response.in_progress", "response": begun}
    assert last["type"] == f"response.{response['status']}"
    expected = [event for each in enumerate(response["output"]) for event in _events_of_item(*each)]
    if response["status"] == "failed":
        error = middle.pop()
        assert error["message"] == error["error"]["message"] == response["error"]["message"]
        while expected and expected[-1]["type"].endswith(".done"):
            expected.pop()
    assert middle == expected
    return response


def streamed_message(reply: HttpReply) -> Any:
    """The message that the events add up to, or its `content` and `error`. Each call's input is
    left as text."""
    start, *events = _events(reply)
    message = _checked(_MESSAGE_EVENT, start)["message"]
    blocks = message["content"]
    letters = ""
    for event in events:
        if event["type"] == "error":
            assert event is events[-1]
            return {"content": blocks, "error": anthropic_error(event)}
        kind, delta = _checked(_MESSAGE_EVENT, event)["type"], event.get("delta")
        if kind == "content_block_start":
            blocks.append(event["content_block"])
            if "input" in blocks[-1]:
                assert blocks[-1]["input"] == {}
                blocks[-1]["input"] = ""
        elif kind == "content_block_delta":
            (field,) = delta.keys() - {"type"}
            blocks[-1]["input" if field == "partial_json" else field] += delta[field]
        elif kind == "message_delta":
            prompt = event["usage"]["input_tokens"] + event["usage"]["cache_read_input_tokens"]
            assert message["usage"]["input_tokens"] == prompt
            message |= delta | {"usage": event["usage"]}
        assert event.get("index", len(blocks) - 1) == len(blocks) - 1
        letters += {"content_block_start": "(", "content_block_stop": ")"}.get(kind, kind[0])
    assert re.fullmatch(r"(\(c*\))*mm", letters) and events[-1]["type"] == "message_stop"
    return message
