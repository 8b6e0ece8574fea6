"""What pages can and cannot do in a real browser."""

import json

from tests.e2e.credentials import KEY_A, Credentials
from tests.e2e.raw_http import CHAT
from tests.e2e.security.browser import Site, chromium

REQUEST = {
    "messages": [{"role": "user", "content": "Name three rivers."}],
    "max_tokens": 20,
    "temperature": 0,
    "ignore_eos": True,
}

CHAT_PAGE = """
const {url, key, request} = await instruction();
const headers = {"Content-Type": "application/json", Authorization: `Bearer ${key}`};
const reply = await fetch(url, {
  method: "POST",
  headers: {...headers, "X-Request-Id": "p"},
  body: JSON.stringify({...request, stream: true}),
});
await report(reply.headers.get("X-Request-Id"));
let text = "";
for await (const part of reply.body.pipeThrough(new TextDecoderStream())) text += part;
report(text);
"""

# Calls the server by its address, which is another origin, and by the page's own name.
FOREIGN_PAGE = """
await report("loaded");
const {url, request} = await instruction();
const chat = {method: "POST", body: JSON.stringify(request)};
const status = (path, options) => fetch(path, options).then((r) => r.status, () => "blocked");
const json = {"Content-Type": "application/json"};
const seen = {preflighted: await status(url + "/v1/chat/completions", {...chat, headers: json})};
await status(url + "/v1/chat/completions", {...chat, mode: "no-cors"});
await status("/v1/chat/completions", {...chat, mode: "no-cors", referrerPolicy: "no-referrer"});
await new Promise((done) => Object.assign(new Image(), {onerror: done, src: url + "/generate"}));
seen.chat = await status("/v1/chat/completions", {...chat, headers: json});
for (const path of ["/status", "/v1/models", "/metrics"]) {
  seen[path] = await status(path, {referrerPolicy: "no-referrer"});
}
await status(url + "/sleep", {method: "POST", mode: "no-cors"});
seen.sleep = await status("/sleep", {method: "POST"});
report(seen);
"""


def test_a_page_on_an_allowed_origin_streams_a_chat(serve, secrets, tmp_path):
    with Site(CHAT_PAGE) as site:
        origin = f"http://chat.example:{site.port}"
        flags = ("--allowed-origins", origin, "--api-key-file", secrets.api_keys)
        server = serve(*flags, credentials=Credentials(KEY_A))
        with chromium(origin, tmp_path):
            with server.frozen():  # So the page has the reply's head before there is a token.
                site.instruct({"url": server.http_url + CHAT, "key": KEY_A, "request": REQUEST})
                assert site.next_report() == "p"
            stream = site.next_report()
    *events, last = (line[6:] for line in stream.split("\n") if line.startswith("data: "))
    text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    assert last == "[DONE]"
    assert text == server.post(CHAT, REQUEST).json()["choices"][0]["message"]["content"] != ""


def test_a_foreign_page_can_neither_generate_nor_sleep_even_when_its_name_is_loopback(
    serve, tmp_path
):
    with (
        Site() as home,
        Site(FOREIGN_PAGE, home) as foreign,
        chromium(f"http://foreign.example:{foreign.port}", tmp_path),
    ):
        assert home.next_report() == "loaded"
        # As after DNS rebinding, the page's own origin now leads to the server.
        foreign.close()
        server = serve("--http-port", foreign.port)
        home.instruct({"url": server.http_url, "request": REQUEST})
        seen = home.next_report()
    refused = dict.fromkeys(["chat", "sleep", "/status", "/v1/models", "/metrics"], 403)
    assert seen == {"preflighted": "blocked", **refused}
    assert server.status()["state"] == "serving"
    metrics = server.metrics()
    assert metrics("generation_tokens_total") == 0
    # All but the preflighted chat reached the server: three chats and the image.
    assert metrics("requests_rejected_total", reason="unauthorized") == 4
