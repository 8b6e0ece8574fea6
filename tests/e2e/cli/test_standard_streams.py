"""What becomes of stdout, stderr or the terminal never stops a server or a job."""

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException

import psutil
import pytest

from tests.e2e.batch.jobs import Job, prompts
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import BULKY, SMALL_WINDOW, Client, collect
from tests.e2e.remote_worker import write_token
from tests.e2e.server import wait_for, workers_of

SMALL = ("--device", "cpu", "--threads", "1", "--kv-cache-tokens", "2048")


@pytest.fixture
def full_pipe():
    """The two ends of a pipe that has no room for another byte."""
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096))
    with open(reader, "rb") as read_end, open(writer, "wb") as write_end:
        yield read_end, write_end


@contextmanager
def running(*command, **streams):
    with subprocess.Popen([str(word) for word in command], **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def ports_of(process):
    assert process.poll() is None, f"it exited with {process.returncode}"
    sockets = psutil.Process(process.pid).net_connections()
    return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]


@pytest.fixture
def serve_into(build_dir, tiny_model_dir):
    """serve_into(stream) gives a server that writes only there, and a way to ask it for a token."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(port, request_id="any"):
        body = {"prompt": "a", "max_tokens": 1, "request_id": request_id}
        url = f"http://127.0.0.1:{port}/v1/completions"
        with opener.open(url, json.dumps(body).encode(), DEADLINE_SECONDS) as reply:
            return json.load(reply)["usage"]["completion_tokens"] == 1

    def http_port(process):
        for port in ports_of(process):
            with suppress(OSError, HTTPException):  # It is gRPC's, or the server is still starting.
                if complete(port):
                    return port
        return None

    with ExitStack() as stack:

        def start(stream, *flags, launcher=()):
            command = [*launcher, build_dir / "bin" / "cistern", "serve", tiny_model_dir, *SMALL]
            command += ["--grpc-port", 0, "--http-port", 0, *flags]
            process = stack.enter_context(running(*command, stdout=stream, stderr=stream))
            port = wait_for(lambda: http_port(process), "an answer")
            return process, lambda request_id="any": complete(port, request_id)

        yield start


def assert_stops(process, status=0):
    process.terminate()
    assert process.wait(DEADLINE_SECONDS) == status


def test_with_a_full_pipe_it_starts_serves_recovers_and_stops(serve_into, full_pipe):
    process, complete = serve_into(full_pipe[1])
    (worker,) = workers_of(process.pid)
    worker.kill()
    assert complete()
    assert_stops(process)


def test_sigterm_stops_it_when_only_stderr_is_full(build_dir, tiny_model_dir, full_pipe):
    command = [build_dir / "bin" / "cistern", "serve", tiny_model_dir, *SMALL]
    command += ["--grpc-port", 0, "--http-port", 0]
    with running(*command, stdout=subprocess.PIPE, stderr=full_pipe[1]) as process:
        assert any(line.startswith(b"Serving") for line in process.stdout)
        assert_stops(process)


def test_with_a_full_pipe_a_failure_still_exits(build_dir, tmp_path, full_pipe):
    with running(build_dir / "bin" / "cistern", "serve", tmp_path, stderr=full_pipe[1]) as process:
        assert process.wait(DEADLINE_SECONDS) == 1


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_comes_back_gets_the_newest_lines_whole(serve_into, full_pipe, blocking):
    read_end, write_end = full_pipe
    os.set_blocking(write_end.fileno(), blocking)
    _, complete = serve_into(write_end)
    count = 2100 if blocking else 10
    assert all(complete(f"r{index}") for index in range(count))

    log = b""
    while f"request_id=r{count - 1} ".encode() not in log:
        assert select.select([read_end], [], [], DEADLINE_SECONDS)[0], "the last line never came"
        log += read_end.read1()
    logged = re.findall(rb"request ended request_id=r(\d+) .* seconds=\S+\n", log)
    assert list(map(int, logged)) == list(range(count))[-2048:]


def test_a_log_file_at_its_size_limit_stops_nothing(serve_into, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        process, complete = serve_into(log, launcher=["prlimit", "--fsize=100"])
    assert complete()
    assert_stops(process)


@pytest.mark.parametrize("reader", ["stopped", "gone"])
def test_a_remote_worker_needs_no_reader(build_dir, serve, tmp_path, full_pipe, reader):
    read_end, write_end = full_pipe
    if reader == "gone":
        read_end.close()
    token = write_token(tmp_path)
    command = [build_dir / "bin" / "cistern-worker", "--listen", "127.0.0.1:0"]
    with running(*command, "--token-file", token, stdout=write_end, stderr=write_end) as worker:
        (port,) = wait_for(lambda: ports_of(worker), "the worker's port")
        server = serve("--workers", f"127.0.0.1:{port}", "--worker-token-file", token)
        assert len(server.client.generate("a", max_tokens=1).tokens) == 1
        server.stop()
        assert_stops(worker)


def test_sighup_changes_nothing_for_a_server(serve):
    server = serve(own_group=True)
    with Client(server.grpc_address, SMALL_WINDOW) as client:
        call = client.start("a", **BULKY)
        server.wait_for_requests(1)
        os.killpg(server.process.pid, signal.SIGHUP)
        (choice,) = collect(call)
    assert len(choice.tokens) == BULKY["max_tokens"]
    assert server.status()["state"] == "serving"


@pytest.fixture
def job(build_dir, tiny_server, tmp_path):
    where = ["--server", tiny_server.grpc_address]
    job = Job(build_dir / "bin" / "cistern", where, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    job.write(prompts(5, max_tokens=1))
    return job


def test_a_job_finishes_with_stderr_full(job, full_pipe):
    with job.started(stderr=full_pipe[1]) as process:
        assert process.wait(DEADLINE_SECONDS) == 0
    assert len(job.rows()) == 5


@pytest.mark.parametrize("launcher", [[], ["nohup"]], ids=["plain", "nohup"])
def test_sighup_stops_a_job_cleanly_unless_under_nohup(job, tiny_server, launcher):
    tiny_server.wait_until_idle()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ExitStack() as stack:
        with tiny_server.frozen():
            process = stack.enter_context(running(*launcher, *job.command(), **streams))
            tiny_server.wait_for_requests(5)
            process.send_signal(signal.SIGHUP)
            if not launcher:
                assert process.wait(DEADLINE_SECONDS) == 1
                assert b"run the same command again" in process.stderr.read()
        if launcher:
            assert process.wait(DEADLINE_SECONDS) == 0
        else:
            job.run()
    assert len(job.rows()) == 5
