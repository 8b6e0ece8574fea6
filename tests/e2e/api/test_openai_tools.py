"""Schemas, tool calls and reasoning through the official client, unmodified."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.e2e.api.test_agent_routes import TEMPLATE
from tests.e2e.api.test_openai import client_of
from tests.e2e.raw_http import CHAT
from tests.e2e.scripted_model import FAILURE, ScriptedModel
from tests.e2e.server import Server


class Place(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe"]


class Landmark(pydantic.BaseModel):
    name: str
    place: Place


class GetWeather(pydantic.BaseModel):
    """Gives the current weather in a city."""

    city: Literal["Oslo", "Paris", "Tokyo"]


WEATHER = openai.pydantic_function_tool(GetWeather, name="get_weather")
NAMED = {"type": "function", "function": {"name": "get_weather"}}


def call_of(arguments):
    return f'<tool_call>\n{{"name": "get_weather", "arguments": {arguments}}}\n</tool_call>'


THOUGHT, ANSWER = 'Which "city"?\nBoth of them, I suppose.', "I will look: é😀\u2028\\ now."
OSLO, PARIS, TOKYO = (f'{{"city": "{city}"}}' for city in ("Oslo", "Paris", "Tokyo"))
SCRIPTS = {
    "everything": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}\n{call_of(OSLO)}\n{call_of(TOKYO)}",
    "call": call_of(PARIS),
    "thought": "<think>\nHmm, two and two.\n</think>\n\nIt is four.",
    "failure": "So far, so good" + FAILURE,
}


@pytest.fixture(scope="module")
def real(real_server):
    with client_of(real_server) as client:
        yield client.chat.completions


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture(scope="module")
def server(build_dir, model):
    flags = ("--served-model-name", "scripted", "--chat-template", TEMPLATE, "--threads", 1)
    with Server(build_dir, model.folder, *flags, "--kv-cache-tokens", 4096) as server:
        yield server
        server.wait_until_idle()


@pytest.fixture
def ask(server, model):
    """ask(script, **fields) gives the whole reply, and checks that a stream adds up to it."""

    def both(script, **fields):
        request = question("hi", model="scripted", n=3, logprobs=True) | model.fields_for(script)
        request |= {"max_tokens": 200, **fields}
        whole = client.chat.completions.create(**request)
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(**request, **options):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        for one, other in zip(whole.choices, streamed.choices, strict=True):
            assert (parts(one), one.logprobs.content) == (parts(other), other.logprobs.content)
        assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
        return whole

    with client_of(server) as client:
        yield both


def parts(choice):
    message = choice.message
    reasoning = getattr(message, "reasoning", None)
    assert getattr(message, "reasoning_content", None) == reasoning
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return reasoning, message.content, calls, choice.finish_reason


def question(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": "real", "messages": messages, "temperature": 0, "max_tokens": 100, **fields}


def test_parse_and_stream_give_the_same_object(real):
    request = question("Which city is the Eiffel Tower in? Use JSON.", response_format=Landmark)
    landmark = real.parse(**request).choices[0].message.parsed
    assert landmark.place.city == "Paris"
    with real.stream(**request) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [landmark]
    with pytest.raises(openai.LengthFinishReasonError):
        real.parse(**request | {"max_tokens": 3})


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(real, streamed):
    def turn(**fields):
        if not streamed:
            return real.parse(**request, **fields).choices[0]
        with real.stream(**request, **fields) as stream:
            return stream.get_final_completion().choices[0]

    request = question("What is the weather in Paris?", tools=[WEATHER], parallel_tool_calls=False)
    asked = turn(tool_choice="required")
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments == GetWeather(city="Paris")

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    request["messages"] += [asked.message, result]
    answered = turn(tool_choice="none")
    assert not answered.message.tool_calls and "23" in answered.message.content


def test_reasoning_text_and_calls_are_told_apart_in_every_choice(ask, model):
    reply = ask("everything", tools=[WEATHER], n=12)
    calls = [("get_weather", OSLO), ("get_weather", TOKYO)]
    assert list(map(parts, reply.choices)) == [(THOUGHT, ANSWER, calls, "tool_calls")] * 12
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 24
    num_tokens = len(model.tokens["everything"]) + 1
    assert {len(choice.logprobs.content) for choice in reply.choices} == {num_tokens}
    assert reply.usage.completion_tokens == 12 * num_tokens


@pytest.mark.parametrize("tool_choice", ["auto", "required", NAMED], ids=str)
def test_a_message_that_is_only_a_call_has_null_content(ask, tool_choice):
    reply = ask("call", tools=[WEATHER], tool_choice=tool_choice)
    assert parts(reply.choices[0]) == (None, None, [("get_weather", PARIS)], "tool_calls")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_a_reply_that_is_cut_short_keeps_what_it_has(ask, model):
    reply = ask("everything", tools=[WEATHER], max_tokens=5)
    reasoning, *rest = parts(reply.choices[0])
    assert reasoning and THOUGHT.startswith(reasoning) and rest == ["", [], "length"]
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3 * 5

    reply = ask("call", tools=[WEATHER], max_tokens=len(model.tokens["call"]) - 3)
    _, content, [(_, arguments)], finish_reason = parts(reply.choices[0])
    assert (content, finish_reason) == (None, "length")
    assert PARIS.startswith(arguments) and arguments != PARIS


def test_reasoning_can_be_left_out_or_limited(ask):
    assert parts(ask("thought").choices[0]) == ("Hmm, two and two.", "It is four.", [], "stop")
    hidden = ask("thought", extra_body={"include_reasoning": False})
    assert parts(hidden.choices[0]) == (None, "It is four.", [], "stop")

    fields = {"thinking_token_budget": 1, "structured_outputs": {"choice": ["4"]}}
    reasoning, *rest = parts(ask("thought", extra_body=fields).choices[0])
    assert "two." not in (reasoning or "") and rest == ["4", [], "stop"]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"separate_reasoning": False}, SCRIPTS["thought"]),
        ({"reasoning_format": "none"}, SCRIPTS["thought"]),
        ({"reasoning_format": "hidden"}, "It is four."),
    ],
    ids=["sglang", "llama_cpp", "groq"],
)
def test_other_servers_ways_to_present_reasoning(ask, fields, content):
    assert parts(ask("thought", extra_body=fields).choices[0]) == (None, content, [], "stop")


def test_without_tools_every_delta_has_content_and_a_call_is_text(server, model):
    body = question("hi", model="scripted", stream=True) | model.fields_for("everything")
    events = server.post(CHAT, body).events()
    text = "".join(event["choices"][0]["delta"]["content"] for event in events)
    assert text == f"{ANSWER}\n{call_of(OSLO)}\n{call_of(TOKYO)}"


def test_a_stream_that_fails_after_it_has_begun_ends_with_the_error(server, model):
    body = question("hi", model="scripted", stream=True, tools=[WEATHER])
    reply = server.post(CHAT, body | model.fields_for("failure"))
    assert (reply.status, reply.events()[-1]["error"]["type"]) == (200, "server_error")
