"""Constraints on each HTTP route. A random model obeys one only if it is enforced."""

import json
import re
import select

import jsonschema
import psutil
import pytest

from tests.e2e.raw_http import CHAT, COMPLETIONS, RawConnection, post
from tests.e2e.server import suspend

GENERATE = "/generate"
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"enum": ["é", 2]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
UNENFORCEABLE = {"type": "array", "uniqueItems": True}
PATTERN = "[0-9]{3}-(x|y)"
EBNF = 'root ::= [0-9] [0-9] [0-9] "-" ("x" | "y")'


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def ask(server, route, fields, stream):
    sampling = {"seed": 1, "n": 2, **fields}
    body = {
        CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 200, **sampling},
        COMPLETIONS: {"prompt": "hi", "max_tokens": 200, **sampling},
        GENERATE: {"text": "hi", "sampling_params": {"max_new_tokens": 200, **sampling}},
    }[route]
    return server.post(route, {**body, "stream": stream})


def whole_texts(route, reply):
    if route == GENERATE:
        return [choice["text"] for choice in reply.json()]
    choices = reply.json()["choices"]
    return [each["message"]["content"] if route == CHAT else each["text"] for each in choices]


def streamed_texts(route, reply):
    texts = ["", ""]
    for event in reply.events():
        if route == GENERATE:
            texts[event["index"]] = event["text"]
        else:
            (choice,) = event["choices"]
            texts[choice["index"]] += (
                choice["delta"]["content"] if route == CHAT else choice["text"]
            )
    return texts


def fits_the_schema_in_its_order(text):
    jsonschema.validate(json.loads(text), SCHEMA)
    return list(json.loads(text)) == ["z", "a"]


def matches(text):
    return re.fullmatch(PATTERN, text)


@pytest.mark.parametrize(
    ("route", "fields", "is_right"),
    [
        (CHAT, response_format(SCHEMA), fits_the_schema_in_its_order),
        (CHAT, {"response_format": {"type": "json_object"}}, lambda text: text[0] == "{"),
        (CHAT, {"structured_outputs": {"json": json.dumps(SCHEMA)}}, fits_the_schema_in_its_order),
        (CHAT, {"structured_outputs": {"choice": ['"', "a|b"]}}, ['"', "a|b"].__contains__),
        (COMPLETIONS, response_format(SCHEMA), fits_the_schema_in_its_order),
        (COMPLETIONS, {"structured_outputs": {"regex": PATTERN}}, matches),
        (COMPLETIONS, {"structured_outputs": {"grammar": EBNF}}, matches),
        (GENERATE, {"json_schema": json.dumps(SCHEMA)}, fits_the_schema_in_its_order),
        (GENERATE, {"regex": PATTERN}, matches),
        (GENERATE, {"ebnf": EBNF}, matches),
    ],
)
def test_every_choice_obeys_whole_and_streamed(tiny_server, route, fields, is_right):
    whole = ask(tiny_server, route, fields, stream=False)
    assert whole.status == 200, whole.body
    texts = whole_texts(route, whole)
    assert len(texts) == 2 and all(map(is_right, texts)), texts
    assert streamed_texts(route, ask(tiny_server, route, fields, stream=True)) == texts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, response_format(UNENFORCEABLE), "response_format.json_schema.schema"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (COMPLETIONS, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (COMPLETIONS, {**response_format(SCHEMA), "guided_regex": "a"}, "guided_regex"),
        (GENERATE, {"ebnf": "root ::= missing"}, "sampling_params.ebnf"),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_it(tiny_server, route, fields, param, stream):
    reply = ask(tiny_server, route, fields, stream)
    assert (reply.status, reply.headers["Content-Type"]) == (400, "application/json")
    error = reply.json()["error"]
    assert error["param"] == param and error["message"].startswith(f"{param}: ")
    tiny_server.wait_until_idle()


def test_a_streams_head_waits_for_its_grammar_and_its_client_may_leave(tiny_server):
    def stream_of(regex):
        body = {"prompt": "hi", "regex": regex, "stream": True}
        return RawConnection(tiny_server, post(COMPLETIONS, body))

    assert ask(tiny_server, COMPLETIONS, {"regex": "a"}, stream=False).status == 200
    tiny_server.wait_until_idle()
    process = psutil.Process(tiny_server.status()["grammars"]["pid"])
    suspend(process.pid)
    with stream_of("b") as good, stream_of("(") as bad:
        try:
            with stream_of("c"):
                tiny_server.wait_for_requests(3)
            tiny_server.wait_for_requests(2)
            assert select.select([good.socket, bad.socket], [], [], 0)[0] == []
        finally:
            process.resume()
        assert good.read().events()[0]["choices"][0]["text"] == "b"
        assert bad.read().status == 400
    tiny_server.wait_until_idle()
