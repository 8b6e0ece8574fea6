"""The engines that are servers. Each run gets a new process, sized for its load."""

import hashlib
import http.client
import itertools
import json
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench.comparison.engine import THREADS, Engine, convert, log_tail
from tests.bench.comparison.measures import Kind, Load
from tests.bench.comparison.models import Model, made_once
from tests.bench.comparison.workload import (
    MODEL_ALIAS,
    TIMEOUT_SECONDS,
    ComparisonError,
    Timing,
    Workload,
)

_START_CONTEXT = 8192
_START_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Running:
    port: int
    first_token_seconds: float  # From the start of the process.
    log: str  # Until then.


def complete(port: int, **fields: object) -> Any:
    """The reply, or None if the server is not ready."""
    body = json.dumps({"model": MODEL_ALIAS, "temperature": 0, "ignore_eos": True, **fields})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    with closing(connection), suppress(ConnectionError):
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status == 200:
            return json.load(reply)
        if reply.status != 503:
            raise ComparisonError(f"HTTP {reply.status}: {reply.read().decode(errors='replace')}")
    return None


def _score(port: int, prompt: list[int]) -> Timing:
    began = time.perf_counter()
    reply = complete(port, prompt=prompt, max_tokens=0, echo=True, logprobs=0)
    seconds = time.perf_counter() - began
    if not reply or len(reply["choices"][0]["logprobs"]["token_logprobs"]) != len(prompt):
        raise ComparisonError("the prompt was not scored")
    return Timing(seconds, seconds, 0)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class ServerEngine(Engine):
    @abstractmethod
    def _command(
        self, model: Model, setting: str, streams: int, context: int, port: int
    ) -> list[object]:
        """Serves `streams` requests at once, of `context` tokens each, with no prefix cache."""

    def time(self, setting: str, warm_up: Workload, work: Workload) -> Timing:
        if work.kind is Kind.START:
            for _ in range(2):  # The first start brings the files into the page cache.
                with self.serving(work.model, setting, 1, _START_CONTEXT, work.prompts[0]) as up:
                    pass
            return Timing(up.first_token_seconds, up.first_token_seconds, 1)
        context = (work.load.context // 256 + 1) * 256
        with self.serving(work.model, setting, work.load.streams, context) as up:
            if work.kind is Kind.SCORE:
                _score(up.port, warm_up.prompts[0])
                return _score(up.port, work.prompts[0])
            warm_up.send_to(up.port)
            return work.send_to(up.port)

    @contextmanager
    def serving(
        self,
        model: Model,
        setting: str,
        streams: int,
        context: int,
        first_prompt: Sequence[int] = (100,),
        flags: Sequence[str] = (),
    ) -> Iterator[Running]:
        port = _free_port()
        command = [*map(str, self._command(model, setting, streams, context, port)), *flags]
        with tempfile.NamedTemporaryFile() as output:

            def log() -> str:
                return Path(output.name).read_text(errors="replace")

            began = time.perf_counter()
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            try:
                while not complete(port, prompt=first_prompt, max_tokens=1):
                    is_late = time.perf_counter() - began > _START_TIMEOUT_SECONDS
                    if is_late or process.poll() is not None:
                        raise ComparisonError("the server did not start")
                    time.sleep(_POLL_SECONDS)
                yield Running(port, time.perf_counter() - began, log())
            except ComparisonError as error:
                raise ComparisonError(f"{error}\n{' '.join(command)}\n{log_tail(log())}") from None
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                process.kill()
                process.wait()


class Cistern(ServerEngine):
    def __init__(self, binary: Path) -> None:
        self._binary = binary

    def version(self, model: Model) -> str:
        programs = self._binary, self._binary.with_name("cistern-worker")
        return "build " + hashlib.sha256(b"".join(map(Path.read_bytes, programs))).hexdigest()[:8]

    def settings(self, model: Model, load: Load) -> list[str]:
        return ["auto"]

    def _command(
        self, model: Model, setting: str, streams: int, context: int, port: int
    ) -> list[object]:
        return [
            *(
                self._binary,
                "serve",
                model.gguf or model.folder,
                "--served-model-name",
                MODEL_ALIAS,
            ),
            *("--http-port", port, "--grpc-port", 0, "--device", "cpu", "--threads", THREADS),
            *("--max-model-len", context, "--kv-cache-tokens", streams * context),
            "--no-prefix-cache",
        ]


class LlamaCpp(ServerEngine):
    def __init__(
        self, binary: Path, converter: Path | None, flags: Sequence[str], work_dir: Path
    ) -> None:
        self._binary = binary
        self._converter = converter
        self._flags = flags
        self._work_dir = work_dir

    def version(self, model: Model) -> str:
        with self.serving(
            model, "as stored" if model.gguf else "F16", 1, 256, flags=["--verbosity", "4"]
        ) as up:
            features = re.findall(r"(\w+) = 1\b", "".join(re.findall("system_info.*", up.log)))
        if platform.machine() == "x86_64" and "AVX2" not in features:
            raise ComparisonError(f"{self._binary} was built without AVX2: it has {features}")
        banner = subprocess.check_output(
            [self._binary, "--version"], stderr=subprocess.STDOUT, text=True
        )
        number = "".join(re.findall(r"version: (.*)", banner))
        return " ".join([f"{number} with", *features, *self._flags])

    def settings(self, model: Model, load: Load) -> list[str]:
        caches = ["", ", unified KV"] if load.streams > 1 else [""]
        choices = itertools.product(
            ["as stored"] if model.gguf else ["F16", "BF16"], ("", ", flash attention"), caches
        )
        return ["".join(parts) for parts in choices]

    def _command(
        self, model: Model, setting: str, streams: int, context: int, port: int
    ) -> list[object]:
        weights, *options = setting.split(", ")
        return [
            *(
                self._binary,
                "--model",
                model.gguf or self._gguf(model, weights.lower()),
                "--alias",
                MODEL_ALIAS,
            ),
            *("--host", "127.0.0.1", "--port", port, "--threads", THREADS),
            *("--flash-attn", "on" if "flash attention" in options else "off"),
            *("--parallel", streams, "--ctx-size", streams * context),
            "--kv-unified" if "unified KV" in options else "--no-kv-unified",
            # Saving prompts that never come again would only cost it time.
            *("--no-cache-prompt", "--cache-ram", 0),
            # These would only delay its first token. Other measures warm it up themselves.
            *("--no-warmup", "--fit", "off"),
            *self._flags,
        ]

    def quantize(self, model: Model) -> None:
        """Makes the model's GGUF file, with the llama-quantize that is beside the server."""
        assert model.gguf
        program, gguf_type = self._binary.with_name("llama-quantize"), model.name.split("-")[-1]
        made_once(
            model.gguf,
            lambda partial: convert([program, self._gguf(model, "bf16"), partial, gguf_type]),
        )

    def _gguf(self, model: Model, weights: str) -> Path:
        path = self._work_dir / f"{model.plain_name}-{weights}.gguf"
        if not path.exists() and not self._converter:
            raise ComparisonError(f"{path} is missing: put it there, or give --llama-converter")
        command = [sys.executable, self._converter, model.folder, "--outtype", weights]
        return made_once(path, lambda partial: convert([*command, "--outfile", partial]))
