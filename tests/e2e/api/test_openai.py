"""The official client, unmodified. Expected values come from gRPC and from `tokenizers`."""

import openai
import pytest
from tokenizers import Tokenizer

from tests.e2e.client import collect, pb
from tests.e2e.models import CHAT_TEMPLATE, IM_END, random_tokens

# The client marks completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "héllo"}]
SAMPLING = {
    "max_tokens": 24,
    "temperature": 0.9,
    "top_p": 0.95,
    "seed": 7,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
}
EXTRAS = {"top_k": 200, "min_p": 0.001, "repetition_penalty": 1.1, "ignore_eos": True}
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def client_of(server):
    # Strict, so that a reply that does not match the client's types is an error.
    return openai.OpenAI(
        base_url=f"{server.http_url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def client(tiny_server):
    with client_of(tiny_server) as client:
        yield client


@pytest.fixture(scope="module")
def lenient(tiny_server):
    """For what OpenAI itself sends against those types: nulls in logprobs and in a stream."""
    with openai.OpenAI(base_url=f"{tiny_server.http_url}/v1", api_key="none") as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model_dir):
    return Tokenizer.from_file(str(tiny_model_dir / "tokenizer.json"))


def named(position):
    """A position from gRPC, as a completion's `top_logprobs` has it."""
    entries = [*position.top, (position.token, position.logprob)]
    return {f"token_id:{token}": logprob for token, logprob in entries}


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 2048)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_completion_has_the_bits_that_grpc_gives(client, tiny_server, tokenizer):
    prompts = ["one two", "three é"]
    reply = client.completions.create(
        model="tiny", prompt=prompts, n=2, logprobs=3, **SAMPLING, extra_body=EXTRAS | IDS
    )
    expected = [
        choice
        for prompt in prompts
        for choice in collect(
            tiny_server.client.start(prompt, n=2, logprobs=3, **SAMPLING, **EXTRAS)
        )
    ]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, other in zip(reply.choices, expected, strict=True):
        assert (choice.token_ids, choice.finish_reason) == (other.tokens, "length")
        assert choice.text == other.text == tokenizer.decode(other.tokens)
        assert choice.prompt_token_ids == tokenizer.encode(prompts[choice.index // 2]).ids
        assert choice.logprobs.token_logprobs == [each.logprob for each in other.logprobs]
        assert choice.logprobs.top_logprobs == [named(each) for each in other.logprobs]
    num_prompt_tokens = sum(len(tokenizer.encode(prompt).ids) for prompt in prompts)
    assert reply.usage.prompt_tokens == num_prompt_tokens
    assert reply.usage.completion_tokens == 4 * 24
    assert reply.usage.total_tokens == num_prompt_tokens + 4 * 24


@pytest.mark.parametrize("echo", [False, True])
def test_completion_stream_adds_up_to_the_whole_reply(lenient, echo):
    prompts = [random_tokens(5, seed=1), random_tokens(9, seed=2)]
    request = {"model": "tiny", "prompt": prompts, "n": 2, "logprobs": 2, "echo": echo, **SAMPLING}
    request["extra_body"] = EXTRAS | {"return_token_ids": True}
    whole = lenient.completions.create(**request)
    *chunks, last = lenient.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token(lenient, tiny_server, tokenizer, max_tokens):
    prompt = random_tokens(300, seed=3)
    (choice,) = lenient.completions.create(
        model="tiny",
        prompt=[prompt],
        echo=True,
        logprobs=1,
        max_tokens=max_tokens,
        logit_bias={IM_END: 100},
        extra_body=IDS,
    ).choices
    expected = tiny_server.client.generate(
        prompt, max_tokens=1, logit_bias={IM_END: 100}, logprobs=1, prompt_logprobs={"top": 1}
    )
    scored = expected.prompt_logprobs + expected.logprobs[:max_tokens]
    assert choice.text == tokenizer.decode(prompt)
    assert choice.logprobs.tokens == [f"token_id:{id}" for id in prompt + [IM_END] * max_tokens]
    assert choice.logprobs.token_logprobs == [None] + [each.logprob for each in scored]
    assert choice.logprobs.top_logprobs == [None] + [named(each) for each in scored]


def test_text_offsets_count_characters(lenient, tokenizer):
    prompt = "né ab😀<|im_start|>cd"
    forced = tokenizer.token_to_id("zz")
    (choice,) = lenient.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=0, max_tokens=2, logit_bias={forced: 100}
    ).choices
    assert choice.text == prompt + "zzzz"
    assert choice.logprobs.text_offset == [s for s, _ in tokenizer.encode(choice.text).offsets]
    assert choice.logprobs.tokens[:4] == ["n", r"bytes:\xc3", r"bytes:\xa9", " ab"]


def test_prompt_logprobs_have_vllms_format(client, tiny_server, tokenizer):
    prompt = random_tokens(4, seed=4)
    prompt += tiny_server.client.generate(prompt, max_tokens=1, temperature=0).tokens
    request = {"model": "tiny", "max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}
    first, *rest = client.completions.create(prompt=prompt, **request).choices[0].prompt_logprobs
    expected = tiny_server.client.generate(prompt, max_tokens=1, prompt_logprobs={"top": 2})
    assert first is None
    for entries, position in zip(rest, expected.prompt_logprobs, strict=True):
        ranked = {position.token: (position.logprob, None)}
        ranked |= {token: (value, rank) for rank, (token, value) in enumerate(position.top, 1)}
        assert list(entries.items()) == [
            (str(id), {"logprob": value, "rank": rank, "decoded_token": tokenizer.decode([id])})
            for id, (value, rank) in ranked.items()
        ]
    assert rest[-1][str(prompt[-1])]["rank"] == 1
    chat = client.chat.completions.create(messages=MESSAGES, **request)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens


def test_chat_has_the_bits_that_grpc_gives(client, tiny_server, tokenizer):
    reply = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        n=2,
        logprobs=True,
        top_logprobs=3,
        **SAMPLING,
        extra_body=EXTRAS | {"return_token_ids": True},
    )
    call = tiny_server.client.start(
        pb.Chat(messages=MESSAGES), n=2, logprobs=3, **SAMPLING, **EXTRAS
    )
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in MESSAGES)
    assert reply.prompt_token_ids == tokenizer.encode(turns + "<|im_start|>assistant\n").ids
    for choice, other in zip(reply.choices, collect(call), strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", other.text)
        assert choice.token_ids == other.tokens
        for entry, position in zip(choice.logprobs.content, other.logprobs, strict=True):
            found = [entry, *entry.top_logprobs]
            for each, (token, value) in zip(found, [position[:2], *position.top], strict=True):
                text = tokenizer.decode([token], skip_special_tokens=False)
                assert (each.token, each.logprob) == (text, value)
                assert bytes(each.bytes).decode(errors="replace") == text


def test_chat_stream_adds_up_to_the_whole_reply(client):
    request = {"model": "tiny", "messages": MESSAGES, "n": 3, "seed": 1, "logprobs": True}
    request |= {"max_completion_tokens": 100, "logit_bias": {IM_END: 8}}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as parts:
        streamed = parts.get_final_completion()
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for choice, other in zip(streamed.choices, whole.choices, strict=True):
        assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
        assert choice.message.content == other.message.content
        assert choice.logprobs.content == other.logprobs.content


def test_stream_can_report_usage_in_every_chunk(client):
    chunks = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        max_tokens=20,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    count = 0
    for chunk in chunks:
        count += sum(len(getattr(choice, "token_ids", [])) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == count
    assert count == 20


def test_template_gets_text_parts_and_kwargs_and_may_raise(serve, tokenizer):
    start = "{% if fail %}{{ raise_exception(fail) }}{% endif %}{{ tone.words | join('+') }}"
    server = serve("--chat-template", start + CHAT_TEMPLATE, "--served-model-name", "org/name")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    with client_of(server) as client:
        assert client.models.retrieve("org/name").id == "org/name"

        def chat(**kwargs):
            return client.chat.completions.create(
                model="org/name",
                messages=[{"role": "user", "content": parts}],
                max_tokens=1,
                extra_body={"chat_template_kwargs": kwargs, "return_token_ids": True},
            )

        tokens = chat(tone={"words": ["x", 2]}).prompt_token_ids
        assert tokenizer.decode(tokens) == "x+2user\na\nb\nassistant\n"
        with pytest.raises(openai.BadRequestError, match="no such role"):
            chat(fail="no such role")


def test_cached_tokens_are_reported_for_the_same_salt_only(client):
    def cached(salt):
        reply = client.completions.create(
            model="tiny", prompt=random_tokens(40, 5), n=2, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_errors_become_the_clients_own(client, tiny_server):
    for fields, error, param in [
        ({"model": "other"}, openai.NotFoundError, "model"),
        ({"functions": [{"name": "f"}]}, openai.BadRequestError, "functions"),
        ({"response_format": {"type": "xml"}}, openai.BadRequestError, "response_format.type"),
        ({"max_completion_tokens": 5000}, openai.BadRequestError, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, openai.BadRequestError, "top_logprobs"),
        ({"messages": [], "stream": True}, openai.BadRequestError, "messages"),
    ]:
        with pytest.raises(error) as raised:
            client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES} | fields)
        assert raised.value.param == param
        assert raised.value.body["message"].startswith(f"{param}: ")
    tiny_server.wait_until_idle()


def test_overload_is_429_and_a_request_that_can_never_fit_is_413(serve):
    server = serve("--max-queued-requests", 1, "--max-num-seqs", 1, "--served-model-name", "tiny")
    with client_of(server) as client:
        request = {"model": "tiny", "messages": MESSAGES}
        with pytest.raises(openai.APIStatusError) as raised:
            client.completions.create(
                model="tiny", prompt=["a"] * 16, n=128, max_tokens=2000, logprobs=20
            )
        assert raised.value.status_code == 413
        streams = []
        with server.frozen(), pytest.raises(openai.RateLimitError) as raised:
            for _ in range(10):
                streams.append(client.chat.completions.create(**request, max_tokens=2, stream=True))
        assert int(raised.value.response.headers["Retry-After"]) >= 1
        assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
    metrics = server.metrics()
    assert metrics("requests_rejected_total", reason="overloaded") == 1
    assert metrics("requests_rejected_total", reason="too_large") == 1


def test_closing_a_stream_or_timing_out_cancels(client, tiny_server):
    request = {"model": "tiny", "messages": MESSAGES, "n": 8, "max_tokens": 1900}
    request["extra_body"] = {"ignore_eos": True}
    before = tiny_server.metrics()("generation_tokens_total")
    with client.chat.completions.create(**request, stream=True) as stream:
        next(stream)
    tiny_server.wait_until_idle()
    with tiny_server.frozen(), pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**request, timeout=0.2)
    tiny_server.wait_until_idle()
    assert tiny_server.metrics()("generation_tokens_total") - before < 8 * 1900
    tiny_server.wait_until_clean()


def test_request_id_is_the_headers_and_grpc_can_abort_it(lenient, tiny_server):
    with tiny_server.frozen():
        stream = lenient.completions.create(
            model="tiny",
            prompt="a",
            max_tokens=2000,
            stream=True,
            extra_headers={"X-Request-Id": "mine"},
        )
        assert stream.response.headers["X-Request-Id"] == "mine"
        assert tiny_server.client.abort("mine") == 1
    last = list(stream)[-1]
    assert (last.id, last.choices[0].finish_reason) == ("cmpl-mine", "abort")


def test_real_model_answers_a_chat(real_server):
    with client_of(real_server) as client:
        reply = client.chat.completions.create(
            model="real",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
        )
    assert "Paris" in reply.choices[0].message.content
