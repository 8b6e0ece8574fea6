"""`cistern bench`, against Cistern and against a mock of other servers' ways."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.commands import run_cistern


@pytest.fixture
def bench(build_dir):
    def run(url, *flags, status=0, **env):
        words = ["bench", "--base-url", url, *flags]
        return run_cistern(build_dir, *words, status=status, env=os.environ | env)

    return run


def event(**choice):
    return "data:" + json.dumps({"choices": [choice]}) + "\r\n\r\n"


class Mock(ThreadingHTTPServer):
    """Streams `reply` a byte at a time, without usage. It answers in groups of `barrier`'s size."""

    request_queue_size = 128
    status = 200
    reply = ": ping\n\n" + event(delta={"role": "assistant"}) + event(delta={"content": "é"}) * 3
    reply += event(delta={}, finish_reason="stop") + "data: [DONE]\n\n"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/"
        self.requests, self.open, self.most_open = [], set(), 0
        self.barrier = threading.Barrier(1)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.requests.append((self.path, self.headers["Authorization"], body))
        mock.open.add(self)
        mock.most_open = max(mock.most_open, len(mock.open))
        mock.barrier.wait(DEADLINE_SECONDS)
        mock.open.remove(self)
        self.send_response(mock.status)
        self.end_headers()
        for byte in mock.reply.encode():
            self.wfile.write(bytes([byte]))

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


QUICK = ("--model", "m", "--num-warmups", 0, "--json")


@pytest.mark.parametrize("route", [(), ("--chat",)], ids=["completions", "chat"])
def test_its_counts_are_those_of_the_servers_metrics(bench, tiny_server, route):
    flags = ("--num-prompts", 20, "--input-len", "5-40", "--output-len", "2-30", "--num-warmups", 0)
    before = tiny_server.metrics()
    report = json.loads(bench(tiny_server.http_url, *route, *flags, "--json").stdout)
    after = tiny_server.metrics()
    assert (report["completed"], report["failed"]) == (20, 0)
    for key, name in (("input", "prompt_tokens_total"), ("output", "generation_tokens_total")):
        assert report[f"{key}_tokens"] == after(name) - before(name)
    assert report["output_throughput"] == report["output_tokens"] / report["duration_s"]
    assert 0 < report["ttft_ms"]["p50"] <= report["ttft_ms"]["p99"] <= report["e2e_ms"]["max"]
    assert "Time to first token" in bench(tiny_server.http_url, *route, *flags).stdout


def test_a_prompt_has_the_length_asked_for_in_a_real_tokenizer(bench, real_server):
    flags = ("--num-prompts", 1, "--input-len", 300, "--output-len", 2, "--seed", 1, "--json")
    report = json.loads(bench(real_server.http_url, *flags).stdout)
    assert (report["input_tokens"], report["output_tokens"]) == (300, 2)


def test_it_keeps_exactly_so_many_open_and_counts_events_where_there_is_no_usage(bench, mock):
    mock.barrier = threading.Barrier(4)
    flags = (*QUICK, "--chat", "--num-prompts", 12, "--max-concurrency", 4)
    result = bench(mock.url, *flags, CISTERN_API_KEY="k", http_proxy=mock.url)
    report = json.loads(result.stdout)
    assert mock.most_open == 4
    assert (report["input_tokens"], report["output_tokens"]) == (None, 36)
    assert {request[:2] for request in mock.requests} == {("/v1/chat/completions", "Bearer k")}


def test_poisson_arrivals_do_not_wait_for_replies_and_a_seed_fixes_the_prompts(bench, mock):
    flags = (*QUICK, "--num-prompts", 30, "--input-len", "8-9")

    def prompts(*more):
        mock.requests.clear()
        bench(mock.url, *flags, *more)
        return {body["prompt"] for _, _, body in mock.requests}

    fixed = prompts("--seed", 1)
    assert {len(prompt.split()) for prompt in fixed} == {8, 9}
    assert not prompts() & prompts()
    mock.barrier = threading.Barrier(30)
    assert prompts("--seed", 1, "--request-rate", 200) == fixed


@pytest.mark.parametrize(
    ("status", "reply", "cause"),
    [
        (429, '{"error": {"message": "busy"}}', "HTTP 429: busy"),
        (502, "<html>gateway</html>", "HTTP 502: <html>gateway"),
        (200, event(text="a"), "no event with a finish_reason"),
        (200, event(text="a") + 'data: {"error": "lost"}\n\n', "the stream failed: lost"),
        (200, "data: {oops\n\n", "not JSON"),
    ],
)
def test_a_failed_request_is_counted_apart_and_named(bench, mock, status, reply, cause):
    mock.status, mock.reply = status, reply
    result = bench(mock.url, *QUICK, "--num-prompts", 3, status=1)
    report = json.loads(result.stdout)
    assert (report["completed"], report["failed"], report["ttft_ms"]) == (0, 3, None)
    assert cause in result.stderr


@pytest.mark.parametrize(
    "flags", [("--input-len", "9-3"), ("--output-len", 0), ("--request-rate", "nan")], ids=str
)
def test_wrong_usage(bench, mock, flags):
    assert flags[0] in bench(mock.url, *flags, status=2).stderr
