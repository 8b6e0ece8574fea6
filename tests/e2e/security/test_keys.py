"""API keys and admin keys: who is let in where, and what keeps keys apart."""

import json
import re
import subprocess

import openai
import pytest

from tests.e2e import raw_grpc
from tests.e2e.client import GREEDY, Client, collect, pb
from tests.e2e.credentials import ADMIN_KEY, KEY_A, KEY_B, Credentials
from tests.e2e.endpoints import CONTROLS, FORBIDDEN, LET_IN, NO_KEY, PROBES, STATUS, walk
from tests.e2e.models import random_tokens
from tests.e2e.raw_http import COMPLETIONS, RawConnection, head, post
from tests.e2e.server import MIB, Server, wait_for

WRONG_KEY = KEY_A[:-1] + "?"
ADMIN = Credentials(ADMIN_KEY)


@pytest.fixture(scope="module")
def server(build_dir, tiny_model_dir, secrets):
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, *secrets.key_flags)
    with Server(build_dir, tiny_model_dir, *flags, credentials=ADMIN) as server:
        yield server


def assert_walk(server, key, use, status, control):
    """What is not known to be a probe or for an admin must need an API key: a new route too."""
    outcomes = walk(server, Credentials(key))
    special = dict.fromkeys(PROBES, LET_IN) | dict.fromkeys(STATUS, status)
    special |= dict.fromkeys(CONTROLS, control)
    assert outcomes == dict.fromkeys(outcomes, use) | special


@pytest.mark.parametrize(
    ("key", "use", "admin"),
    [
        (None, NO_KEY, NO_KEY),
        (WRONG_KEY, NO_KEY, NO_KEY),
        (KEY_A, LET_IN, FORBIDDEN),
        (ADMIN_KEY, LET_IN, LET_IN),
    ],
    ids=["no key", "wrong key", "user key", "admin key"],
)
def test_every_route_and_rpc(server, key, use, admin):
    assert_walk(server, key, use, admin, admin)


def test_api_keys_alone_guard_everything_on_loopback(serve, secrets):
    server = serve("--api-key-file", secrets.api_keys, credentials=Credentials(KEY_A))
    assert_walk(server, None, NO_KEY, NO_KEY, NO_KEY)
    assert_walk(server, KEY_B, LET_IN, LET_IN, LET_IN)
    assert warnings(server) == []


def warnings(server):
    wait_for(lambda: "backend" in server.log(), "the log")
    return re.findall(r" warning (.*)", server.log())


def test_on_the_network_with_no_key_control_is_off_and_start_up_warns(serve):
    server = serve("--host", "0.0.0.0")
    assert_walk(server, "unused", LET_IN, LET_IN, FORBIDDEN)
    assert "--admin-key-file" in server.post("/sleep").json()["error"]["message"]
    no_api_key, no_admin_key = warnings(server)
    assert "--api-key-file" in no_api_key and "--admin-key-file" in no_admin_key


def test_on_the_network_an_api_key_is_no_admin_key(serve, secrets):
    flags = ("--host", "0.0.0.0", "--api-key-file", secrets.api_keys)
    server = serve(*flags, credentials=Credentials(KEY_A))
    assert_walk(server, KEY_A, LET_IN, LET_IN, FORBIDDEN)
    _, clear_text = warnings(server)
    assert "--tls-cert" in clear_text


def test_on_the_network_admin_keys_alone_leave_the_model_open(serve, secrets):
    server = serve("--host", "0.0.0.0", "--admin-key-file", secrets.admin_keys, credentials=ADMIN)
    assert_walk(server, "unused", LET_IN, NO_KEY, NO_KEY)
    assert_walk(server, ADMIN_KEY, LET_IN, LET_IN, LET_IN)


def test_openai_client_is_let_in_or_told_why_not(server):
    def complete(key):
        with openai.OpenAI(base_url=server.http_url + "/v1", api_key=key) as client:
            model, messages = client.models.list().data[0].id, [{"role": "user", "content": "a"}]
            return client.chat.completions.create(
                model=model, messages=messages, max_completion_tokens=1
            )

    assert complete(KEY_B).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as refusal:
        complete(WRONG_KEY)
    assert refusal.value.code == "invalid_api_key"
    assert refusal.value.response.headers["WWW-Authenticate"] == "Bearer"


def test_each_request_of_a_connection_needs_its_own_key(server):
    known = head("GET", "/v1/models", f"Authorization: Bearer {KEY_A}")
    with RawConnection(server, known + head("GET", "/v1/models") + known) as connection:
        assert [connection.read().status for _ in range(3)] == [200, 401, 200]


def test_a_key_is_checked_before_a_body_is_read_or_charged(server):
    """Three senders take all the room for large bodies, so a charge would have to wait."""
    large = (f"Content-Length: {4 * MIB}", "Expect: 100-continue")
    known = head("POST", COMPLETIONS, f"Authorization: Bearer {KEY_A}", *large)
    server.wait_until_idle()
    with (
        RawConnection(server, known) as first,
        RawConnection(server, known) as second,
        RawConnection(server, known) as third,
    ):
        assert [each.read_head().status for each in (first, second, third)] == [100] * 3
        used = server.status()["request_memory"]["used"]
        assert used == 3 * 4 * MIB
        with RawConnection(server, head("POST", COMPLETIONS, *large)) as stranger:
            assert stranger.read().status == 401
        with raw_grpc.RawConnection(server.grpc_address) as stranger:
            stream = stranger.open("/cistern.v1.InferenceService/Generate")
            assert b"needs an API key" in stranger.ending(stream)
        assert server.status()["request_memory"]["used"] == used
    server.wait_until_idle()


def generate(server, key, prompt):
    with Client(server.grpc_address, credentials=Credentials(key)) as client:
        choice = client.generate(prompt, max_tokens=8, **GREEDY)
    return choice.usage.cached_tokens, (choice.tokens, choice.logprobs)


def score(server, key, prompt):
    with Client(server.grpc_address, credentials=Credentials(key)) as client:
        reply = client.score(prompt, start=66)
    return reply.usage.cached_tokens, reply.sum


def completion_body(prompt):
    return {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 2}


def complete(server, key, prompt):
    reply = server.post(COMPLETIONS, completion_body(prompt), Credentials(key).headers).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def sglang(server, key, prompt):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 8, "temperature": 0}}
    reply = server.post("/generate", body, Credentials(key).headers).json()
    return reply["meta_info"]["cached_tokens"], reply["text"]


def batch_row(server, key, prompt):
    row = pb.RunBatchRowRequest(url=COMPLETIONS, body=json.dumps(completion_body(prompt)))
    with Client(server.grpc_address, credentials=Credentials(key)) as client:
        parts = list(client.inference.RunBatchRow(row))
    reply = json.loads(b"".join(part.body for part in parts))
    return parts[-1].usage.cached_tokens, reply["choices"]


WAYS_IN = [generate, score, complete, sglang, batch_row]


@pytest.mark.parametrize("ask", WAYS_IN)
def test_one_prompt_under_keys_a_a_b_hits_for_a_only(server, ask):
    prompt = random_tokens(70, seed=WAYS_IN.index(ask))
    hits, outputs = zip(*(ask(server, key, prompt) for key in (KEY_A, KEY_A, KEY_B)))
    assert hits == (0, 64, 0)
    assert outputs[0] == outputs[1] == outputs[2]
    assert generate(server, KEY_B, prompt)[0] == 64, "a key has one tenant, whatever the way in"


def test_a_key_aborts_only_its_own_requests(server):
    body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "request_id": "same"}
    with (
        Client(server.grpc_address, credentials=Credentials(KEY_A)) as a,
        Client(server.grpc_address, credentials=Credentials(KEY_B)) as b,
        RawConnection(server) as http_of_a,
    ):
        with server.frozen():
            calls = [each.start("a", max_tokens=5, request_id="same", **GREEDY) for each in (a, b)]
            http_of_a.send(post(COMPLETIONS, body, f"Authorization: Bearer {KEY_A}"))
            server.wait_for_requests(3)
            assert server.client.abort("same") == 0
            assert a.abort("same") == 2
        assert [collect(call)[0].finish_reason for call in calls] == ["abort", "length"]
        assert http_of_a.read().json()["choices"][0]["finish_reason"] == "abort"


def test_no_key_reaches_the_log_the_metrics_or_a_reply(serve, secrets):
    server = serve(*secrets.key_flags, credentials=ADMIN)
    written = []
    for key in (KEY_A, ADMIN_KEY, WRONG_KEY):
        walk(server, Credentials(key))
        for path in (COMPLETIONS, "/flush_cache"):
            reply = server.post(path, {"prompt": "a"}, Credentials(key).headers)
            written += [str(reply.headers), reply.body.decode()]
    written.append(server.metrics().text)
    server.stop()
    assert "request refused" in server.log()
    assert not re.search("test-(admin-)?key", "".join([*written, server.log(), server.output()]))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"\n# nobody yet\n", "has no key"),
        (b"fine\r\nsecret with spaces\r\n", "line 2"),
        (f"secret\n{ADMIN_KEY}\n".encode(), "in both"),
    ],
)
def test_bad_key_file_stops_the_start_before_the_model(refusal, secrets, tmp_path, contents, cause):
    path = tmp_path / "keys"
    if contents:
        path.write_bytes(contents)
    flags = ("--api-key-file", path, "--admin-key-file", secrets.admin_keys)
    (line,) = refusal(tmp_path / "absent", *flags).splitlines()
    assert "--api-key-file" in line and cause in line and "secret " not in line


def test_client_commands_take_a_key_from_a_file_or_the_environment(server, secrets):
    def run(*arguments, key=""):
        command = [server.binary, *arguments, "--server", server.grpc_address]
        result = subprocess.run(
            command, env={"CISTERN_API_KEY": key}, capture_output=True, text=True
        )
        return result.returncode, result.stderr

    generate = ("generate", "a", "--max-tokens", "1")
    assert run(*generate, key=KEY_B + "\n") == (0, "")
    assert run(*generate, "--api-key-file", secrets.api_keys, key=WRONG_KEY) == (0, "")
    assert run("flush", "--admin-key-file", secrets.admin_keys) == (0, "")
    assert run("flush", key=KEY_A) == (1, "cistern: this needs an admin key, not an API key\n")
    assert run(*generate, key=WRONG_KEY) == (1, "cistern: the key is not valid\n")
    for key in ("", "caf\u00e9"):
        status, message = run(*generate, key=key)
        assert status == 1 and "CISTERN_API_KEY" in message
