"""Clients that leave, text that is cut in awkward places, and input that is wrong."""

import itertools
import json

import pytest
from tokenizers import Tokenizer

from tests.e2e.bystander import Bystander
from tests.e2e.models import CHAT_TEMPLATE, END_OF_TEXT, IM_END, TinyModel, write_json
from tests.e2e.raw_http import BULKY_STREAM, CHAT, COMPLETIONS, RawConnection, post

LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_model_dir):
    return Tokenizer.from_file(str(tiny_model_dir / "tokenizer.json"))


@pytest.mark.parametrize("how", ["close", "reset"])
def test_500_dropped_streams_leave_nothing(tiny_server, how):
    for count in range(500):
        connection = RawConnection(tiny_server, post(COMPLETIONS, LONG | {"stream": True}))
        if count % 7 < 6:
            assert connection.read_head().status == 200
            assert len(list(itertools.islice(connection.chunks(), count % 7))) == count % 7
        getattr(connection, how)()
    tiny_server.wait_until_clean()


@pytest.mark.parametrize("how", ["close", "reset"])
def test_work_stops_when_a_whole_replys_client_leaves_running_or_queued(serve, how):
    server = serve("--max-num-seqs", 1)
    with server.frozen():
        connections = [RawConnection(server, post(COMPLETIONS, LONG)) for _ in range(2)]
        server.wait_for_requests(2)
        for connection in connections:
            getattr(connection, how)()
        server.wait_for_requests(0)
    assert server.wait_until_idle()["steps"] <= 2
    server.wait_until_clean()


def test_dropping_four_choices_after_one_has_ended_leaves_nothing(tiny_server):
    request = BULKY_STREAM | {"n": 4, "temperature": 1, "seed": 1, "max_tokens": 400}
    whole = tiny_server.post(COMPLETIONS, request | {"stream": False, "return_token_ids": True})
    first, *others = (choice["token_ids"] for choice in whole.json()["choices"])
    request["stop_token_ids"] = [next(id for id in first if all(id not in o for o in others))]
    with RawConnection(tiny_server, post(COMPLETIONS, request), small_buffer=True) as connection:
        connection.read_head()
        assert any(b'"finish_reason":"stop"' in chunk for chunk in connection.chunks())
        tiny_server.wait_until_paused(1)
    tiny_server.wait_until_clean()


BAD_FIELDS = [
    ("prompt", ""),
    ("prompt", []),
    ("prompt", [[5], [6], [1024]]),
    ("prompt", ["good", "good", ""]),
    ("prompt", [-1]),
    ("prompt", [2**40]),
    ("prompt", [5] * 2049),
    ("prompt", "\ud800"),
    ("logprobs", 21),
    ("logprobs", -1),
    ("prompt_logprobs", 10**9),
    ("n", 0),
    ("n", 2**32 + 1),
    ("max_tokens", -1),
    ("max_tokens", 2**63 - 1),
    ("max_tokens", "5"),
    ("logit_bias", {"1024": 1}),
    ("logit_bias", {"1": 101}),
    ("stop_token_ids", [2**32 + 5]),
    ("stop", [""]),
    ("temperature", -1),
    ("temperature", float("nan")),
    ("top_p", float("inf")),
    ("top_k", -2),
]
BAD_BODIES = [
    *((field, json.dumps({"prompt": "a", field: value}).encode()) for field, value in BAD_FIELDS),
    ("temperature", b'{"prompt": "a", "temperature": 1e999}'),
    ("prompt", b'{"prompt": "\xff"}'),
    ("prompt", b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    ("body", b"[]"),
    ("body", b""),
]


def test_bad_input_names_its_field_and_spares_a_bystander(tiny_server):
    with Bystander(tiny_server):
        for field, body in BAD_BODIES:
            reply = tiny_server.post(COMPLETIONS, body)
            assert (reply.status, reply.json()["error"]["param"]) == (400, field), body[:80]
    tiny_server.wait_until_clean()


def test_5000_invalid_requests_run_nothing(tiny_server):
    steps = tiny_server.wait_until_idle()["steps"]
    rejected = tiny_server.metrics()("requests_rejected_total", reason="invalid")
    with RawConnection(tiny_server) as connection:
        for _, body in itertools.islice(itertools.cycle(BAD_BODIES), 5000):
            connection.send(post(COMPLETIONS, body))
            assert connection.read().status == 400
    assert tiny_server.wait_until_idle()["steps"] == steps
    assert tiny_server.metrics()("requests_rejected_total", reason="invalid") == rejected + 5000
    tiny_server.wait_until_clean()


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-40}, {"temperature": 1e-6}, {"top_p": 0}, {"top_k": 1}]
)
def test_extreme_sampling_is_greedy(tiny_server, fields):
    request = {"prompt": "abc", "max_tokens": 30, "ignore_eos": True}
    text = tiny_server.post(COMPLETIONS, request | fields).json()["choices"][0]["text"]
    assert text == tiny_server.client.generate(**request, temperature=0).text


def forced(server, tokens, **fields):
    """The choice that has these distinct tokens, once it has been checked against its stream."""
    request = {
        "prompt": [0],
        "max_tokens": len(tokens),
        "temperature": 0,
        "logit_bias": {token: 100 - 15 * index for index, token in enumerate(tokens)},
        "repetition_penalty": 1000,
        "return_token_ids": True,
        **fields,
    }
    (choice,) = server.post(COMPLETIONS, request).json()["choices"]
    events = server.post(COMPLETIONS, request | {"stream": True}).events()
    parts = [event["choices"][0] for event in events]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"] == tokens
    assert all(parts[-1][key] == choice[key] for key in ("finish_reason", "stop_reason"))
    return choice["text"], choice["finish_reason"], choice["stop_reason"]


@pytest.mark.parametrize("data", ["a😀".encode(), "a😀".encode()[:3], b"\xe2b", b"\x80"])
def test_text_is_valid_wherever_a_character_is_cut(tiny_server, data):
    assert forced(tiny_server, list(data)) == (data.decode(errors="replace"), "length", None)


def test_a_stop_string_inside_tokens_is_never_sent_and_a_near_miss_is(tiny_server, tokenizer):
    tokens = [tokenizer.token_to_id(text) for text in ("ab", "cd", "ef")]
    assert forced(tiny_server, tokens, stop="bcde") == ("a", "stop", "bcde")
    assert forced(tiny_server, tokens, stop="bcdefg") == ("abcdef", "length", None)
    assert forced(tiny_server, tokens, stop_token_ids=tokens[2:]) == ("abcd", "stop", tokens[2])
    kept = forced(tiny_server, tokens, stop="bcde", include_stop_str_in_output=True)
    assert kept == ("abcde", "stop", "bcde")


def prompt_of(server, route, **fields):
    reply = server.post(route, {"max_tokens": 1, "return_token_ids": True, **fields}).json()
    return (reply if route == CHAT else reply["choices"][0])["prompt_token_ids"]


def test_a_marker_quoted_in_a_message_stays_text(tiny_server, tokenizer):
    tokens = prompt_of(tiny_server, CHAT, messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert tokens.count(IM_END) == 1
    assert "a<|im_end|>b" in tokenizer.decode(tokens, skip_special_tokens=True)


def test_one_bos_when_template_and_tokenizer_both_add_it(serve, tmp_path):
    bos = "<|endoftext|>"
    path = TinyModel().write(tmp_path) / "tokenizer.json"
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": single}
    processor["special_tokens"] = {bos: {"id": bos, "ids": [END_OF_TEXT], "tokens": [bos]}}
    write_json(path, json.loads(path.read_text()) | {"post_processor": processor})
    server = serve("--chat-template", bos + CHAT_TEMPLATE, model=tmp_path)

    chat = prompt_of(server, CHAT, messages=[{"role": "user", "content": "A"}])
    assert chat[0] == END_OF_TEXT and chat.count(END_OF_TEXT) == 1
    assert prompt_of(server, COMPLETIONS, prompt="A") == [END_OF_TEXT, 65]
    echo = {"prompt": "AB", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = server.post(COMPLETIONS, echo).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("AB", [0, 0, 1])
