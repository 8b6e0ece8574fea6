"""TLS and mutual TLS, on both ports."""

import http.client
import json
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace

import grpc
import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import GREEDY, Client, error_of, pb
from tests.e2e.credentials import ADMIN_KEY, ANONYMOUS, Credentials, Identity, certify
from tests.e2e.endpoints import FORBIDDEN, LET_IN, NO_KEY, PROBES, knock_over_http, routes, walk
from tests.e2e.raw_http import BULKY_STREAM, COMPLETIONS, RawConnection, chunked, head, post
from tests.e2e.server import MIB, Server, wait_for

SIZES = ("--kv-cache-tokens", 2048, "--threads", 1)


@pytest.fixture(scope="module")
def server(build_dir, tiny_model_dir, secrets):
    flags = (*SIZES, *secrets.tls_flags)
    with Server(build_dir, tiny_model_dir, *flags, credentials=secrets.over_tls) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(build_dir, tiny_model_dir, secrets):
    """With keys as well."""
    flags = (*SIZES, *secrets.mutual_flags, *secrets.key_flags)
    credentials = replace(secrets.certified, key=ADMIN_KEY)
    with Server(build_dir, tiny_model_dir, *flags, credentials=credentials) as server:
        yield server


def grpc_code(server, credentials):
    with Client(server.grpc_address, credentials=credentials) as client:
        return error_of(client.start("a")).code()


def test_both_ports_answer_as_they_do_in_clear_text(server, tiny_server):
    assert server.http_url.startswith("https://")
    fields = {**GREEDY, "max_tokens": 50}
    assert server.client.generate("a", **fields) == tiny_server.client.generate("a", **fields)

    def stream(of):
        with RawConnection(of, post(COMPLETIONS, BULKY_STREAM), small_buffer=True) as connection:
            of.wait_until_paused(1)
            parts = [event["choices"][0] for event in connection.read().events()]
        return [logprob for part in parts for logprob in part["logprobs"]["token_logprobs"]]

    assert stream(server) == stream(tiny_server)


def test_the_largest_body_and_message_are_taken_and_a_larger_one_is_not(server):
    body = b'{"prompt": "a"}'.ljust(4 * MIB)
    framed = head("POST", "/tokenize", "Transfer-Encoding: chunked") + chunked(body, 50_000)
    with RawConnection(server, post("/tokenize", body)) as connection:
        assert connection.read().json()["tokens"] == [97]
        connection.send(framed)
        assert connection.read().json()["tokens"] == [97]
    assert server.post("/tokenize", body + b" ").status == 413

    def row(size):
        request = pb.RunBatchRowRequest(url=COMPLETIONS, body=body[: size - 22].decode())
        assert request.ByteSize() == size
        return server.client.inference.RunBatchRow(request)

    assert list(row(4 * MIB))[-1].usage.prompt_tokens == 1
    assert error_of(row(4 * MIB + 1)).code() == grpc.StatusCode.OUT_OF_RANGE


def test_requests_that_share_one_record_are_all_answered(server):
    with RawConnection(server, head("GET", "/health") * 300) as connection:
        assert [connection.read().status for _ in range(300)] == [200] * 300


def test_a_reply_that_ends_by_closing_is_not_taken_for_a_cut_one(server):
    request = post(COMPLETIONS, {**BULKY_STREAM, "max_tokens": 50}, version="1.0")
    with RawConnection(server, request) as connection:
        connection.socket.suppress_ragged_eofs = False
        assert connection.read().events()[-1]["choices"][0]["finish_reason"] == "length"


def test_a_client_that_leaves_cancels_its_request(server):
    with server.frozen():
        with RawConnection(server, post(COMPLETIONS, {"prompt": "a"})):
            server.wait_for_requests(1)
        server.wait_for_requests(0)
    server.wait_until_clean()


def test_clear_text_is_refused_and_leaves_no_line_in_the_log(serve, secrets):
    server = serve(*secrets.tls_flags, "--max-grpc-connections", 2, credentials=secrets.over_tls)
    for _ in range(3):
        assert grpc_code(server, ANONYMOUS) == grpc.StatusCode.UNAVAILABLE
    with pytest.raises((ConnectionError, http.client.BadStatusLine)):
        plain = http.client.HTTPConnection(*server.http_address)
        plain.request("GET", "/health")
        plain.getresponse()
    assert server.client.tokenize("a") == [97], "a failed handshake kept its place"
    server.stop()
    assert "andshake" not in server.log()


@pytest.mark.parametrize("version", ["1_1", "1_2", "1_3"])
def test_versions_from_1_2_on_are_spoken(server, version):
    for address in (server.grpc_address, "{}:{}".format(*server.http_address)):
        command = f"openssl s_client -connect {address} -tls{version} -cipher ALL@SECLEVEL=0"
        result = subprocess.run([*command.split(), "-alpn", "h2"], input=b"", capture_output=True)
        assert (b"Cipher is (NONE)" in result.stdout) == (version == "1_1"), result


def test_handshakes_that_stall_are_closed(serve, secrets):
    server = serve(*secrets.tls_flags, "--stall-timeout", 0.5, credentials=secrets.over_tls)
    host, port = server.grpc_address.split(":")
    with ExitStack() as stack:
        stalled = []
        for address in (server.http_address, (host, int(port))):
            for sent in (b"", b"\x16\x03\x01\x02\x00\x01"):
                stalled.append(stack.enter_context(socket.create_connection(address, 20)))
                stalled[-1].sendall(sent)
        for connection in stalled:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_mutual_tls_lets_only_probes_in_without_a_certificate(mutual, secrets):
    uncertified = replace(secrets.over_tls, key=ADMIN_KEY)
    outcomes = {route: knock_over_http(mutual, route, uncertified) for route in routes()}
    assert outcomes == {route: LET_IN if route in PROBES else FORBIDDEN for route in routes()}
    assert grpc_code(mutual, uncertified) == grpc.StatusCode.UNAVAILABLE


def test_a_certificate_does_not_stand_in_for_a_key(mutual, secrets):
    outcomes = walk(mutual, secrets.certified)
    assert outcomes == {name: LET_IN if name in PROBES else NO_KEY for name in outcomes}
    assert set(walk(mutual, mutual.credentials).values()) == {LET_IN}


def test_a_certificate_from_another_authority_fails_the_handshake(mutual, secrets):
    stranger = replace(mutual.credentials, identity=secrets.stranger)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        knock_over_http(mutual, "GET /v1/models", stranger)
    assert grpc_code(mutual, stranger) == grpc.StatusCode.UNAVAILABLE


def test_chains_may_be_long_and_share_a_file_with_the_key(serve, secrets, tmp_path):
    middle = certify(tmp_path, "middle", secrets.authority)
    leaf = certify(tmp_path, "leaf", middle)
    both = tmp_path / "both.pem"
    text = "".join(path.read_text() for path in (leaf.key, leaf.certificate, middle.certificate))
    both.write_text(text, newline="\r\n")
    root = secrets.authority.certificate
    flags = ("--tls-cert", both, "--tls-key", both, "--tls-client-ca", root)
    server = serve(*flags, credentials=Credentials(None, root, Identity(both, both)))
    assert server.client.tokenize("a") == server.post("/tokenize", {"prompt": "a"}).json()["tokens"]


def test_bad_files_stop_the_start_and_are_named(refusal, secrets, tmp_path):
    certificate, key = secrets.server.certificate, secrets.server.key
    cut, locked, old = tmp_path / "cut.pem", tmp_path / "locked.key", tmp_path / "old.pem"
    cut.write_text(certificate.read_text()[:200])
    for command in (
        f"pkey -in {key} -aes128 -passout pass:word -out {locked}",
        f"x509 -new -key {key} -subj /CN=old -days -1 -out {old}",
    ):
        subprocess.run(["openssl", *command.split()], check=True)
    for flag, path, cause in [
        ("--tls-cert", tmp_path / "none.pem", "No such file"),
        ("--tls-cert", key, "no certificate"),
        ("--tls-cert", cut, "damaged"),
        ("--tls-cert", old, "expired"),
        ("--tls-key", certificate, "no private key"),
        ("--tls-key", secrets.client.key, "is not the key"),
        ("--tls-key", locked, "encrypted"),
        ("--tls-client-ca", key, "no certificate"),
    ]:
        flags = {"--tls-cert": certificate, "--tls-key": key, flag: path}
        message = refusal(tmp_path / "absent", *(word for pair in flags.items() for word in pair))
        assert f"{path}: " in message and cause in message


def run(server, *arguments, address=None):
    command = [server.binary, "status", "--server", address or server.grpc_address, *arguments]
    env = {"CISTERN_API_KEY": ADMIN_KEY}
    result = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
    assert len(result.stderr.splitlines()) == result.returncode, result.stderr
    return result.stderr or result.stdout


def test_client_commands_connect_or_say_which_flag_is_missing(server, mutual, tiny_server, secrets):
    trusting = ("--tls-ca", secrets.authority.certificate)
    showing = ("--tls-cert", secrets.client.certificate, "--tls-key", secrets.client.key)
    assert "serving" in run(server, *trusting)
    assert "serving" in run(mutual, *trusting, *showing)
    assert "give --tls" in run(server)
    assert "--tls-ca signed" in run(server, "--tls")
    for _ in range(10):  # The server's alert races with the client's first write.
        assert "--tls-cert" in run(mutual, *trusting)
    assert "that it has TLS" in run(tiny_server, *trusting)
    by_name = server.grpc_address.replace("127.0.0.1", "localhost")
    assert "--tls-server-name" in run(server, *trusting, address=by_name)
    assert "serving" in run(server, *trusting, "--tls-server-name=127.0.0.1", address=by_name)


def test_a_batch_runs_on_a_server_with_keys_and_mutual_tls(mutual, secrets, tmp_path):
    rows, output = tmp_path / "rows.txt", tmp_path / "out.jsonl"
    rows.write_text("one\ntwo\n")
    command = [mutual.binary, "batch", "-i", rows, "-o", output, "--max-tokens", "2"]
    command += ["--temperature", "0"]
    command += ["--server", mutual.grpc_address, "--tls-ca", secrets.authority.certificate]
    command += ["--tls-cert", secrets.client.certificate, "--tls-key", secrets.client.key]
    refused = subprocess.run(command, env={}, capture_output=True, timeout=DEADLINE_SECONDS)
    assert refused.returncode == 1 and b"CISTERN_API_KEY" in refused.stderr
    subprocess.run([*command, "--api-key-file", secrets.api_keys], check=True)
    replies = [json.loads(line)["response"] for line in output.read_text().splitlines()]
    assert [reply["body"]["usage"]["completion_tokens"] for reply in replies] == [2, 2]


def test_a_drain_finishes_streams_over_tls(serve, secrets):
    server = serve(*secrets.tls_flags, "--drain-timeout", 600, credentials=secrets.over_tls)
    with RawConnection(server, post(COMPLETIONS, BULKY_STREAM), small_buffer=True) as stream:
        server.wait_until_paused(1)
        server.process.terminate()
        wait_for(lambda: server.get("/ready").status == 503, "the drain to begin")
        assert stream.read().events()[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(DEADLINE_SECONDS) == 0
