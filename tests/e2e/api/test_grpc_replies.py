"""Constraints, tools, reasoning, Complete and error details, as a gRPC client sees them."""

import bisect
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from importlib.util import find_spec

import grpc
import jsonschema
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import Client, collect, error_of, generate_request, pb, positions
from tests.e2e.models import IM_START, random_tokens
from tests.e2e.weather_chat import (
    ARGUMENTS,
    CALLS,
    FUNCTIONS,
    HISTORY,
    QUESTION,
    SCHEMA,
    THOUGHT,
    TOOLS,
    WeatherServer,
)

TYPED_TOOLS = [
    each | ({"parameters": json.dumps(each["parameters"])} if "parameters" in each else {})
    for each in FUNCTIONS
]
TYPED_HISTORY = [
    HISTORY[0],
    {
        "role": "user",
        "content": HISTORY[1]["content"],
        "name": "Ann",
        "other_fields": '{"mood": [1, "é"]}',
    },
    HISTORY[2] | {"tool_calls": [{"id": call["id"], **call["function"]} for call in CALLS]},
    *HISTORY[3:],
]
ASKED = {"messages": QUESTION}


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory):
    with WeatherServer(build_dir, tmp_path_factory.mktemp("weather")) as server:
        yield server
        server.wait_until_idle()


def complete(client, prompt, **fields):
    return client.inference.Complete(generate_request(prompt, **fields), timeout=DEADLINE_SECONDS)


def failure_of(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value


def details_of(error):
    """By the name of each one's type."""
    status = status_pb2.Status.FromString(
        dict(error.trailing_metadata())["grpc-status-details-bin"]
    )
    assert (status.code, status.message) == (error.code().value[0], error.details())
    details = {}
    for packed in status.details:
        name = packed.TypeName().removeprefix("google.rpc.")
        assert packed.Unpack(details.setdefault(name, getattr(error_details_pb2, name)()))
    assert details["ErrorInfo"].domain == "cistern"
    return details


def violation_of(error):
    details = details_of(error)
    assert error.code() == StatusCode.INVALID_ARGUMENT and "RetryInfo" not in details
    (violation,) = details["BadRequest"].field_violations
    return violation


def test_a_conversation_gives_the_tokens_that_it_gives_over_http(server):
    body = {"messages": HISTORY, "tools": TOOLS, "reasoning_effort": "low"}
    expected = server.post("/tokenize", body).json()["tokens"]
    chat = {"messages": TYPED_HISTORY, "tools": TYPED_TOOLS, "reasoning_effort": "low"}
    assert server.client.tokenize(chat) == expected
    text = server.post("/detokenize", {"tokens": expected}).json()["prompt"]
    for shown in (THOUGHT, "Ann[1, 'é']", "東京", "Rain", "“anywhere”", "low"):
        assert shown in text


@pytest.mark.skipif(not (find_spec("trl") or os.environ.get("CI")), reason="trl is not installed")
def test_it_does_with_a_published_template_that_knows_tools_too(serve):
    qwen = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    ids = "{% for m in messages %}{{ m.tool_call_id }}{{ m.tool_calls }}{% endfor %}"
    server = serve("--chat-template", qwen + ids)
    expected = server.post("/tokenize", {"messages": HISTORY, "tools": TOOLS}).json()["tokens"]
    assert server.client.tokenize({"messages": TYPED_HISTORY, "tools": TYPED_TOOLS}) == expected
    assert server.post("/detokenize", {"tokens": expected}).json()["prompt"].count("call1") == 2


def test_reasoning_and_calls_are_the_same_streamed_whole_and_over_http(server):
    chat, fields = {**ASKED, "tools": TYPED_TOOLS}, server.script("calls")
    (whole,) = complete(server.client, chat, **fields).choices
    assert (whole.reasoning, whole.text) == ("Two of them, then.", "")
    assert [(call.name, call.arguments) for call in whole.tool_calls] == [
        ("weather", arguments) for arguments in ARGUMENTS
    ]
    assert whole.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert len({call.id for call in whole.tool_calls} - {""}) == 2
    usage = server.chat_over_http(QUESTION, tools=TOOLS, **fields)["usage"]
    assert (
        whole.usage.reasoning_tokens == usage["completion_tokens_details"]["reasoning_tokens"] > 0
    )

    parts = list(server.client.start(chat, **fields))
    assert "".join(part.reasoning for part in parts) == whole.reasoning
    for index, arguments in enumerate(ARGUMENTS):
        first, *later = own = [d for part in parts for d in part.tool_calls if d.index == index]
        assert first.id and first.name == "weather"
        assert not any(delta.id or delta.name for delta in later)
        assert "".join(delta.arguments for delta in own) == arguments
    assert parts[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert parts[-1].usage.reasoning_tokens == whole.usage.reasoning_tokens


@pytest.mark.parametrize(
    "url, chat, details",
    [
        ("/v1/chat/completions", {"messages": QUESTION}, "completion_tokens_details"),
        ("/v1/responses", {"input": QUESTION}, "output_tokens_details"),
    ],
)
def test_a_batch_rows_usage_counts_the_reasoning_that_its_reply_does(server, url, chat, details):
    row = pb.RunBatchRowRequest(url=url, body=json.dumps(chat | server.script("calls")))
    *pieces, last = server.client.inference.RunBatchRow(row, timeout=DEADLINE_SECONDS)
    usage = json.loads(b"".join(piece.body for piece in pieces))["usage"]
    assert last.usage.reasoning_tokens == usage[details]["reasoning_tokens"] > 0


@pytest.mark.parametrize(
    "fields, names",
    [
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"mode": "TOOL_MODE_NONE"}}, []),
        ({"tool_choice": {"name": "time"}}, ["time"]),
        (
            {
                "tool_choice": {"mode": "TOOL_MODE_REQUIRED", "allowed_names": ["report"]},
                "parallel_tool_calls": False,
            },
            ["report"],
        ),
    ],
)
def test_the_choice_of_tools_is_kept(server, fields, names):
    chat = {**ASKED, "tools": TYPED_TOOLS, **fields}
    (choice,) = complete(server.client, chat, max_tokens=200, **server.script("calls")).choices
    assert [call.name for call in choice.tool_calls] == names


def test_a_budget_ends_the_reasoning_where_it_does_over_http(server):
    fields = {"thinking_token_budget": 2, "max_tokens": 30, **server.script("thought")}
    (choice,) = complete(server.client, ASKED, **fields).choices
    assert (
        list(choice.token_ids)
        == server.chat_over_http(QUESTION, **fields)["choices"][0]["token_ids"]
    )
    assert choice.reasoning != THOUGHT


@pytest.mark.parametrize(
    "constraint, matches",
    [
        (
            {"json_schema": json.dumps(SCHEMA)},
            lambda text: (
                not jsonschema.validate(json.loads(text), SCHEMA)
                and list(json.loads(text)) == ["degrees", "city"]
            ),
        ),
        ({"regex": r"[0-9]{3}-é"}, re.compile(r"[0-9]{3}-é").fullmatch),
        ({"choices": {"values": ['a "b"', "c|d"]}}, {'a "b"', "c|d"}.__contains__),
        ({"grammar": 'root ::= "(" [xy] ")"'}, {"(x)", "(y)"}.__contains__),
    ],
    ids=["schema", "regex", "choices", "grammar"],
)
def test_a_constraint_holds_streamed_and_whole(server, constraint, matches):
    fields = {"constraint": constraint, "n": 4, "seed": 1, "temperature": 100}
    streamed = collect(server.client.start("a", **fields))
    assert all(each.finish_reason == "stop" and matches(each.text) for each in streamed)
    whole = complete(server.client, "a", **fields).choices
    assert [each.text for each in whole] == [each.text for each in streamed]


def test_json_mode_gives_an_object_and_bans_other_text(server):
    fields = {"constraint": {"json_object": True}, "max_tokens": 20}
    assert json.loads(server.client.generate("a", **fields, **server.script("report")).text)
    assert server.client.generate("a", **fields, **server.script("thought")).text.startswith("{")


def test_complete_gives_what_the_stream_adds_up_to(tiny_server):
    prompt = random_tokens(400, seed=1)  # Its logprobs, and each choice's, take several pieces.
    fields = {"n": 3, "seed": 1, "max_tokens": 80, "logprobs": 20, "stop": ["e"], "request_id": "r"}
    fields |= {"prompt_logprobs": {"start": 5, "top": 3}, "min_tokens": 70}
    expected = collect(tiny_server.client.start(prompt, **fields))
    reply = complete(tiny_server.client, prompt, **fields)
    assert (reply.request_id, reply.prompt_logprobs.start) == ("r", 5)
    assert positions(reply.prompt_logprobs.logprobs) == expected[0].prompt_logprobs
    for choice, streamed in zip(reply.choices, expected, strict=True):
        assert (choice.text, list(choice.token_ids)) == (streamed.text, streamed.tokens)
        assert positions(choice.logprobs) == streamed.logprobs
        assert (choice.stop_string or None) == streamed.stop_reason
        assert choice.usage.completion_tokens == streamed.usage.completion_tokens


def test_complete_can_be_aborted_and_cancelled(tiny_server):
    request = generate_request("a", request_id="held")
    with tiny_server.frozen():
        aborted = tiny_server.client.inference.Complete.future(request)
        cancelled = tiny_server.client.inference.Complete.future(generate_request("b"))
        tiny_server.wait_for_requests(2)
        assert tiny_server.client.abort("held") == 1 and cancelled.cancel()
    assert aborted.result(DEADLINE_SECONDS).choices[0].finish_reason == pb.FINISH_REASON_ABORT
    tiny_server.wait_until_idle()


def test_a_whole_reply_is_charged_as_it_grows(serve):
    server = serve("--request-memory", "1MiB", "--kv-cache-tokens", 4096)
    # Each could come to take 90 KiB, so they would not all fit if that were charged at once.
    with ThreadPoolExecutor(24) as threads, server.frozen():
        calls = [
            threads.submit(complete, server.client, "a", stop_token_ids=[9], logit_bias={9: 100})
            for _ in range(24)
        ]
        server.wait_for_requests(24)
    assert {call.result().choices[0].stop_token_id for call in calls} == {9}

    too_large = failure_of(complete, server.client, "a", n=2, logprobs=20)
    assert too_large.code() == StatusCode.OUT_OF_RANGE and "stream it" in too_large.details()
    server.wait_until_clean()


def test_long_text_is_delivered_although_request_memory_has_no_room_for_it(serve):
    server = serve("--request-memory", "512KiB")
    fields = {"n": 12, "logit_bias": {IM_START: 100}, "skip_special_tokens": False}

    def is_too_large(max_tokens):
        try:
            complete(server.client, "a", max_tokens=max_tokens, stop_token_ids=[IM_START], **fields)
        except grpc.RpcError as error:
            assert "stream it" in error.details()
            return True
        return False

    # The longest request that fits. At 12 bytes a token, its text is more than it is charged for.
    length = bisect.bisect(range(1, 1000), False, key=is_too_large)
    assert 600 < length < 999
    reply = complete(server.client, "a", max_tokens=length, **fields)
    assert [choice.text for choice in reply.choices] == ["<|im_start|>" * length] * 12
    server.wait_until_clean()


@pytest.mark.parametrize(
    "prompt, fields, path, problem",
    [
        ("a", {"top_p": 2}, "sampling.top_p", "must be from 0 to 1, not 2"),
        ("a", {"constraint": {}}, "constraint", "needs json_object"),
        ("a", {"constraint": {"json_schema": "{"}}, "constraint.json_schema", ""),
        (
            "a",
            {"constraint": {"json_schema": '{"type": "array", "contains": {"const": 1}}'}},
            "constraint.json_schema",
            "contains",
        ),
        ("a", {"constraint": {"regex": r"(a)\1"}}, "constraint.regex", ""),
        ("a", {"constraint": {"choices": {}}}, "constraint.choices", ""),
        ("a", {"constraint": {"grammar": "root ::= nowhere"}}, "constraint.grammar", "nowhere"),
        ("a", {"thinking_token_budget": 1}, "sampling.thinking_token_budget", ""),
        (
            {**ASKED, "tools": [{"name": "a"}, {"name": "b", "parameters": "[]"}]},
            {},
            "chat.tools[1].parameters",
            "is not a JSON object",
        ),
        ({**ASKED, "tools": TYPED_TOOLS, "tool_choice": {"name": "x"}}, {}, "chat.tool_choice", ""),
    ],
)
def test_a_refusal_names_its_field_in_the_details(server, prompt, fields, path, problem):
    stream = server.client.start(prompt, **fields)
    for error in (failure_of(next, stream), failure_of(complete, server.client, prompt, **fields)):
        violation = violation_of(error)
        assert violation.field == path and problem in violation.description
        assert error.details().endswith(f": {violation.description}")


def test_the_details_say_why_and_whether_to_try_again(serve):
    server = serve("--max-grpc-calls", 1)

    with server.frozen():
        held = server.client.start("a", max_tokens=1)
        server.wait_for_requests(1)
        details = details_of(error_of(server.client.start("a")))
    assert details["ErrorInfo"].reason == "RESOURCE_EXHAUSTED"
    assert details["RetryInfo"].retry_delay.ToSeconds() == 1
    collect(held)
    unknown = failure_of(server.client.channel.unary_unary("/a/b"), b"")
    assert details_of(unknown)["ErrorInfo"].reason == "UNIMPLEMENTED"


def test_some_errors_have_a_reason_of_their_own(serve):
    server = serve()

    def reason_for(**fields):
        details = details_of(error_of(server.client.start("a", **fields)))
        assert "RetryInfo" not in details
        return details["ErrorInfo"].reason

    assert reason_for(max_tokens=9999) == "CONTEXT_LENGTH_EXCEEDED"
    assert reason_for(model_identity="another") == "MODEL_CHANGED"
    server.client.sleep()
    assert reason_for() == "SERVER_ASLEEP"


def test_a_long_error_fits_the_trailers_that_a_client_accepts(serve):
    server = serve("--chat-template", "{{ raise_exception(messages[0].content) }}")
    chat = {"messages": [{"role": "user", "content": "語" * 20_000}]}
    with Client(server.grpc_address, {"grpc.absolute_max_metadata_size": 8192}) as client:
        error = error_of(client.start(chat))
    assert error.details().endswith("語語") and violation_of(error).description.endswith("語語")
    assert len(error.details().encode()) <= 1000
