"""Web pages: which may call the server, by the headers that browsers send."""

import pytest

from tests.e2e.commands import run_cistern
from tests.e2e.credentials import ADMIN_KEY, KEY_A, Credentials
from tests.e2e.endpoints import routes
from tests.e2e.raw_http import CHAT, COMPLETIONS, RawConnection, head, post
from tests.e2e.server import Server

ALLOWED = "https://chat.example"
SMALL = {"prompt": "a", "max_tokens": 1}
CHROME = "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko)"
PREFLIGHT = (
    "Access-Control-Request-Method: POST",
    "Access-Control-Request-Headers: authorization,content-type,x-stainless-os",
)


@pytest.fixture(scope="module")
def server(build_dir, tiny_model_dir, secrets):
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, *secrets.key_flags)
    flags += ("--allowed-origins", f"http://localhost:3000,{ALLOWED}")
    with Server(build_dir, tiny_model_dir, *flags, credentials=Credentials(ADMIN_KEY)) as server:
        yield server


def ask(server, request, host="localhost:8000"):
    with RawConnection(server, request.replace(b"Host: test", b"Host: " + host.encode())) as raw:
        return raw.read()


@pytest.mark.parametrize(
    "header",
    [
        "Origin: https://other.example",
        "Origin: http://localhost:8000",
        "Origin: null",
        "Sec-Fetch-Site: cross-site",
    ],
)
def test_a_foreign_page_gets_403_on_every_route(tiny_server, header):
    others = (header, "Content-Type: text/plain", "Authorization: Bearer unused")
    replies = {
        route: ask(tiny_server, head(*route.split(), *others))
        for route in [*routes(), "GET /nowhere"]
    }
    assert {route: reply.status for route, reply in replies.items()} == dict.fromkeys(replies, 403)
    assert "--allowed-origins" in replies["POST /sleep"].json()["error"]["message"]
    assert replies["GET /status"].headers["Access-Control-Allow-Origin"] is None


@pytest.mark.parametrize("sign", [CHROME, "Accept-Language: en"])
def test_a_page_whose_name_resolves_to_the_server_cannot_read(tiny_server, sign):
    for route in [route for route in routes() if route.startswith("GET")]:
        request = head(*route.split(), sign, "X-Forwarded-For: 127.0.0.1")
        assert ask(tiny_server, request, "rebound.example:8000").status == 403, route


@pytest.mark.parametrize(
    ("host", "headers"),
    [
        ("llm.example.com", ["X-Forwarded-For: 192.0.2.1"]),
        (
            "llm.example.com",
            ["User-Agent: OpenAI/JS", "accept-language: *", "sec-fetch-mode: cors"],
        ),
        ("llm.example.com", ["User-Agent: Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"]),
        ("llm.example.com", ["Accept-Language: en", "Accept-Encoding: gzip, deflate, br"]),
        ("llm.example.com", [CHROME, "Sec-Fetch-Site: none"]),
        ("cistern.default.svc:8000", ["User-Agent: Prometheus/2.42"]),
        ("192.0.2.7:8000", ["User-Agent: kube-probe/1.30"]),
        ("192.0.2.7:8000", [CHROME]),
        ("gpubox:8000", [CHROME]),
        ("localhost:9000", [CHROME, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"]),
    ],
)
def test_programs_and_people_get_in_under_any_name(tiny_server, host, headers):
    for path in ("/health", "/metrics", "/v1/models"):
        assert ask(tiny_server, head("GET", path, *headers), host).status == 200


def test_a_preflight_needs_no_key_and_is_answered_only_for_an_allowed_origin(server):
    reply = ask(server, head("OPTIONS", CHAT, f"Origin: {ALLOWED}", *PREFLIGHT))
    assert (reply.status, reply.body) == (200, b"")
    assert reply.headers["Access-Control-Allow-Origin"] == ALLOWED
    assert reply.headers["Access-Control-Allow-Headers"] == PREFLIGHT[1].split()[1]
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    reply = ask(server, head("OPTIONS", CHAT, f"Origin: {ALLOWED}.test", *PREFLIGHT))
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_an_allowed_page_needs_a_key_and_can_read_why_it_was_refused(server):
    origin, key = f"Origin: {ALLOWED}", f"Authorization: Bearer {KEY_A}"
    for request, status in [
        (post(COMPLETIONS, SMALL, origin), 401),
        (post(COMPLETIONS, SMALL, origin, key), 200),
        (post(COMPLETIONS, b"{", origin, key), 400),
        (post("/nowhere", SMALL, origin, key), 404),
    ]:
        reply = ask(server, request)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, ALLOWED)


def test_a_valid_key_lets_any_origin_in(server):
    origin = "Origin: chrome-extension://abc"
    for key, status in [(KEY_A, 200), (KEY_A + "x", 403)]:
        reply = ask(server, post(COMPLETIONS, SMALL, origin, f"Authorization: Bearer {key}"))
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, None)


def test_a_star_lets_any_page_generate_but_not_control(serve):
    server = serve("--allowed-origins", '["*"]')
    reply = ask(server, post(COMPLETIONS, SMALL, "Origin: null"))
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert reply.headers["Access-Control-Allow-Credentials"] is None
    assert ask(server, head("POST", "/sleep", "Origin: null")).status == 403


@pytest.mark.parametrize(("origin", "cause"), [("localhost:3000", "scheme"), ("null", "any page")])
def test_what_is_no_origin_stops_the_start(build_dir, origin, cause):
    result = run_cistern(build_dir, "serve", "--allowed-origins", origin, "/absent", status=2)
    assert "--allowed-origins" in result.stderr and cause in result.stderr
