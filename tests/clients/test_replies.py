"""Schemas, tools and reasoning in the Python package."""

import asyncio
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import grpc
import jsonschema
import pydantic
import pytest
from openai.types.chat import ChatCompletionMessage

from tests.e2e.client import pb, pb_grpc
from tests.e2e.weather_chat import (
    ANSWER,
    ARGUMENTS,
    CALLS,
    HISTORY,
    QUESTION,
    REPORT,
    SCHEMA,
    THOUGHT,
    TOOLS,
    WeatherServer,
)


class Report(pydantic.BaseModel):
    city: Literal["Tromsø", "Lima"]
    degrees: int


class WarmReport(Report):
    @pydantic.field_validator("degrees")
    @classmethod
    def is_warm(cls, degrees):
        assert degrees > 0, "too cold"
        return degrees


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    with WeatherServer(build_dir, tmp_path_factory.mktemp("weather")) as server:
        yield server


def test_json_is_parsed_as_the_schema_was_given(client, server):
    script = server.script("report")
    schema = Report.model_json_schema()
    for options in (
        {"json_schema": schema},
        {"json_schema": json.dumps(schema)},
        {"json_object": True},
    ):
        assert client("a", **options, **script)["parsed"] == REPORT
    result = client.chat("a", json_schema=Report, n=2, **script)
    assert [each["parsed"] for each in (result, *result["choices"])] == [Report(**REPORT)] * 3
    assert "parsed" not in client("a", json_object=False, **script)


def test_each_constraint_reaches_the_server(client):
    wild = {"temperature": 100, "seed": 1}
    parsed = client("a", json_schema=SCHEMA, **wild)["parsed"]
    jsonschema.validate(parsed, SCHEMA)
    assert list(parsed) == ["degrees", "city"]
    assert re.fullmatch("[0-9]{3}", client("a", regex="[0-9]{3}", **wild)["text"])
    assert client("a", choices=("up", "down"), **wild)["text"] in ("up", "down")
    assert client("a", grammar='root ::= "é" "!"', **wild)["text"] == "é!"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": Report, "max_tokens": 2}, "cut short after 2 tokens: .* max_tokens"),
        ({"json_object": True, "stop": "degrees"}, "cut short by the stop string 'degrees'"),
        ({"json_schema": WarmReport}, "(?s)cannot be parsed: .*too cold"),
    ],
)
def test_json_that_cannot_be_parsed_is_an_error_with_its_text(
    cistern, client, server, options, message
):
    options = options | server.script("report")
    with pytest.raises(cistern.ParseError, match=message) as raised:
        client("a", **options)
    result = pickle.loads(pickle.dumps(raised.value)).result
    assert result["text"].startswith('{"') and result["parsed"] is None
    with pytest.raises(cistern.ParseError, match=message):
        client.stream("a", **options).result()

    kept, refused = client.chat(["a", None], keep_going=True, **options)
    assert (kept["text"], kept["parsed"]) == (result["text"], None)
    assert re.search(message, kept["error"]) and kept.keys() == refused.keys()


PARTS = [{"type": "text", "text": "Is it"}, {"type": "input_text", "text": "cold?"}]
AS_OBJECTS = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


@pytest.mark.parametrize(
    "messages",
    [
        HISTORY,
        [{"role": "user", "content": PARTS}, {"role": "assistant", "refusal": "No."}, *QUESTION],
        [
            *QUESTION,
            {"role": "assistant", "tool_calls": AS_OBJECTS},
            {"role": "tool", "content": ""},
        ],
        [
            *QUESTION,
            {
                "role": "assistant",
                "reasoning_content": "Hm",
                "annotations": [],
                "tool_calls": CALLS,
            },
            {"role": "tool", "tool_call_id": "call1", "content": PARTS},
        ],
        [*QUESTION, {"role": "assistant", "content": "It is", "prefix": True}],
    ],
    ids=["history", "parts", "arguments-as-objects", "from-a-library", "prefix"],
)
def test_messages_give_the_tokens_that_they_give_over_http(client, server, messages):
    expected = server.post("/tokenize", {"messages": messages, "tools": TOOLS}).json()["tokens"]
    assert client.tokenize(messages, tools=TOOLS) == expected


@pytest.mark.parametrize(
    "choice",
    [
        "auto",
        "none",
        "required",
        {"type": "function", "function": {"name": "time"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "report"}}]},
        },
    ],
    ids=str,
)
def test_a_choice_of_tools_has_the_effect_that_it_has_over_http(client, server, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 60, **server.script("thought")}
    expected = server.chat_over_http(QUESTION, **options)["choices"][0]
    result = client.chat(QUESTION, **options)
    assert result["token_ids"] == expected["token_ids"]
    assert result["finish_reason"] == expected["finish_reason"]


def test_a_result_goes_back_into_the_conversation(client, server):
    options = {"tools": TOOLS, **server.script("calls")}
    result = client.chat(QUESTION, thinking_token_budget=-1, **options)
    assert result["finish_reason"] == "tool_calls" and result["usage"]["reasoning_tokens"] > 0
    assert [call["function"] for call in result["tool_calls"]] == [
        call["function"] for call in CALLS
    ]
    assert json.loads(json.dumps(result)) == result

    def prompt_after(message):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Snow"}
            for call in message["tool_calls"]
        ]
        return client.detokenize(client.tokenize([*QUESTION, message, *results], tools=TOOLS))

    over_http = server.chat_over_http(QUESTION, **options)["choices"][0]["message"]
    assert prompt_after(result["message"]) == prompt_after(over_http)
    assert "Two of them" in prompt_after(result["message"])
    from_openai = ChatCompletionMessage.model_validate(over_http)
    assert client.tokenize([*QUESTION, from_openai]) == client.tokenize([*QUESTION, over_http])


def test_a_tools_parameters_may_be_a_class(client):
    def tokens(parameters):
        tool = {"type": "function", "function": {"name": "report", "parameters": parameters}}
        return client.tokenize(QUESTION, tools=[tool])

    assert tokens(Report) == tokens(Report.model_json_schema()) != tokens(None)


def test_a_stream_has_reasoning_and_calls_in_parts(cistern, client, server):
    options = {"tools": TOOLS, **server.script("calls")}
    stream = client.stream(QUESTION, **options)
    chunks = list(stream)
    assert "".join(chunk["reasoning"] for chunk in chunks) == "Two of them, then."
    deltas = [delta for chunk in chunks for delta in chunk["tool_calls"]]
    for index, arguments in enumerate(ARGUMENTS):
        own = [delta["function"] for delta in deltas if delta["index"] == index]
        assert "".join(part["name"] for part in own) == "weather"
        assert "".join(part["arguments"] for part in own) == arguments
    calls = stream.result()["message"]["tool_calls"]
    assert [call["function"] for call in calls] == [call["function"] for call in CALLS]
    assert [call["id"] for call in calls] == [delta["id"] for delta in deltas if delta["id"]]

    left = client.stream(QUESTION, **options)
    left.close()
    with pytest.raises(cistern.ClosedError):
        left.result()


def test_the_asynchronous_client_has_it_all(cistern, server):
    async def main():
        async with cistern.aio.connect(server.grpc_address) as client:
            report = await client("a", json_schema=Report, **server.script("report"))
            return report, await client.stream(QUESTION, **server.script("thought")).result()

    report, thought = asyncio.run(main())
    assert report["parsed"] == Report(**REPORT)
    assert thought["message"] == {"role": "assistant", "content": ANSWER, "reasoning": THOUGHT}


@pytest.mark.parametrize(
    "prompt, options, field, message",
    [
        ("a", {"top_p": 2}, "top_p", "from 0 to 1"),
        ("a", {"json_schema": {"contains": {"const": 1}}}, "json_schema", "contains"),
        ("a", {"json_schema": dict}, "json_schema", "Pydantic class"),
        ("a", {"json_schema": Report(**REPORT)}, "json_schema", "Pydantic class"),
        ("a", {"regex": "a", "choices": ["a"]}, "choices", "cannot go with regex"),
        ("a", {"choices": "ab"}, "choices", "list of texts"),
        ("a", {"tools": TOOLS}, "tools", "only for a list of messages"),
        (QUESTION, {"tools": [{"name": "a"}]}, "tools", "a tool is written"),
        (
            QUESTION,
            {"tools": [{"function": {"name": "a", "parameters": "["}}]},
            "tools[0].parameters",
            "JSON",
        ),
        (QUESTION, {"tools": TOOLS, "tool_choice": "time"}, "tool_choice", '"required"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages[0]", "image_url"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "messages[0]", "'text' is missing"),
        ([{**QUESTION[0], "mood": object()}], {}, "messages", "not JSON serializable"),
    ],
)
def test_an_error_has_its_field(cistern, client, prompt, options, field, message):
    with pytest.raises(cistern.InvalidRequestError, match=message) as raised:
        client(prompt, **options)
    assert raised.value.field == field


def test_an_error_has_the_servers_reason(cistern, client):
    with pytest.raises(cistern.InvalidRequestError) as raised:
        client.stream("a", max_tokens=9999).result()
    assert raised.value.reason == "CONTEXT_LENGTH_EXCEEDED"


def test_a_reply_that_the_server_cannot_hold_whole_is_streamed(cistern, serve):
    server = serve("--request-memory", "64KiB")
    with cistern.connect(server.grpc_address) as client:
        assert len(client("a", max_tokens=2000, ignore_eos=True)["token_ids"]) == 2000
    assert server.metrics()("requests_rejected_total") == 1


class OlderServer(pb_grpc.InferenceServiceServicer):
    def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(max_model_len=100)

    def Generate(self, request, context):
        yield pb.GenerateResponse(text="streamed", finish_reason="FINISH_REASON_STOP")


def test_an_older_server_is_not_sent_what_it_would_ignore(cistern):
    older = grpc.server(ThreadPoolExecutor(1))
    pb_grpc.add_InferenceServiceServicer_to_server(OlderServer(), older)
    port = older.add_insecure_port("127.0.0.1:0")
    older.start()
    try:
        with cistern.connect(f"127.0.0.1:{port}") as client:
            assert client.chat("a")["text"] == "streamed"
            for prompt, options in (
                ("a", {"regex": "a"}),
                (QUESTION, {"tools": TOOLS}),
                (HISTORY, {}),
            ):
                with pytest.raises(cistern.InvalidRequestError, match="too old"):
                    client(prompt, **options)
    finally:
        older.stop(None).wait()
