"""`map`: its order, its laziness, its progress bar, and prompts that fail."""

import itertools
import json
import sqlite3

import pytest

from tests.e2e.models import TinyModel, random_tokens
from tests.e2e.ports import reserve_port

SHORT = {"temperature": 0, "max_tokens": 2, "progress": False}


def test_results_come_in_the_prompts_order_however_they_finish(client, server):
    prompts = [random_tokens(3, seed) for seed in range(60)]
    options = {"seed": 1, "max_tokens": 200, "stop_token_ids": range(300, 340)}
    expected = [server.client.generate(prompt, **options).tokens for prompt in prompts]
    assert len(set(map(len, expected))) > 20
    results = client.map(prompts, window=16, progress=False, **options)
    assert [result["token_ids"] for result in results] == expected


@pytest.mark.parametrize("window", [1, 7])
def test_an_endless_source_is_read_at_most_a_window_ahead(client, server, window):
    read = []
    source = (read.append(number) or f"prompt {number}" for number in itertools.count())
    results = client.map(source, window=window, **SHORT)
    assert not read
    for number, result in enumerate(itertools.islice(results, 50)):
        assert result["prompt"] == f"prompt {number}"
        assert len(read) <= number + window
    results.close()
    server.wait_until_idle()


def test_a_result_does_not_wait_for_a_slow_source_to_fill_the_window(client, server):
    def source():
        for number in range(100):
            read.append(number)
            yield "a"
            client("b", **SHORT)

    read = []
    next(client.map(source(), **SHORT))
    assert len(read) < 100


def test_the_source_is_read_on_the_callers_thread(client):
    database = sqlite3.connect(":memory:")  # It refuses any other thread.
    rows = database.execute("select 'a' union select 'b'")
    assert [each["prompt"] for each in client.map((row[0] for row in rows), **SHORT)] == ["a", "b"]
    database.close()


def test_a_source_may_reuse_its_list(client):
    def source():
        tokens = []
        for token in (300, 301, 302):
            tokens.append(token)
            yield tokens

    results = client.map(source(), **SHORT)
    assert [result["usage"]["prompt_tokens"] for result in results] == [1, 2, 3]


def test_a_failure_of_the_source_comes_after_the_results_before_it(client):
    saved = []
    with pytest.raises(json.JSONDecodeError):
        for result in client.map(map(json.loads, ['"a"', '"b"', "{", '"c"']), **SHORT):
            saved.append(result["prompt"])
    assert saved == ["a", "b"]


@pytest.mark.parametrize("bad", ["", float("nan"), [5000]], ids=repr)
def test_a_bad_prompt_is_raised_in_its_turn_with_its_index(cistern, client, bad):
    saved = []
    with pytest.raises(cistern.InvalidRequestError, match="at prompt 2 of the batch") as raised:
        for result in client.map(["a", "b", bad, "c"], **SHORT):
            saved.append(result["prompt"])
    assert (saved, raised.value.index) == (["a", "b"], 2)


def test_keep_going_gives_a_bad_prompt_a_row_like_the_others(client):
    options = {**SHORT, "n": 2, "logprobs": 0, "prompt_logprobs": 0}
    good, refused, unreadable, last = client.map(
        ["a b", [5000], float("nan"), "a b"], keep_going=True, **options
    )
    assert good == last == client("a b", **options)
    assert (refused["prompt"], unreadable["prompt"]) == ([5000], None)
    assert "5000" in refused["error"] and "nan" in unreadable["error"]
    for row in (refused, unreadable):
        assert list(row) == list(good)
        assert (row["finish_reason"], row["text"], row["choices"]) == ("error", "", [])
        json.dumps(row, allow_nan=False)


@pytest.mark.parametrize("prompts", ["one prompt", {"prompt": ["a"]}, None])
def test_what_is_no_iterable_of_prompts_is_refused_at_once(client, prompts):
    with pytest.raises(TypeError, match="expected an iterable of prompts"):
        client.map(prompts)


def test_only_a_map_shows_progress_unless_told(client, capsys):
    def shown(results):
        list(results)
        output = capsys.readouterr()
        assert not output.out
        return output.err

    assert "3/3" in shown(client.map(["a"] * 3, max_tokens=1))
    assert "3 prompts" in shown(client.map((each for each in "abc"), max_tokens=1))
    assert "3/3" in shown(client(["a"] * 3, max_tokens=1, progress=True))
    assert not shown(client(["a"] * 3, max_tokens=1))
    assert not shown(client.map(["a"] * 3, max_tokens=1, progress=False))


def test_keep_going_covers_an_option_that_the_server_refuses_for_every_prompt(client):
    results = client.map(["a", "b"], keep_going=True, top_p=3, **SHORT)
    assert [result["error"].partition(":")[0] for result in results] == ["top_p", "top_p"]


def test_a_map_never_mixes_the_answers_of_two_models(cistern, serve, tmp_path):
    weights = TinyModel().weights()
    weights["model.embed_tokens.weight"][100:110] *= -1
    port = reserve_port()
    first = serve("--grpc-port", port)
    with cistern.connect(first.grpc_address) as client:
        identity = client.info()["identity"]
        results = client.map(["a", "b"], window=1, keep_going=True, **SHORT)
        next(results)
        first.stop()
        serve("--grpc-port", port, model=TinyModel().write(tmp_path, weights))
        with pytest.raises(cistern.Error, match="another model") as raised:
            next(results)
        assert (type(raised.value), raised.value.index) == (cistern.ModelChangedError, 1)
        assert client(["a"], **SHORT)[0]["error"] is None
        for call in (client, client.score):
            with pytest.raises(cistern.ModelChangedError):
                call(["a b"], model_identity=identity)
