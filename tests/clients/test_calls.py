"""What the synchronous client's methods take and give, against the server's other doors."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.e2e.client import collect, pb, positions
from tests.e2e.models import TinyModel, random_tokens

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def over_http(server, prompt, **options):
    is_chat = isinstance(prompt[0], dict)
    body = {"messages" if is_chat else "prompt": prompt, "return_token_ids": True, **options}
    reply = server.post("/v1/chat/completions" if is_chat else "/v1/completions", body)
    assert reply.status == 200, reply.body
    return reply.json()


def tokens_over_http(server, prompt, **options):
    return over_http(server, prompt, **options)["choices"][0]["token_ids"]


def as_tuples(logprobs):
    return [
        (at["token_id"], at["logprob"], [(top["token_id"], top["logprob"]) for top in at["top"]])
        for at in logprobs
    ]


def test_a_result_is_plain_json(client, server):
    expected = over_http(server, "a well", **GREEDY)
    result = client("a well", **GREEDY)
    assert result == {
        "prompt": "a well",
        "text": expected["choices"][0]["text"],
        "token_ids": expected["choices"][0]["token_ids"],
        "finish_reason": "length",
        "stop_string": None,
        "stop_token_id": None,
        "usage": {
            "prompt_tokens": expected["usage"]["prompt_tokens"],
            "completion_tokens": 8,
            "cached_tokens": 0,
        },
        "error": None,
    }
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize(
    "prompt, plain",
    [
        ([300, 301], [300, 301]),
        ((300, np.int64(301)), [300, 301]),
        (np.array([300, 301]), [300, 301]),
        (np.str_("a well"), "a well"),
        (CHAT, CHAT),
        ([{**CHAT[1], "name": None}], [CHAT[1]]),
    ],
)
def test_each_form_of_prompt_runs_alone_and_in_a_batch(client, server, prompt, plain):
    expected = tokens_over_http(server, plain, **GREEDY)
    for result in (client(prompt, **GREEDY), *client([prompt, prompt], **GREEDY)):
        assert result["token_ids"] == expected
        assert json.loads(json.dumps(result))["prompt"] == plain


@pytest.mark.parametrize("container", [list, tuple, iter, np.array])
def test_a_batch_is_any_iterable(client, container):
    results = client(container(["a", "b"]), **GREEDY)
    assert [result["prompt"] for result in results] == ["a", "b"]
    assert client(container([]), **GREEDY) == []


def test_chat_sends_a_text_as_a_users_message(client, server):
    alone, whole = (tokens_over_http(server, chat, **GREEDY) for chat in (CHAT[1:], CHAT))
    assert client.chat("Hello", **GREEDY)["token_ids"] == alone
    assert client.chat(CHAT, **GREEDY)["token_ids"] == whole
    assert [each["token_ids"] for each in client.chat(["Hello", CHAT], **GREEDY)] == [alone, whole]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.6},
        {"seed": 8},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {"300": 50}},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ],
    ids=str,
)
def test_an_option_has_the_effect_that_it_has_over_http(client, server, options):
    usual = {"seed": 7, "max_tokens": 64, "ignore_eos": True}
    expected = tokens_over_http(server, CHAT, **usual | options)
    assert expected != tokens_over_http(server, CHAT, **usual)
    assert client(CHAT, **usual | options)["token_ids"] == expected


def test_every_field_of_a_request_is_an_option(cistern):
    messages = (pb.GenerateRequest, pb.SamplingParams, pb.Chat, pb.Constraint)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    fields -= {"text", "chat", "token_ids", "sampling", "messages", "constraint"}
    assert cistern.Options.__annotations__.keys() == fields | {"prompt_logprobs_start"}


def test_template_variables_reach_the_template(cistern, serve):
    server = serve("--chat-template", "{{ greeting }} {{ messages[0].role }}")
    with cistern.connect(server.grpc_address) as client:
        tokens = client.tokenize(CHAT, chat_template_kwargs={"greeting": "Hé"})
        assert client.detokenize(np.array(tokens)) == "Hé system"


def test_a_stop_is_one_text_or_several_and_is_reported(client):
    forced = {"max_tokens": 8, "logit_bias": {ord("!"): 100}, "seed": None}
    for stop in ("!!!", ["?", "!!!"]):
        result = client("a", stop=stop, **forced)
        assert (result["finish_reason"], result["stop_string"]) == ("stop", "!!!")
    assert client("a", stop_token_ids=[ord("!")], **forced)["stop_token_id"] == ord("!")


def test_choices_and_logprobs_match_the_plain_stubs(client, server):
    prompt = random_tokens(1500, seed=1)  # Its logprobs take several parts.
    options = {"n": 3, "seed": 1, "max_tokens": 40, "logprobs": 2}
    expected = collect(
        server.client.start(prompt, prompt_logprobs={"start": 5, "top": 3}, **options)
    )
    options |= {"prompt_logprobs": 3, "prompt_logprobs_start": 5}
    result = client(prompt, **options)
    assert as_tuples(result["prompt_logprobs"]) == expected[0].prompt_logprobs
    assert result["choices"][0].items() <= result.items()
    assert [(each["text"], as_tuples(each["logprobs"])) for each in result["choices"]] == [
        (each.text, each.logprobs) for each in expected
    ]

    chunks = list(client.stream(prompt, **options))
    assert [at for each in chunks for at in each["prompt_logprobs"]] == result["prompt_logprobs"]
    for index, choice in enumerate(expected):
        *earlier, last = own = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(chunk["text"] for chunk in own) == choice.text
        assert {(chunk["finish_reason"], chunk["usage"]) for chunk in earlier} <= {(None, None)}
        assert last["finish_reason"] == choice.finish_reason
        assert last["usage"]["completion_tokens"] == len(choice.tokens)


def test_a_score_may_be_larger_than_grpcs_usual_limit(cistern, serve):
    thin = TinyModel(context=21008, layers=1, hidden_size=16, heads=1, kv_heads=1)
    server = serve("--kv-cache-tokens", thin.context, model=thin)
    prompt = random_tokens(21000, seed=2)
    expected = server.client.score(prompt, start=3, top=20)
    assert expected.ByteSize() > 4 << 20
    with cistern.connect(server.grpc_address) as client:
        score = client.score(prompt, start=3, top=20)
    assert (score["start"], score["sum"]) == (3, expected.sum)
    assert as_tuples(score["logprobs"]) == positions(expected.logprobs)


def test_a_batch_is_scored_in_order(client, server):
    prompts = ["a deep well", "a tank"]
    sums = [server.client.score(prompt).sum for prompt in prompts]
    assert [score["sum"] for score in client.score(prompts)] == sums


def test_info_and_status_say_what_the_server_does(client, server):
    assert client.status() == server.wait_until_idle()
    info = client.info()
    assert (info["name"], info["vocab_size"], info["eos_token_ids"]) == ("long", 1024, [258])
    assert info["max_model_len"] == server.plan["max_model_len"]


def test_flush_sleep_and_wake(cistern, serve):
    server = serve()
    with cistern.connect(server.grpc_address, reconnect_timeout=3600) as client:
        before = client(random_tokens(40, seed=3), **GREEDY | {"max_tokens": 1})
        server.wait_until_idle()
        assert client.flush() == 2
        freed = client.sleep()
        assert freed > 0
        assert client.status()["state"] == "asleep"
        with pytest.raises(cistern.UnavailableError, match="the server is asleep"):
            client("a", keep_going=True)
        assert client.wake() == freed
        assert client(before["prompt"], **GREEDY | {"max_tokens": 1}) == before


@pytest.mark.parametrize(
    "prompt, options, message",
    [
        ("a", {"top_p": 2}, "^top_p: must be from 0 to 1"),
        ("a", {"max_tokens": "8"}, "^max_tokens: cannot be '8'"),
        ("a", {"max_tokens": 1 << 40}, "^max_tokens: cannot be"),
        ("a", {"seed": -1}, "^seed: cannot be -1"),
        ("a", {"logit_bias": [1]}, "^logit_bias: cannot be"),
        ("a", {"window": 0}, "^window: must be at least 1"),
        ("a", {"add_generation_prompt": False}, "^add_generation_prompt: is only for"),
        (None, {}, "^prompt: must be .* not None"),
        (b"a", {}, r"^prompt: must be .* \(bytes\)"),
        ({"text": "a"}, {}, r"^prompt: must be .* \(dict\)"),
        ("\ud800", {}, "^prompt: cannot be"),
        ([1, "a"], {}, "^prompt: must be"),
        ([{"role": "user"}], {}, "^messages: each must have"),
        ([{**CHAT[1], "tool_calls": "x"}], {}, "^messages: each must have"),
        pytest.param("a " * (3 << 20), {}, "bytes", id="too-large"),
    ],
)
def test_a_bad_request_names_its_fault(cistern, client, prompt, options, message):
    with pytest.raises(cistern.InvalidRequestError, match=message) as raised:
        client(prompt, **options)
    assert raised.value.index is None


def test_a_misspelt_option_is_refused_with_a_hint(cistern, client):
    for method in (client, client.chat, client.map, client.stream):
        with pytest.raises(TypeError, match="'max_new_tokens': did you mean 'max_tokens'"):
            method(["a"], max_new_tokens=8)
    with pytest.raises(TypeError, match="'temperature'"):
        client.score("a", temperature=0)
    with pytest.raises(TypeError, match="did you mean 'api_key'"):
        cistern.connect(client.address, apikey="k")


def test_an_error_can_cross_to_another_process(cistern, client):
    with pytest.raises(cistern.Error) as raised:
        client(["a", None], **GREEDY)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.index) == (raised.type, str(raised.value), 1)


def test_threads_share_a_client(client, server):
    batches = [[random_tokens(5, seed=10 * i + j) for j in range(5)] for i in range(8)]
    with ThreadPoolExecutor(len(batches)) as threads:
        results = list(threads.map(lambda batch: client(batch, **GREEDY), batches))
    assert [[result["token_ids"] for result in batch] for batch in results] == [
        [tokens_over_http(server, prompt, **GREEDY) for prompt in batch] for batch in batches
    ]
