"""Without keys: who counts as a direct local client, and what keeps certificates apart."""

import os
import socket
import subprocess
from dataclasses import replace

import grpc
import pytest

from tests.e2e.client import GREEDY, Client, collect
from tests.e2e.credentials import ADMIN_KEY, KEY_A, Credentials, certify
from tests.e2e.models import random_tokens
from tests.e2e.raw_http import COMPLETIONS, RawConnection, head, post
from tests.e2e.server import Server

SMALL = {"prompt": "a", "max_tokens": 1}
CONTROLS = ("/flush_cache", "/sleep", "/wake_up")
ADMIN_RPCS = [f"/cistern.v1.AdminService/{name}" for name in ("FlushCache", "Sleep", "Wake")]
FORWARDED = "X-Forwarded-For: 192.0.2.1"
WWW_DATA = 33


def status_of(server, request):
    with RawConnection(server, request) as connection:
        return connection.read().status


def with_header(header):
    return lambda request: request.replace(b"\r\n", f"\r\n{header}\r\n".encode(), 1)


PROXIES = {
    "X-Forwarded-For": with_header(FORWARDED),
    "X-Forwarded-Proto": with_header("X-Forwarded-Proto: https"),
    "Forwarded": with_header("Forwarded: for=192.0.2.1"),
    "X-Real-IP": with_header("X-Real-IP: 192.0.2.1"),
    "Via": with_header("Via: 1.1 Caddy"),
    "the client's Host": lambda request: request.replace(b"Host: test", b"Host: llm.example"),
    "HTTP/1.0": lambda request: request.replace(b"HTTP/1.1", b"HTTP/1.0"),
}


@pytest.mark.parametrize("sign", PROXIES)
def test_a_proxys_clients_can_generate_but_not_control(tiny_server, sign):
    relay = PROXIES[sign]
    assert [status_of(tiny_server, relay(head("POST", path))) for path in CONTROLS] == [403] * 3
    assert status_of(tiny_server, relay(post(COMPLETIONS, SMALL))) == 200
    for path in ("/v1/models", "/metrics", "/status"):
        assert status_of(tiny_server, relay(head("GET", path))) == 200


def code_of(client, path, metadata=()):
    return client.channel.unary_unary(path).future(b"", metadata=metadata).code()


@pytest.mark.parametrize(
    ("options", "metadata"),
    [({}, [("x-forwarded-for", "192.0.2.1")]), ({"grpc.default_authority": "llm.example"}, [])],
    ids=["a header", "the authority"],
)
def test_a_grpc_proxys_clients_can_generate_but_not_control(tiny_server, options, metadata):
    with Client(tiny_server.grpc_address, options) as client:
        codes = [code_of(client, path, metadata) for path in ADMIN_RPCS]
        assert codes == [grpc.StatusCode.PERMISSION_DENIED] * 3
        assert len(client.generate("a", max_tokens=1, **GREEDY).tokens) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open a socket as another user")
@pytest.mark.parametrize(("user", "status"), [(WWW_DATA, b"403"), (1000, b"200")])
def test_a_proxy_that_leaves_no_trace_is_known_by_its_account(tiny_server, user, status):
    with socket.socket() as connection, connection.makefile("rb") as reply:
        os.fchown(connection.fileno(), user, -1)
        connection.connect(tiny_server.http_address)
        connection.sendall(head("POST", "/flush_cache"))
        assert reply.readline().split()[1] == status


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a program as another user")
@pytest.mark.parametrize(("user", "allowed"), [(WWW_DATA, False), (1000, True)])
def test_the_account_counts_over_grpc_too(tiny_server, user, allowed):
    # By descriptor, as that user may be unable to enter the build's folder.
    with tiny_server.binary.open("rb") as binary:
        # With `user=`, subprocess would run gRPC's fork handlers, which can hang the child.
        command = ["setpriv", f"--reuid={user}", f"/proc/self/fd/{binary.fileno()}", "flush"]
        command += ["--server", tiny_server.grpc_address]
        result = subprocess.run(command, pass_fds=[binary.fileno()], capture_output=True, text=True)
    assert (result.returncode == 0, "account" in result.stderr) == (allowed, not allowed)


def test_an_ssh_tunnel_may_control(tiny_server):
    assert tiny_server.post("/flush_cache", headers={"Host": "localhost:9000"}).status == 200


def test_through_a_proxy_control_needs_an_admin_key(serve, secrets):
    for flags, key, status in [
        (secrets.key_flags[:2], KEY_A, 403),
        (secrets.key_flags, ADMIN_KEY, 200),
    ]:
        request = head("POST", "/flush_cache", FORWARDED, f"Authorization: Bearer {key}")
        assert status_of(serve(*flags, credentials=Credentials(key)), request) == status


@pytest.fixture(scope="module")
def mutual(build_dir, tiny_model_dir, secrets):
    flags = ("--kv-cache-tokens", 2048, "--threads", 1, *secrets.mutual_flags)
    with Server(build_dir, tiny_model_dir, *flags, credentials=secrets.certified) as server:
        yield server


@pytest.fixture(scope="module")
def other(secrets, tmp_path_factory):
    """Its certificate has the same name and authority as that of `secrets.certified`."""
    identity = certify(tmp_path_factory.mktemp("other"), "client", secrets.authority)
    return replace(secrets.certified, identity=identity)


def hits_over_http(server, credentials, prompt):
    request = post(COMPLETIONS, SMALL | {"prompt": prompt})
    with RawConnection(server, request, credentials=credentials) as connection:
        return connection.read().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def hits_over_grpc(server, credentials, prompt):
    with Client(server.grpc_address, credentials=credentials) as client:
        return client.generate(prompt, max_tokens=1).usage.cached_tokens


@pytest.mark.parametrize("seed", [0, 1], ids=["HTTP first", "gRPC first"])
def test_a_certificate_has_its_own_prefix_cache(mutual, secrets, other, seed):
    first, second = [hits_over_http, hits_over_grpc][:: -1 if seed else 1]
    prompt, own = random_tokens(70, seed), secrets.certified
    assert [first(mutual, each, prompt) for each in (own, own, other)] == [0, 64, 0]
    assert second(mutual, other, prompt) == 64, "a certificate is one tenant, whatever the way in"


def test_a_certificate_aborts_only_its_own_requests(mutual, other):
    body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "request_id": "same"}
    with Client(mutual.grpc_address, credentials=other) as client, RawConnection(mutual) as http:
        with mutual.frozen():
            call = client.start("a", max_tokens=5, request_id="same", **GREEDY)
            http.send(post(COMPLETIONS, body))
            mutual.wait_for_requests(2)
            assert mutual.client.abort("same") == 1
        assert collect(call)[0].finish_reason == "length"
        assert http.read().json()["choices"][0]["finish_reason"] == "abort"
