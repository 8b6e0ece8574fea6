"""/v1/responses and /v1/messages on the wire, with a model whose replies are known."""

import json
import uuid

import anthropic
import openai
import pytest

from tests.e2e.api.wire_formats import (
    COUNT_TOKENS,
    MESSAGES,
    RESPONSES,
    anthropic_error,
    streamed_message,
    streamed_response,
    whole_message,
    whole_response,
)
from tests.e2e.credentials import KEY_A, KEY_B, Credentials
from tests.e2e.models import CHAT_TEMPLATE, IM_END
from tests.e2e.raw_http import CHAT, RawConnection, head, post
from tests.e2e.scripted_model import FAILURE, ScriptedModel
from tests.e2e.server import BLOCK_SIZE, MIB, Server

CONTEXT = 2048
THOUGHT, ANSWER = "Which “city”?\nBoth.", 'Let me look: "é😀"\u2028\\ now.'
ARGUMENTS = ['{"city": "Oslo \\"}\\\\"}', '{"city": "東京\u2028"}']
CALLS = [f'<tool_call>\n{{"name": "weather", "arguments": {x}}}\n</tool_call>' for x in ARGUMENTS]
SCRIPTS = {
    "empty": "",
    "answer": "It is sunny. END of the forecast.",
    "everything": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}\n" + "\n".join(CALLS),
    "failure": "So far, so good" + FAILURE,
}
PARTS = [
    ("reasoning", THOUGHT),
    ("answer", ANSWER),
    *(("weather", arguments) for arguments in ARGUMENTS),
]
TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ turn.content }}",
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ turn.content }}",
)

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's,\u2028anywhere."}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    RESPONSES: [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
    MESSAGES: [FUNCTION | {"input_schema": SCHEMA}],
}
QUESTION = {"role": "user", "content": "What is the weather?"}
BODIES = {RESPONSES: {"input": [QUESTION]}, MESSAGES: {"messages": [QUESTION], "max_tokens": 500}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("scripted"), SCRIPTS, CONTEXT)


@pytest.fixture(scope="module")
def server(build_dir, model, secrets):
    flags = ("--served-model-name", "scripted", "--chat-template", TEMPLATE, "--threads", 1)
    flags += ("--kv-cache-tokens", CONTEXT, "--api-key-file", secrets.api_keys)
    with Server(build_dir, model.folder, *flags, credentials=Credentials(KEY_A)) as server:
        yield server
        server.wait_until_idle()
        server.assert_within_plan()


@pytest.fixture
def ask(server, model):
    """ask(route, script, **fields) gives the whole reply and the streamed one, with one id and
    from a warm cache. The JSON is indented, as an event that repeats it must stay on one line."""

    def run(route, script, **fields):
        body = BODIES[route] | model.fields_for(script) | {"request_id": "1"} | fields
        server.post(route, body | {"max_tokens" if route == MESSAGES else "max_output_tokens": 1})
        for stream in (False, True):
            text = json.dumps(body | {"stream": stream}, indent=1, ensure_ascii=False)
            yield server.post(route, text.encode())

    return run


@pytest.fixture
def respond(ask):
    def run(script, **fields):
        whole, stream = ask(RESPONSES, script, **fields)
        response = whole_response(whole)
        assert streamed_response(stream) | {"created_at": 0} == response | {"created_at": 0}
        return response

    return run


@pytest.fixture
def message(ask):
    def run(script, **fields):
        whole, stream = ask(MESSAGES, script, **fields)
        reply, streamed = whole_message(whole), streamed_message(stream)
        for block in streamed["content"]:
            if "input" in block:
                block["input"] = json.loads(block["input"]) if block["input"] in ARGUMENTS else {}
        assert streamed == reply
        return reply

    return run


def parts_of_response(response):
    kinds = {"reasoning": "reasoning", "message": "answer"}
    return [
        (item["name"], item["arguments"])
        if item["type"] == "function_call"
        else (kinds[item["type"]], item["content"][0]["text"])
        for item in response["output"]
    ]


def parts_of_message(message):
    kinds = {"thinking": "reasoning", "text": "answer"}
    return [
        (block["name"], json.dumps(block["input"], ensure_ascii=False))
        if block["type"] == "tool_use"
        else (kinds[block["type"]], block[block["type"]])
        for block in message["content"]
    ]


def test_a_response_with_reasoning_text_and_calls(respond, model):
    settings = {
        "instructions": "Be brief.\n" * 9,
        "tools": TOOLS[RESPONSES],
        "metadata": {"job": "7"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "max_output_tokens": 200,
    }
    response = respond("everything", **settings)
    assert parts_of_response(response) == PARTS
    assert {each["status"] for each in [response, *response["output"]]} == {"completed"}
    assert response.items() >= (settings | {"model": "scripted", "store": False}).items()
    usage = response["usage"]
    assert usage["output_tokens"] == len(model.tokens["everything"]) + 1
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"] / 2


def test_a_message_with_thinking_text_and_calls(message, model):
    reply = message("everything", tools=TOOLS[MESSAGES], thinking={"type": "adaptive"})
    assert (parts_of_message(reply), reply["stop_reason"]) == (PARTS, "tool_use")
    assert reply["content"][0]["signature"]
    assert reply["usage"]["output_tokens"] == len(model.tokens["everything"]) + 1

    omitted = {"type": "adaptive", "display": "omitted"}
    reply = message("everything", tools=TOOLS[MESSAGES], thinking=omitted)
    assert parts_of_message(reply) == [("reasoning", ""), *PARTS[1:]]


def test_a_reply_can_be_cut_at_any_token(respond, message, model):
    statuses = set()
    for limit in range(len(model.tokens["everything"]) + 1):
        response = respond("everything", tools=TOOLS[RESPONSES], max_output_tokens=limit)
        assert response["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        reply = message("everything", tools=TOOLS[MESSAGES], max_tokens=limit)
        assert reply["stop_reason"] == "max_tokens"

        parts = parts_of_response(response)
        assert parts[:-1] == PARTS[: len(parts)][:-1]
        for (kind, text), item in zip(parts, response["output"], strict=True):
            if kind == "weather":
                assert item["status"] == ("completed" if text in ARGUMENTS else "incomplete")
        statuses |= {(item["type"], item["status"]) for item in response["output"]}
        assert parts_of_message(reply) == [
            (kind, "{}" if kind == "weather" and text not in ARGUMENTS else text)
            for kind, text in parts
        ]
    assert len(statuses) == 3 * 2


def test_an_empty_reply(respond, message):
    fields = {"logit_bias": {IM_END: 100}}
    assert respond("empty", **fields).items() >= {"output": [], "status": "completed"}.items()
    assert message("empty", **fields).items() >= {"content": [], "stop_reason": "end_turn"}.items()


def test_why_a_message_stopped(message):
    def stop(**fields):
        reply = message("answer", **fields)
        return reply["content"][0]["text"][:50], reply["stop_reason"], reply["stop_sequence"]

    assert stop() == (SCRIPTS["answer"], "end_turn", None)
    assert stop(stop_sequences=["no", " END"]) == ("It is sunny.", "stop_sequence", " END")
    nearly_full = [{"role": "user", "content": "1" * (CONTEXT - 20)}]
    assert stop(messages=nearly_full, ignore_eos=True)[1] == "model_context_window_exceeded"


@pytest.mark.parametrize("prefill", ["", "Well, ", [{"type": "text", "text": "Well"}]], ids=repr)
def test_a_prefill_is_continued_and_not_repeated(message, prefill):
    reply = message("answer", messages=[QUESTION, {"role": "assistant", "content": prefill}])
    assert parts_of_message(reply) == [("answer", SCRIPTS["answer"])]


def test_reasoning_is_turned_off_although_the_template_opens_it(serve):
    server = serve("--chat-template", "{{ messages[0].content }}<think>")
    fields = {"structured_outputs": {"choice": ["yes"]}, "max_output_tokens": 30}
    body = BODIES[RESPONSES] | fields | {"reasoning": {"effort": "none"}}
    (item,) = server.post(RESPONSES, body).json()["output"]
    assert item["content"][0]["text"] == "yes"


def test_an_answer_that_a_stop_string_cuts_does_not_pass_for_whole(tiny_server):
    fields = {"structured_outputs": {"choice": ["New York"]}, "stop": " "}
    (choice,) = tiny_server.post(CHAT, {"messages": [QUESTION]} | fields).json()["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", " ")
    assert tiny_server.post(RESPONSES, BODIES[RESPONSES] | fields).json()["status"] == "incomplete"


def test_a_last_message_with_a_call_is_no_prefill(server):
    block = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chat = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}
    turns = {"messages": [QUESTION, {"role": "assistant", "content": [block]}]}
    size = server.post("/tokenize", chat).json()["count"]
    assert server.post(COUNT_TOKENS, turns).json() == {"input_tokens": size}


def test_a_base_url_with_v1_gets_a_hint(server):
    client = anthropic.Anthropic(base_url=server.http_url + "/v1", api_key=KEY_A)
    with client, pytest.raises(anthropic.NotFoundError, match="take it off the base URL"):
        client.messages.create(model="scripted", **BODIES[MESSAGES])


def test_a_failure_in_mid_reply(ask, server, model):
    text = SCRIPTS["failure"].rstrip(FAILURE)
    whole, stream = ask(RESPONSES, "failure")
    response = streamed_response(stream)
    assert (whole.status, response["error"]["code"]) == (500, "server_error")
    assert parts_of_response(response) == [("answer", text)]
    assert response["output"][0]["status"] == "incomplete"

    whole, stream = ask(MESSAGES, "failure")
    error = ("api_error", response["error"]["message"])
    assert (whole.status, anthropic_error(whole.json())) == (500, error)
    assert streamed_message(stream) == {"content": [{"type": "text", "text": text}], "error": error}

    fields = {"model": "scripted", "stream": True, "extra_body": model.fields_for("failure")}
    client = openai.OpenAI(base_url=server.http_url + "/v1", api_key=KEY_A)
    with client, pytest.raises(openai.APIError, match=error[1][:20]):
        list(client.responses.create(**BODIES[RESPONSES], **fields))
    client = anthropic.Anthropic(base_url=server.http_url, api_key=KEY_A)
    with client, pytest.raises(anthropic.APIStatusError, match=error[1][:20]):
        list(client.messages.create(**BODIES[MESSAGES], **fields))


@pytest.mark.parametrize(
    ("route", "read", "expected"),
    [
        (RESPONSES, streamed_response, {"status": "incomplete", "incomplete_details": None}),
        (MESSAGES, streamed_message, {"stop_reason": None}),
    ],
    ids=["responses", "messages"],
)
def test_an_aborted_reply(server, route, read, expected):
    body = BODIES[route] | {"stream": True, "request_id": "doomed"}
    with server.frozen(), RawConnection(server, post(route, body, f"X-Api-Key: {KEY_A}")) as raw:
        server.wait_for_requests(1)
        assert server.client.abort("doomed") == 1
        assert read(raw.read()).items() >= expected.items()


def test_one_conversation_gives_the_same_tokens_on_every_route(server, model, respond, message):
    """Each route is sent its own reply back. Cache hits compare all but the last block, which has
    only the end of the last question."""
    results, last = ["Rain.", "Sun."], {"role": "user", "content": "Thank you. " * 9}
    items = respond("everything", tools=TOOLS[RESPONSES])["output"]
    blocks = message("everything", tools=TOOLS[MESSAGES])["content"]
    ids = [item["call_id"] for item in items[2:]]
    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for id, arguments in zip(ids, ARGUMENTS, strict=True)
    ]
    said = {"content": ANSWER, "reasoning_content": THOUGHT, "tool_calls": calls}
    chat = [{"role": "system", "content": "Be\nbrief."}, QUESTION, {"role": "assistant", **said}]
    told = []
    for id, text in zip(ids, results, strict=True):
        chat.append({"role": "tool", "tool_call_id": id, "content": text})
        items.append({"type": "function_call_output", "call_id": id, "output": text})
        told.append({"type": "tool_result", "tool_use_id": id, "content": text})
    told.append({"type": "text", "text": last["content"]})

    def send(route, **fields):
        return server.post(route, {"tools": TOOLS[route], **model.fields_for("answer"), **fields})

    size = send(CHAT, messages=[*chat, last]).json()["usage"]["prompt_tokens"]
    cached = (size - 1) // BLOCK_SIZE * BLOCK_SIZE
    reply = send(RESPONSES, instructions="Be\nbrief.", input=[QUESTION, *items, last])
    usage = whole_response(reply)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (size, cached)

    texts = ["x-anthropic-billing-header: cc_version=2.1; cch=1f3a;", "Be", "brief."]
    turns = {
        "system": [{"type": "text", "text": text} for text in texts],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": told},
        ],
    }
    usage = whole_message(send(MESSAGES, **turns, max_tokens=1))["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (size - cached, cached)
    counted = server.post(COUNT_TOKENS, turns | {"tools": TOOLS[MESSAGES]})
    assert counted.json() == {"input_tokens": size}


def test_what_claude_code_sends(server, model):
    ephemeral = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    schema = SCHEMA | {"additionalProperties": False}
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    body = model.fields_for("everything") | {
        "model": "scripted",
        "system": [{"type": "text", "text": "You are an agent.", **ephemeral}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **ephemeral}]}],
        "tools": [FUNCTION | {"input_schema": schema, "eager_input_streaming": True}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }
    reply = server.post(MESSAGES + "?beta=true", body, {"anthropic-version": "2023-06-01"})
    assert streamed_message(reply)["stop_reason"] == "tool_use"


def test_what_codex_sends(respond):
    def said(role):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": "Hi"}]}

    response = respond(
        "everything",
        instructions="You are an agent.",
        input=[said("developer"), said("user"), said("user")],
        tools=[TOOLS[RESPONSES][0] | {"strict": False}],
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning=None,
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        client_metadata={"window": "1"},
    )
    assert parts_of_response(response) == PARTS


@pytest.mark.parametrize("route", [MESSAGES, COUNT_TOKENS])
def test_every_error_has_anthropics_form(server, route):
    key, body = f"X-Api-Key: {KEY_A}", BODIES[MESSAGES]
    invalid = "invalid_request_error"
    for request, status, kind in [
        (post(route, body), 401, "authentication_error"),
        (post(route, body, "X-Api-Key: wrong"), 401, "authentication_error"),
        (post(route, body, "Origin: https://example.com"), 403, "permission_error"),
        (post(route, body | {"model": "other"}, key), 404, "not_found_error"),
        (post(route, b"{", key), 400, invalid),
        (post(route, body | {"messages": []}, key), 400, invalid),
        (head("GET", route, key), 405, invalid),
        (head("POST", route, key, f"Content-Length: {100 * MIB}"), 413, invalid),
        (head("POST", route, key, "Content-Length: many"), 400, invalid),
    ]:
        with RawConnection(server, request) as raw:
            reply = raw.read()
        assert (reply.status, anthropic_error(reply.json())[0]) == (status, kind), request


def test_refusals_by_the_engine_use_each_apis_words(server):
    def refusal(route, **fields):
        reply = server.post(route, BODIES[route] | {"stream": True} | fields)
        return reply.status, reply.json()

    long = [{"role": "user", "content": "1" * CONTEXT}]
    assert anthropic_error(refusal(MESSAGES, messages=long)[1])[1].startswith("prompt is too long")
    assert anthropic_error(refusal(MESSAGES, stop_sequences=[""])[1])[1].startswith(
        "stop_sequences"
    )
    for field, value in (("input", long), ("max_output_tokens", CONTEXT)):
        error = refusal(RESPONSES, **{field: value})[1]["error"]
        assert (error["param"], error["code"]) == (field, "context_length_exceeded")

    server.post("/sleep")
    status, error = refusal(MESSAGES)
    server.post("/wake_up")
    assert (status, anthropic_error(error)[0]) == (503, "overloaded_error")


def test_x_api_key_is_the_same_key_as_a_bearer_token(server):
    def cached(*headers):
        with RawConnection(server, post(MESSAGES, body, *headers)) as raw:
            return whole_message(raw.read())["usage"]["cache_read_input_tokens"] > 0

    body = {"messages": [{"role": "user", "content": uuid.uuid4().hex * 2}], "max_tokens": 1}
    assert not cached(f"Authorization: Bearer {KEY_A}")
    assert cached(f"X-Api-Key: {KEY_A}")
    assert cached("Authorization: Bearer for-a-proxy", f"X-Api-Key: {KEY_A}")
    assert not cached(f"Authorization: Bearer {KEY_B}", f"X-Api-Key: {KEY_A}")
