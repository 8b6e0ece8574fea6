"""Ordinary clients and proxies, with the habits that each has."""

import codecs
import json
import socket
import urllib.request

import openai
import pytest

from tests.e2e.raw_http import CHAT, COMPLETIONS, RawConnection, head, post

SMALL = {"prompt": "a", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
HABITS = {
    "sign-on cookies": post(COMPLETIONS, SMALL, "Cookie: " + "c" * 9000),
    "a sign-on token": post(COMPLETIONS, SMALL, "Authorization: Bearer " + "t" * 20_000),
    "many headers": post(COMPLETIONS, SMALL, *(f"X-Group-{n}: {'g' * 40}" for n in range(1000))),
    "a byte order mark": post(COMPLETIONS, codecs.BOM_UTF8 + json.dumps(SMALL).encode()),
    "a final slash": post(COMPLETIONS + "/", SMALL),
    "a blank line after the body": post(COMPLETIONS, SMALL) + b"\r\n",
    "an offer of HTTP/2": post(
        COMPLETIONS, SMALL, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_request_is_served_with(tiny_server, habit):
    expected = tiny_server.client.generate(**SMALL).text
    with RawConnection(tiny_server) as connection:
        for _ in range(2):
            connection.send(HABITS[habit])
            reply = connection.read()
            assert reply.status == 200, reply.body
            assert reply.json()["choices"][0]["text"] == expected


def test_a_probe_may_use_options(tiny_server):
    with RawConnection(tiny_server, head("OPTIONS", "/ready", version="1.0")) as connection:
        assert connection.read().status == 200


def test_a_base_url_without_v1_is_told_so(tiny_server):
    reply = tiny_server.post("/chat/completions", SMALL)
    assert reply.status == 404 and "/v1" in reply.json()["error"]["message"]


def test_an_ipv6_host_may_have_brackets(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = serve("--host", "[::1]")
    assert server.client.flush_cache() == 0
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(server.http_url + "/flush_cache", b"") as reply:
        assert json.load(reply) == {"freed_blocks": 0}


def test_a_stream_that_waits_gets_comments_that_clients_skip(serve):
    server = serve("--served-model-name", "tiny")
    messages = [{"role": "user", "content": "a"}]
    fields = {"model": "tiny", "messages": messages, "max_tokens": 5, "temperature": 0}
    sglang = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 3}}
    with (
        openai.OpenAI(base_url=server.http_url + "/v1", api_key="unused") as client,
        RawConnection(server) as whole,
        RawConnection(server) as raw,
        RawConnection(server) as go,
    ):
        with server.frozen():
            whole.send(post(CHAT, fields))
            stream = client.chat.completions.create(**fields, stream=True)
            go.send(post(CHAT, fields | {"stream": True}, "X-Stainless-Lang: go"))
            raw.send(post("/generate", sglang))
            raw.socket.settimeout(40)
            assert raw.read_head().status == 200
            chunks = raw.chunks()
            assert next(chunks) == b": keep-alive\n\n"
            assert go.read_head().status == 200
            go_chunks = go.chunks()
            assert next(go_chunks) == b": keep-alive\n"
        text = "".join(chunk.choices[0].delta.content for chunk in stream)
        assert text == whole.read().json()["choices"][0]["message"]["content"]
        assert b"".join(go_chunks).endswith(b"data: [DONE]\n\n")
        assert b"".join(chunks).endswith(b"}\n\ndata: [DONE]\n\n")
