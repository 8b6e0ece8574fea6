"""SGLang's /generate, vLLM's tokenizer routes, and the probes and admin routes."""

import pytest
from tokenizers import Tokenizer

from tests.e2e.client import GREEDY
from tests.e2e.models import CHAT_TEMPLATE, IM_END, TinyModel, random_tokens, write_json
from tests.e2e.raw_http import COMPLETIONS

PARAMS = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_model_dir):
    return Tokenizer.from_file(str(tiny_model_dir / "tokenizer.json"))


def generate(server, **fields):
    reply = server.post("/generate", {"sampling_params": PARAMS, **fields})
    assert reply.status == 200, reply.body
    return reply.events() if fields.get("stream") else reply.json()


def entries(pairs):
    return [[logprob, token, None] for token, logprob in pairs]


@pytest.mark.parametrize("start", [0, 1, 17, 39])
def test_generate_lists_logprobs_from_the_start_and_the_first_is_null(tiny_server, start):
    prompt = random_tokens(40, seed=1)
    reply = generate(
        tiny_server,
        input_ids=prompt,
        rid="mine",
        return_logprob=True,
        logprob_start_len=start,
        top_logprobs_num=2,
        cache_salt=f"from {start}",
    )
    expected = tiny_server.client.generate(
        prompt, max_tokens=20, prompt_logprobs={"top": 2}, **GREEDY
    )
    scored = expected.prompt_logprobs[start:]
    assert (reply["text"], reply["output_ids"]) == (expected.text, expected.tokens)
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 20},
        "prompt_tokens": 40,
        "completion_tokens": 20,
        "cached_tokens": 0,
        "input_token_logprobs": entries([(prompt[start], None)] + [each[:2] for each in scored]),
        "input_top_logprobs": [None] + [entries(each.top) for each in scored],
        "output_token_logprobs": entries(each[:2] for each in expected.logprobs),
        "output_top_logprobs": [entries(each.top) for each in expected.logprobs],
    }


def test_generate_scores_from_the_cache_and_checks_the_start(tiny_server):
    request = {"input_ids": random_tokens(40, seed=2), "return_logprob": True}
    request["sampling_params"] = {"max_new_tokens": 0}

    def meta(**fields):
        return generate(tiny_server, **request, **fields)["meta_info"]

    assert meta()["input_token_logprobs"] == [[None, request["input_ids"][-1], None]]
    assert meta(logprob_start_len=40)["input_token_logprobs"] == []
    whole = meta(logprob_start_len=0)
    warm = meta(logprob_start_len=32)
    assert warm["cached_tokens"] == 32
    assert warm["input_token_logprobs"][1:] == whole["input_token_logprobs"][33:]
    error = tiny_server.post("/generate", request | {"logprob_start_len": 41}).json()["error"]
    assert error["message"] == "logprob_start_len: must be from 0 to 40, not 41"


def test_generate_takes_a_batch_and_its_stream_is_cumulative(tiny_server):
    request = {"text": ["one", "two three"], "return_logprob": True, "rid": "same"}
    whole = generate(tiny_server, **request)
    assert whole == [generate(tiny_server, **request | {"text": text}) for text in request["text"]]
    events = generate(tiny_server, **request, stream=True)
    for index, final in enumerate(whole):
        *partial, last = (event for event in events if event["index"] == index)
        assert last == final | {"index": index}
        assert partial
        for event in partial:
            count = event["meta_info"]["completion_tokens"]
            assert event["meta_info"]["finish_reason"] is None
            assert event["output_ids"] == final["output_ids"][:count]
            assert final["text"].startswith(event["text"])


@pytest.mark.parametrize(
    ("token", "stop", "text", "matched"), [(IM_END, None, "", IM_END), (97, "aaa", "", "aaa")]
)
def test_generate_says_what_it_matched(tiny_server, token, stop, text, matched):
    params = {"logit_bias": {token: 100}, "stop": stop}
    reply = generate(tiny_server, text="x", sampling_params=params)
    assert reply["text"] == text
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


@pytest.mark.parametrize(
    "text", ["", "a <|im_end|> b", "12345 café 😀\r\n\u2028\0", "a" * 200_000], ids=len
)
def test_tokenize_and_detokenize_agree_with_the_tokenizers_library(tiny_server, tokenizer, text):
    tokens = tokenizer.encode(text).ids
    reply = tiny_server.post("/tokenize", {"prompt": text}).json()
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 2048}
    assert tiny_server.post("/detokenize", {"tokens": tokens}).json() == {"prompt": text}
    tiny_server.wait_until_idle()


def test_tokenize_renders_a_chat(tiny_server, tokenizer):
    body = {"messages": [{"role": "user", "content": "hi"}], "add_generation_prompt": False}
    tokens = tiny_server.post("/tokenize", body).json()["tokens"]
    assert tokens == tokenizer.encode("<|im_start|>user\nhi<|im_end|>\n").ids


def test_detokenize_refuses_an_unknown_id(tiny_server):
    reply = tiny_server.post("/detokenize", {"tokens": [1024]})
    assert (reply.status, reply.json()["error"]["param"]) == (400, "tokens")


def test_tokenizer_info_has_what_a_remote_tokenizer_needs(tiny_server):
    info = tiny_server.get("/tokenizer_info").json()
    assert (info["eos_token"], info["pad_token"]) == ("<|im_end|>", "<|endoftext|>")
    assert info["chat_template"] == CHAT_TEMPLATE


def test_model_without_a_template_still_names_its_tokens(serve, tmp_path):
    named = {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}
    write_json(TinyModel().write(tmp_path) / "tokenizer_config.json", named)
    info = serve(model=tmp_path).get("/tokenizer_info").json()
    assert info.items() >= {**named, "chat_template": None}.items()


@pytest.mark.parametrize(("length", "max_tokens"), [(2049, 1), (2000, 49)])
def test_overflowing_the_context_is_named_as_openai_names_it(tiny_server, length, max_tokens):
    reply = tiny_server.post(COMPLETIONS, {"prompt": [1] * length, "max_tokens": max_tokens})
    error = reply.json()["error"]
    assert (reply.status, error["code"]) == (400, "context_length_exceeded")
    assert "This model's maximum context length is 2048 tokens" in error["message"]


def test_admin_routes_flush_sleep_and_wake(serve):
    server = serve()
    request = {"prompt": random_tokens(40, seed=3), "temperature": 0}
    text = server.post(COMPLETIONS, request).json()["choices"][0]["text"]
    cached = server.wait_until_idle()["blocks"]["cached"]
    assert server.post("/flush_cache", {}).json() == {"freed_blocks": cached} != {"freed_blocks": 0}

    freed = server.post("/sleep?level=1").json()["freed_bytes"]
    assert freed >= server.plan["host"]["parts"]["kv_cache"]
    assert server.status()["state"] == "asleep"
    assert [server.get("/health").status, server.get("/ready").status] == [200, 503]
    assert server.post(COMPLETIONS, request).status == 503

    assert server.post("/wake_up").json() == {"taken_bytes": freed}
    assert server.get("/ready").status == 200
    assert server.post(COMPLETIONS, request).json()["choices"][0]["text"] == text
