"""The official clients of /v1/responses and /v1/messages, unmodified, on the real model."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "America", "Asia", "Europe"]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Tokyo"]


FRANCE = "What is the capital of France?"
WEATHER = {"role": "user", "content": "What is the weather in Paris?"}
FORECAST = "It is 23 degrees in Paris."
RESPONSE = {"model": "real", "temperature": 0, "max_output_tokens": 60}
MESSAGE = {"model": "real", "max_tokens": 60, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def responses(real_server):
    with openai.OpenAI(base_url=real_server.http_url + "/v1", api_key="unused") as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(real_server):
    with anthropic.Anthropic(base_url=real_server.http_url, api_key="unused") as client:
        yield client.messages


def test_responses_create_and_stream(responses):
    request = RESPONSE | {"input": FRANCE, "extra_body": {"stop": "."}}
    assert responses.create(**request).output_text == "The capital of France is Paris"
    with responses.stream(**request) as stream:
        text = "".join(each.delta for each in stream if each.type == "response.output_text.delta")
        assert text == stream.get_final_response().output_text == "The capital of France is Paris"
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**request, previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"


def test_responses_parse(responses):
    request = RESPONSE | {"input": FRANCE + " Use JSON.", "text_format": Capital}
    parsed = responses.parse(**request)
    assert parsed.output_parsed.city == "Paris"
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    history = [{"role": "user", "content": FRANCE}, *parsed.output, WEATHER]
    assert responses.create(**RESPONSE | {"max_output_tokens": 1}, input=history).output_text


def test_responses_tool_loop(responses):
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    request = RESPONSE | {"input": [WEATHER], "tools": tools, "parallel_tool_calls": False}
    with responses.stream(**request, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, call.parsed_arguments) == ("get_weather", Weather(city="Paris"))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    request["input"] += [call, result]
    assert "23" in responses.parse(**request, tool_choice="none").output_text


def test_messages_create_stream_and_count(messages):
    question = [{"role": "user", "content": FRANCE}]
    request = MESSAGE | {"messages": question, "stop_sequences": ["."]}
    reply = messages.create(**request)
    assert (reply.content[0].text, reply.stop_sequence) == ("The capital of France is Paris", ".")
    with messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == reply.content[0].text
        assert stream.get_final_message().usage.output_tokens == reply.usage.output_tokens
    counted = messages.count_tokens(model="real", messages=question).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens

    question.append({"role": "assistant", "content": "The capital of"})
    assert messages.create(**request).content[0].text == " France is Paris"


def test_messages_parse(messages):
    request = MESSAGE | {"messages": [{"role": "user", "content": FRANCE + " Use JSON."}]}
    parsed = messages.parse(**request, output_format=Capital).parsed_output
    assert parsed.city == "Paris"
    with messages.stream(**request, output_format=Capital) as stream:
        assert stream.get_final_message().parsed_output == parsed


def test_messages_tool_loop(messages):
    tools = [{"name": "get_weather", "input_schema": Weather.model_json_schema(), "strict": True}]
    request = MESSAGE | {"messages": [WEATHER], "tools": tools}
    once = {"type": "any", "disable_parallel_tool_use": True}
    with messages.stream(**request, tool_choice=once) as stream:
        asked = stream.get_final_message()
    (call,) = asked.content
    assert (asked.stop_reason, call.name) == ("tool_use", "get_weather")
    assert call.input["city"] == "Paris"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    request["messages"] += [
        {"role": "assistant", "content": asked.content},
        {"role": "user", "content": [result]},
    ]
    assert "23" in messages.create(**request, tool_choice={"type": "none"}).content[0].text


def test_messages_errors(messages):
    request = MESSAGE | {"messages": [WEATHER]}
    with pytest.raises(anthropic.NotFoundError, match="this server has real"):
        messages.create(**request | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        messages.create(**request, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    unenforceable = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format.*uniqueItems"):
        messages.create(**request, output_config={"format": unenforceable}, stream=True)
