"""Runs `cistern serve` and watches it from outside: through its two ports and through /proc."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import psutil

from tests.e2e.choices import DEADLINE_SECONDS, Choice, Prompt
from tests.e2e.credentials import ANONYMOUS, Credentials

# gpu-check uses this file where there is no gRPC.
if TYPE_CHECKING:
    from tests.e2e.client import Client

BLOCK_SIZE = 16
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = DEADLINE_SECONDS) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    pause = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value


def proc_number(pid: int, file: str, name: str) -> int:
    """The number on the line `name:` of /proc/PID/`file`."""
    match = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)
    assert match, f"process {pid} has no {name}"
    return int(match[1])


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def children_named(part: str, pid: int) -> list[psutil.Process]:
    """The descendants of a process that have `part` in their program's name."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if part in child.name():
                found.append(child)
    return found


def workers_of(pid: int) -> list[psutil.Process]:
    return children_named("worker", pid)


def is_idle(status: Mapping[str, Any]) -> bool:
    """Whether no process holds a sequence, a block, request memory or a request's grammar."""
    return not any(
        [
            *status["requests"].values(),
            status["blocks"]["in_use"],
            status["blocks"]["releasing"],
            status["request_memory"]["used"],
            status["grammars"]["requests"],
            status["grammars"]["matchers"],
            *(worker["sequences"] or worker["blocks_held"] for worker in status["workers"]),
        ]
    )


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def events(self) -> list[Any]:
        """The parsed server-sent events, which must end with [DONE]."""
        *events, last = (line[6:] for line in self.body.splitlines() if line.startswith(b"data: "))
        assert last == b"[DONE]"
        return [json.loads(event) for event in events]


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: bytes | None,
    headers: Mapping[str, str],
) -> HttpReply:
    with closing(connection):
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return HttpReply(reply.status, reply.headers, reply.read())


class Metrics:
    """One scrape. `metrics("kv_blocks", state="free")` sums the series that match."""

    def __init__(self, text: str, prefix: str = "cistern_") -> None:
        self.text = text
        self._prefix = prefix
        self.samples = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^([\w:]+)(\{.*\})? (\S+)$", text, re.M)
        ]

    def __call__(self, name: str, /, **labels: str) -> float:
        values = [
            value
            for found, found_labels, value in self.samples
            if found == self._prefix + name and labels.items() <= found_labels.items()
        ]
        assert values, f"no series {self._prefix}{name}{labels or ''}"
        return sum(values)


def suspend(pid: int) -> None:
    """Sends SIGSTOP and waits for it to act: until one thread has taken it, the others run on."""
    process = psutil.Process(pid)
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the process to stop")


@contextmanager
def _suspended(processes: list[psutil.Process]) -> Iterator[None]:
    try:
        for process in processes:
            suspend(process.pid)
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # The test has killed it.
                process.resume()


class Server:
    """`with Server(build_dir, model, "--max-num-seqs", 4) as server:` serves on free ports.

    Unless the flags say otherwise it uses the CPU, and does not wait for a drain. Its own clients
    show `credentials`. `launcher` is a command that execs the rest of its arguments. Leaving the
    block stops it, and fails unless it exits with `expected_exit` and takes its workers along.
    After any failure the end of its log goes to stderr.
    """

    running: ClassVar[list["Server"]] = []

    grpc_address: str  # HOST:PORT
    http_url: str  # http://HOST:PORT
    http_address: tuple[str, int]
    client: "Client"

    def __init__(
        self,
        build_dir: Path,
        model: Path,
        *flags: object,
        env: Mapping[str, str] | None = None,
        credentials: Credentials = ANONYMOUS,
        own_group: bool = False,
        launcher: Sequence[str] = (),
    ) -> None:
        self.binary = build_dir / "bin" / "cistern"
        self.model = model
        self.flags = [str(flag) for flag in flags]
        if "--device" not in self.flags:
            self.flags += ["--device", "cpu"]
        self.expected_exit = 0
        self.credentials = credentials
        self._env = env
        self._own_group = own_group
        self._launcher = launcher
        self._workers: list[psutil.Process] = []

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="cistern-test-")
        self._stdout = Path(self._folder.name, "stdout")
        self._stderr = Path(self._folder.name, "stderr")
        command = [*self._launcher, str(self.binary), "serve", str(self.model), *self.flags]
        for flag in {"--grpc-port", "--http-port", "--drain-timeout"}.difference(self.flags):
            command += [flag, "0"]
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=self._env,
                start_new_session=self._own_group,
            )
        try:
            self.grpc_address = self._announced("gRPC")
            self.http_url = self._announced("HTTP")
            host, port = self.http_url.partition("://")[2].rsplit(":", 1)
            self.http_address = (host, int(port))
            self._workers = self.workers()
            self.client = self._open_client()
        except BaseException:
            self._clean_up(failed=True)
            raise
        Server.running.append(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        Server.running.remove(self)
        failed = True
        try:
            self.client.close()
            if error_type is None:
                self.stop()
                failed = False
        finally:
            self._clean_up(failed)

    def stop(self) -> None:
        """Sends SIGTERM, unless the server has already exited, and checks how it ends."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._workers += self.workers()  # Those that were restarted.
                self._workers += self.grammar_processes()
        self.process.terminate()
        status = self.process.wait(DEADLINE_SECONDS)
        assert status == self.expected_exit, f"the server exited with {status}"
        wait_for(lambda: not any(map(is_alive, self._workers)), "the workers to exit")

    def output(self) -> str:
        return self._stdout.read_text(errors="replace")

    def log(self) -> str:
        return self._stderr.read_text(errors="replace")

    def log_tail(self) -> str:
        return "\n".join(self.log().splitlines()[-20:])

    def connect(self, timeout: float = DEADLINE_SECONDS) -> http.client.HTTPConnection:
        if tls := self.credentials.tls:
            return http.client.HTTPSConnection(*self.http_address, timeout=timeout, context=tls)
        return http.client.HTTPConnection(*self.http_address, timeout=timeout)

    def get(self, path: str) -> HttpReply:
        return _exchange(self.connect(), "GET", path, None, self.credentials.headers)

    def post(
        self,
        path: str,
        body: object = b"",
        headers: Mapping[str, str] | None = None,
        timeout: float = DEADLINE_SECONDS,
    ) -> HttpReply:
        """Sends bytes as they are, and anything else as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {
            "Content-Type": "application/json",
            **self.credentials.headers,
            **(headers or {}),
        }
        return _exchange(self.connect(timeout), "POST", path, data, headers)

    def status(self) -> Any:
        reply = self.get("/status")
        assert reply.status == 200, reply.body
        return reply.json()

    def metrics(self, prefix: str = "cistern_") -> Metrics:
        return Metrics(self.get("/metrics").body.decode(), prefix)

    def wait_for_status(self, condition: Callable[[Any], object]) -> Any:
        """Returns the first status that meets `condition`."""
        status = None

        def met() -> object:
            nonlocal status
            status = self.status()
            return condition(status)

        try:
            wait_for(met, "a status")
        except AssertionError as error:
            error.add_note(f"the last was {status}")
            raise
        return status

    def wait_for_epoch(self, after: int, state: str = "serving") -> Any:
        """Waits until a later epoch's workers are up. Returns the status."""

        def begun() -> Any:
            reply = self.get("/status")  # It fails while a worker is frozen.
            status = reply.json() if reply.status == 200 else None
            is_up = status and status["epoch"] > after and status["workers"]
            return status if status and is_up and status["state"] == state else None

        return wait_for(begun, f"an epoch after {after}")

    def wait_for_requests(self, count: int) -> None:
        """Waits until exactly so many are running or waiting. This works while `frozen`."""

        def reached() -> bool:
            metrics = self.metrics()
            return metrics("num_requests_running") + metrics("num_requests_waiting") == count

        wait_for(reached, f"{count} requests")

    def frozen(self) -> AbstractContextManager[None]:
        """Suspends the workers, so that requests pile up. The status cannot be read meanwhile."""
        self._workers = self.workers()
        return _suspended(self._workers)

    def unresponsive(self) -> AbstractContextManager[None]:
        """Suspends the scheduler, so that nothing is answered."""
        return _suspended([psutil.Process(self.process.pid)])

    @contextmanager
    def queued(self, requests: Iterable[tuple[Prompt, Mapping[str, Any]]]) -> Iterator[list[Any]]:
        """Queues all of them, in order, and yields their calls. No step completes in the block."""
        calls = []
        self.wait_until_idle()
        with self.frozen():
            for prompt, fields in requests:
                calls.append(self.client.start(prompt, **fields))
                self.wait_for_requests(len(calls))
            yield calls

    def run_together(
        self, requests: Iterable[tuple[Prompt, Mapping[str, Any]]]
    ) -> list[list[Choice]]:
        """Queues all of them, in order, before any step completes. Returns each one's choices."""
        from tests.e2e.client import collect

        with self.queued(requests) as calls:
            pass
        with ThreadPoolExecutor(len(calls)) as readers:
            return list(readers.map(collect, calls))

    def wait_until_paused(self, num_running: int) -> Any:
        """Waits until so many requests are running, yet none causes a step. Returns the status."""
        seen = []

        def paused(status: Any) -> bool:
            seen.append((status["requests"]["running"], status["steps"]))
            # Steps also stand still while a worker has yet to begin the first of them.
            begun = all(worker["sequences"] >= num_running for worker in status["workers"])
            return begun and seen[-5:] == [(num_running, status["steps"])] * 5

        return self.wait_for_status(paused)

    def wait_until_idle(self) -> Any:
        """Waits, without causing a step, until nothing is held. Returns the status."""
        status = self.wait_for_status(is_idle)
        blocks = status["blocks"]
        assert blocks["free"] + blocks["cached"] == blocks["total"], status
        assert status["workers"], status
        return status

    def wait_until_clean(self) -> None:
        """Waits until idle, then runs the longest request that the server takes.

        That request needs every block when the pool is no larger than the context.
        """
        steps = self.wait_until_idle()["steps"]
        assert self.status()["steps"] == steps, "the server steps without a request"
        tokens = [0] * (self.plan["max_model_len"] - 1)
        choice = self.client.generate(tokens, max_tokens=1, cache_salt=uuid.uuid4().hex)
        assert len(choice.tokens) == 1
        self.wait_until_idle()

    @cached_property
    def plan(self) -> Any:
        """What `cistern plan --json` says for this model and these flags."""
        flags, keep = [], True
        for word in self.flags:
            if word.startswith("--"):
                keep = word not in _FLAGS_OF_SERVE_ALONE
            if keep:
                flags.append(word)
        if "--tls-cert" in self.flags:
            flags.append("--tls")
        command = [str(self.binary), "plan", str(self.model), "--json", *flags]
        return json.loads(subprocess.check_output(command, env=self._env))

    def workers(self) -> list[psutil.Process]:
        return workers_of(self.process.pid)

    def grammar_processes(self) -> list[psutil.Process]:
        """One, unless the plan has none or it is being replaced."""
        return children_named("cistern-grammar", self.process.pid)

    def memory_by_process(self, name: str) -> list[int]:
        """Bytes of VmRSS or VmHWM: the scheduler's, each worker's, then any grammar process's."""
        children = [*self.workers(), *self.grammar_processes()]
        pids = [self.process.pid, *(child.pid for child in children)]
        return [proc_number(pid, "status", name) * KIB for pid in pids]

    def rss_bytes(self) -> int:
        return sum(self.memory_by_process("VmRSS"))

    def peak_rss_bytes(self) -> int:
        return sum(self.memory_by_process("VmHWM"))

    def assert_within_plan(self) -> None:
        peaks, planned = self.memory_by_process("VmHWM"), self.plan["host"]["total"]
        assert sum(peaks) <= planned, f"peaks of {peaks} bytes exceed the plan, {self.plan}"

    def _open_client(self) -> Any:
        from tests.e2e.client import Client

        return Client(self.grpc_address, credentials=self.credentials)

    def _announced(self, label: str) -> str:
        def printed() -> re.Match[str] | None:
            assert self.process.poll() is None, f"the server exited with {self.process.returncode}"
            return re.search(rf"^ *{label} +(\S+:\d+)\n", self.output(), re.M)

        return wait_for(printed, f"the {label} address")[1].replace("0.0.0.0", "127.0.0.1")

    def _clean_up(self, failed: bool) -> None:
        self.process.kill()
        self.process.wait()
        for worker in filter(is_alive, self._workers):
            with suppress(psutil.NoSuchProcess):  # It is dying with the scheduler.
                worker.kill()
        if failed:
            print(f"The log of cistern serve {self.flags}:\n{self.log_tail()}", file=sys.stderr)
        self._folder.cleanup()


_FLAGS_OF_SERVE_ALONE = {
    "--admin-key-file",
    "--allow-special-tokens-in-chat",
    "--allowed-origins",
    "--api-key-file",
    "--chat-template",
    "--drain-timeout",
    "--grpc-port",
    "--host",
    "--http-port",
    "--ignore-unknown-fields",
    "--log-format",
    "--metrics-prefix",
    "--reasoning-parser",
    "--recovery-timeout",
    "--served-model-name",
    "--stall-timeout",
    "--step-timeout",
    "--tool-call-parser",
    "--stop-with-pid",
    "--tls-cert",
    "--tls-client-ca",
    "--tls-key",
    "--worker-tls-ca",
    "--worker-tls-cert",
    "--worker-tls-key",
    "--worker-token-file",
}
