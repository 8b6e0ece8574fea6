"""Keys, TLS and a draining server, from the client's side."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.credentials import ADMIN_KEY, KEY_A, Credentials, certify
from tests.e2e.ports import reserve_port
from tests.e2e.server import wait_for

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def test_keys_are_sent_with_the_calls_that_need_them(cistern, serve, secrets, monkeypatch):
    server = serve(*secrets.key_flags, credentials=Credentials(ADMIN_KEY))
    expected = server.client.generate("a", **GREEDY).tokens

    for options in ({}, {"api_key": "wrong"}):
        with pytest.raises(cistern.AuthenticationError):
            cistern.connect(server.grpc_address, **options)
    with pytest.raises(ValueError, match="one line of ASCII"):
        cistern.connect(server.grpc_address, api_key=secrets.api_keys.read_text())
    with cistern.connect(server.grpc_address, admin_key=ADMIN_KEY) as client:
        assert client.status()["state"] == "serving"

    monkeypatch.setenv("CISTERN_API_KEY", f"{KEY_A}\r\n")
    with cistern.connect(server.grpc_address) as client:
        assert client("a", **GREEDY)["token_ids"] == expected
        with pytest.raises(cistern.AuthenticationError):
            client.flush()
        client("a" * 100, **GREEDY)

    async def with_both_keys():
        async with cistern.aio.connect(server.grpc_address, admin_key=ADMIN_KEY) as client:
            # Each key has a cache of its own, so a hit shows which was sent.
            assert (await client("a" * 100, **GREEDY))["usage"]["cached_tokens"] > 0
            assert await client.flush() > 0

    asyncio.run(with_both_keys())


def test_tls_trusts_only_its_authority_and_the_servers_name(cistern, serve, secrets, tmp_path):
    named = certify(tmp_path, "named", secrets.authority, host="DNS:llm.test")
    address = serve("--tls-cert", named.certificate, "--tls-key", named.key).grpc_address
    saved_on_windows = tmp_path / "authority.pem"
    saved_on_windows.write_text(
        secrets.authority.certificate.read_text(), "utf-8-sig", newline="\r\n"
    )
    right = {"tls_ca": saved_on_windows, "tls_server_name": "llm.test"}
    with cistern.connect(address, **right) as client:
        assert len(client("a", **GREEDY)["token_ids"]) == 8
    for wrong in (
        {},
        right | {"tls_ca": None},
        right | {"tls_ca": secrets.stranger.certificate},
        right | {"tls_server_name": None},
    ):
        with pytest.raises(cistern.UnavailableError, match="no gRPC server answers"):
            cistern.connect(address, **wrong)
    with pytest.raises(ValueError, match="api-keys is not a PEM file"):
        cistern.connect(address, tls_ca=secrets.api_keys)


def test_asking_for_tls_never_falls_back_to_plain_text(cistern, server):
    with pytest.raises(cistern.UnavailableError):
        cistern.connect(server.grpc_address, tls=True)


def test_mutual_tls_needs_a_signed_certificate(cistern, serve, secrets):
    address = serve(*secrets.mutual_flags, credentials=secrets.certified).grpc_address

    def connect(**files):
        return cistern.connect(address, tls_ca=secrets.authority.certificate, **files)

    with connect(tls_cert=secrets.client.certificate, tls_key=secrets.client.key) as client:
        assert len(client("a", **GREEDY)["token_ids"]) == 8
    for files in ({}, {"tls_cert": secrets.stranger.certificate, "tls_key": secrets.stranger.key}):
        with pytest.raises(cistern.UnavailableError):
            connect(**files)
    with pytest.raises(ValueError, match="go together"):
        connect(tls_cert=secrets.client.certificate)


def test_a_draining_server_finishes_a_stream_and_its_successor_gets_the_rest(cistern, serve):
    port = reserve_port()
    first = serve("--grpc-port", port, "--drain-timeout", 300)
    expected = first.client.generate("a", **GREEDY).tokens
    first.wait_until_idle()
    with (
        cistern.connect(first.grpc_address, reconnect_timeout=3600) as client,
        ThreadPoolExecutor() as threads,
    ):
        with first.frozen():
            stream = client.stream("a", **GREEDY)
            first.wait_for_requests(1)
            first.process.terminate()
            wait_for(lambda: first.get("/ready").status == 503, "the drain")
            later = threads.submit(client, "a", **GREEDY)
        assert [token for chunk in stream for token in chunk["token_ids"]] == expected
        first.process.wait()
        assert not later.done()
        serve("--grpc-port", port)
        assert later.result()["token_ids"] == expected
