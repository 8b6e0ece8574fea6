"""Runs `cistern bench`, and learns its requests, so that every engine gets the same ones."""

import json
import subprocess
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from tests.bench.comparison.measures import Kind, Load
from tests.bench.comparison.models import Model

MODEL_ALIAS = "model"
TIMEOUT_SECONDS = 1800


class ComparisonError(Exception):
    """Something cannot be measured, or not fairly."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_token_seconds: float  # Meaningful for a single request.
    output_tokens: int


class Workload(ABC):
    """Requests that every engine gets."""

    def __init__(
        self, model: Model, kind: Kind, load: Load, prompts: list[list[int]], max_tokens: list[int]
    ) -> None:
        self.model, self.kind, self.load = model, kind, load
        self.prompts, self.max_tokens = prompts, max_tokens

    @abstractmethod
    def send_to(self, port: int) -> Timing: ...

    def figure(self, timing: Timing) -> float:
        """In the unit of the workload's kind."""
        expected = 0 if self.kind is Kind.SCORE else sum(self.max_tokens)
        if timing.output_tokens != expected:
            raise ComparisonError(f"{timing.output_tokens} tokens were generated, not {expected}")
        match self.kind:
            case Kind.DECODE:
                return (timing.output_tokens - 1) / (timing.seconds - timing.first_token_seconds)
            case Kind.THROUGHPUT | Kind.CHATS:
                return timing.output_tokens / timing.seconds
            case Kind.PREFILL | Kind.SCORE:
                return len(self.prompts[0]) / timing.first_token_seconds
            case Kind.START:
                return timing.seconds


class RandomWords(Workload):
    """The requests that `cistern bench` draws for a load and a seed."""

    def __init__(self, cistern: Path, model: Model, kind: Kind, load: Load, seed: int) -> None:
        self._command = [
            *(str(cistern), "bench", "--json", "--model", MODEL_ALIAS, "--num-warmups", "0"),
            *("--seed", str(seed), "--timeout", str(TIMEOUT_SECONDS)),
            *("--num-prompts", str(load.requests)),
            *("--input-len", "{}-{}".format(*load.prompt_tokens)),
            *("--output-len", "{}-{}".format(*load.output_tokens)),
        ]
        bodies = self._record()
        prompts = [model.tokenizer.encode(body["prompt"]).ids for body in bodies]
        super().__init__(model, kind, load, prompts, [body["max_tokens"] for body in bodies])

    def send_to(self, port: int) -> Timing:
        report = self._bench(port, self.load.streams)
        expected = sum(map(len, self.prompts))
        if report["input_tokens"] != expected or report["cached_tokens"] != 0:
            raise ComparisonError(f"{expected} prompt tokens should have been computed: {report}")
        return Timing(
            report["duration_s"], report["ttft_ms"]["mean"] / 1e3, report["output_tokens"]
        )

    def _bench(self, port: int, streams: int) -> Any:
        target = ["--base-url", f"http://127.0.0.1:{port}", "--max-concurrency", str(streams)]
        done = subprocess.run([*self._command, *target], capture_output=True, text=True)
        if done.returncode != 0:
            raise ComparisonError(f"cistern bench failed: {done.stderr.strip()}")
        return json.loads(done.stdout)

    def _record(self) -> list[Any]:
        bodies = []

        class Recorder(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(b'data: {"choices": [{"finish_reason": "length"}]}\n\n')

        with HTTPServer(("127.0.0.1", 0), Recorder) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                self._bench(server.server_port, streams=1)
            finally:
                server.shutdown()
        return bodies
