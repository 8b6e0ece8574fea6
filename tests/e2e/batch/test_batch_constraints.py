"""Rows with constraints and tools."""

import json

import jsonschema
import pytest

from tests.e2e.batch.jobs import as_lines
from tests.e2e.raw_http import CHAT

SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"enum": [1, 2]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
ASKED = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 200, "seed": 5}
BODIES = [
    {**ASKED, "structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
    {**ASKED, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {
        **ASKED,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ("job", as_lines({"url": CHAT, "body": body} for body in BODIES)),
        ("served_job", json.dumps(BODIES, indent=2)),
    ],
    ids=["lines", "array"],
)
def test_a_bad_schema_fails_its_row_and_the_others_get_the_replies_of_the_http_api(
    request, tiny_server, where, text
):
    job = request.getfixturevalue(where)
    job.input.write_text(text)
    assert "2 succeeded, 1 failed" in job.run(status=3)
    bad, constrained, called = job.rows()
    assert (bad["response"]["status_code"], bad["error"]["code"]) == (400, "invalid_request")
    assert bad["response"]["body"] == tiny_server.post(CHAT, BODIES[0]).json()
    assert "uniqueItems" in bad["error"]["message"]

    (choice,) = constrained["response"]["body"]["choices"]
    assert [choice] == tiny_server.post(CHAT, BODIES[1]).json()["choices"]
    answer = json.loads(choice["message"]["content"])
    jsonschema.validate(answer, SCHEMA)
    assert list(answer) == ["z", "a"]

    (choice,) = called["response"]["body"]["choices"]
    (call,) = choice["message"]["tool_calls"]
    (expected,) = tiny_server.post(CHAT, BODIES[2]).json()["choices"][0]["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]) == ("tool_calls", expected["function"])
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize("where", ["job", "served_job"])
def test_a_row_can_be_for_the_responses_route(request, tiny_server, where):
    job, url = request.getfixturevalue(where), "/v1/responses"
    body = {"input": "hello", "seed": 5, "structured_outputs": {"regex": "[a-z]{50}"}}
    job.input.write_text(as_lines([{"url": url, "body": body}]))
    job.run("--max-tokens", 3)
    reply = job.rows()[0]["response"]["body"]
    expected = tiny_server.post(url, body | {"max_output_tokens": 3}).json()
    assert reply["status"] == "incomplete"
    assert reply["output"][0]["content"] == expected["output"][0]["content"]
