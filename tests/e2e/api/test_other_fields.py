"""Fields that clients send for other servers pass only where they cannot change the answer."""

import pytest

from tests.e2e.batch.jobs import Job
from tests.e2e.models import TinyModel

SAMPLING = {"temperature": 0, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 24, **SAMPLING}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "hi", **SAMPLING},
    "/generate": {"text": "hi", "sampling_params": {"max_new_tokens": 4, **SAMPLING}},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [104, 105]},
}


def answer(server, body, route="/v1/chat/completions"):
    reply = server.post(route, body)
    assert reply.status == 200, reply.body
    return [reply.json().get(key) for key in ("choices", "text", "tokens", "prompt")]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"include_reasoning": True},
        {"repeat_penalty": 1.0, "repeat_last_n": 64},
        {"cache_prompt": True, "id_slot": -1, "timings_per_token": False},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "top_a": 0, "dry_multiplier": 0.0},
        {"keep_alive": "5m", "options": {}, "think": False},
        {"usage": {"include": True}, "transforms": [], "separate_reasoning": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_change_the_answer_is_accepted(tiny_server, fields):
    assert answer(tiny_server, {**CHAT, **fields}) == answer(tiny_server, CHAT)


@pytest.mark.parametrize("field", ["repeat_penalty", "mirostat", "typical_p", "temprature"])
def test_what_might_change_it_is_refused_with_the_remedy(tiny_server, field):
    error = tiny_server.post("/v1/chat/completions", {**CHAT, field: 0.5}).json()["error"]
    assert error["param"] == field
    assert "--ignore-unknown-fields" in error["message"]


def test_a_repeat_penalty_of_one_turns_off_the_models_own(serve, tiny_server):
    server = serve(model=TinyModel(generation_config={"repetition_penalty": 0.2}))
    assert answer(server, CHAT) != answer(tiny_server, CHAT)
    assert answer(server, {**CHAT, "repeat_penalty": 1}) == answer(tiny_server, CHAT)


def test_a_server_can_ignore_unknown_fields_but_not_constraints(serve):
    server = serve("--ignore-unknown-fields")
    for route, body in BODIES.items():
        assert answer(server, {**body, "mirostat": 2}, route) == answer(server, body, route)
    nested = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi", "x": 1}]}],
        "stream_options": {"x": 1},
        "reasoning_effort": "high",
        "verbosity": "low",
    }
    assert answer(server, {**CHAT, **nested}) == answer(server, CHAT)
    choices, *_ = answer(server, {**CHAT, "ignore_eos": False, "guided_regex": "a"})
    assert choices[0]["message"]["content"] == "a"
    constraints = {"functions": [{}], "structural_tag": "{}", "allowed_token_ids": [1]}
    for field, value in constraints.items():
        reply = server.post("/v1/chat/completions", {**CHAT, field: value})
        assert (reply.status, reply.json()["error"]["param"]) == (400, field)


def test_a_batch_can_ignore_unknown_fields(build_dir, tiny_model_dir, tmp_path):
    flags = [tiny_model_dir, "--device", "cpu", "--threads", 1, "--kv-cache-tokens", 2048]
    job = Job(build_dir / "bin" / "cistern", flags, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    url = "/v1/chat/completions"
    job.write({"url": url, "body": body} for body in (CHAT, {**CHAT, "mirostat": 2}))
    job.run("--ignore-unknown-fields")
    plain, with_field = (row["response"]["body"]["choices"] for row in job.rows())
    assert with_field == plain
