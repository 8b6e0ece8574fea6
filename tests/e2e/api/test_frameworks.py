"""LangChain, instructor and pydantic-ai, unmodified, on the real model.

The model is too small to choose well. So each test forces a call or a schema, and checks the form
of the result, which is what the server guarantees.
"""

import socket
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = "What is the weather in Paris?"
SAMPLING = {"temperature": 0, "max_tokens": 100}

City = Literal["Oslo", "Paris", "Tokyo"]


class Place(pydantic.BaseModel):
    """Where a question is about."""

    city: City
    is_capital: bool


class Topic(pydantic.BaseModel):
    """What a question is about."""

    place: Place
    subject: Literal["food", "weather"]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch, tmp_path):
    """Turns off tracing and checks for updates, and fails a test that looks up any other host."""
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    for name in ("PYDANTIC_AI_NO_VERSION_CHECK", "PYDANTIC_AI_NO_BANNER", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PYDANTIC_AI_HOME", str(tmp_path))
    look_up, others = socket.getaddrinfo, []

    def look_up_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not the server")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield
    assert others == []


@pytest.fixture
def connection(real_server):
    return {"base_url": real_server.http_url + "/v1", "api_key": "unused"}


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(city: City) -> str:
        """Gives the weather in a city."""
        asked.append(city)
        return f"It is 23 degrees in {city}."

    return weather


@pytest.fixture
def chat_model(connection):
    from langchain_openai import ChatOpenAI

    return lambda **options: ChatOpenAI(model="real", **connection, **SAMPLING, **options)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(chat_model, method):
    structured = chat_model().with_structured_output(Topic, method=method)
    assert type(structured.invoke(QUESTION)) is Topic


def test_langchain_json_mode(chat_model):
    structured = chat_model().with_structured_output(method="json_mode", include_raw=True)
    answer = structured.invoke('Reply in JSON, with only the key "city": Paris is in France.')
    assert answer["raw"].response_metadata["finish_reason"] == "stop"
    assert type(answer["parsed"]) is dict


@pytest.mark.parametrize(
    "options", [{}, {"use_responses_api": True, "streaming": True}], ids=["chat", "responses"]
)
def test_langchain_agent_runs_a_tool(chat_model, weather, asked, options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call

    @wrap_model_call
    def call_once(request, handler):
        if asked:
            return handler(request.override(tool_choice="none", model_settings={"max_tokens": 8}))
        return handler(request.override(tool_choice="weather"))

    agent = create_agent(chat_model(**options), [weather], middleware=[call_once])
    _, call, result, answer = agent.invoke({"messages": QUESTION})["messages"]
    assert [each["args"]["city"] for each in call.tool_calls] == asked
    assert result.tool_call_id == call.tool_calls[0]["id"]
    assert answer.text
    assert answer.usage_metadata["input_tokens"] > call.usage_metadata["total_tokens"]


@pytest.mark.parametrize("strategy", ["ProviderStrategy", "ToolStrategy"])
def test_langchain_agent_gives_a_structured_response(chat_model, strategy):
    from langchain.agents import create_agent, structured_output

    agent = create_agent(chat_model(), response_format=getattr(structured_output, strategy)(Topic))
    assert type(agent.invoke({"messages": QUESTION})["structured_response"]) is Topic


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA"])
def test_instructor(connection, mode):
    import instructor

    request = {"model": "real", "messages": [{"role": "user", "content": QUESTION}], **SAMPLING}
    with openai.OpenAI(**connection) as plain:
        client = instructor.from_openai(plain, mode=instructor.Mode[mode])
        assert isinstance(client.create(response_model=Topic, max_retries=0, **request), Topic)


@pytest.fixture
def pydantic_agent(connection):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def make(api="OpenAIChatModel", model_settings=SAMPLING, **options):
        model = getattr(models, api)("real", provider=OpenAIProvider(**connection))
        return Agent(model, model_settings=model_settings, retries=0, **options)

    return make


@pytest.mark.parametrize(
    "api, marker",
    [
        ("OpenAIChatModel", "ToolOutput"),
        ("OpenAIChatModel", "NativeOutput"),
        ("OpenAIResponsesModel", "ToolOutput"),
    ],
)
def test_pydantic_ai_output(pydantic_agent, api, marker):
    import pydantic_ai

    agent = pydantic_agent(api, output_type=getattr(pydantic_ai, marker)(Topic))
    assert type(agent.run_sync(QUESTION).output) is Topic


def test_pydantic_ai_runs_a_tool(pydantic_agent, weather, asked):
    def call_once(_context):
        if asked:
            return {**SAMPLING, "tool_choice": "none", "max_tokens": 8}
        return {**SAMPLING, "tool_choice": ["weather"], "parallel_tool_calls": False}

    run = pydantic_agent(tools=[weather], model_settings=call_once).run_sync(QUESTION)
    kinds = [part.part_kind for message in run.all_messages() for part in message.parts]
    assert kinds == ["user-prompt", "tool-call", "tool-return", "text"]
    assert len(asked) == 1
