"""The engines that are Python libraries. They are given token ids, and pay for no HTTP or text.

A driver, `python -m DRIVER FOLDER SETTING THREADS`, answers each line of JSON with a Timing's
fields. Loading is slow, so it is kept, but suspended while anything else is timed.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tests.bench.comparison.engine import THREADS, Engine, convert, log_tail
from tests.bench.comparison.measures import Kind, Load
from tests.bench.comparison.models import Model, made_once
from tests.bench.comparison.workload import ComparisonError, Timing, Workload

_NO_TELEMETRY = {"CI": "true"}  # OpenVINO's tools report their use unless this is set.


class _Driver:
    def __init__(self, command: Sequence[object]) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **_NO_TELEMETRY},
        )

    def time(self, work: Workload) -> Timing:
        assert self._process.stdin and self._process.stdout
        job = {
            "prompts": work.prompts,
            "max_tokens": work.max_tokens,
            "streams": work.load.streams,
            "score": work.kind is Kind.SCORE,
        }
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("{"):
                self._process.send_signal(signal.SIGSTOP)
                return Timing(**json.loads(line))
            print(line, end="", file=sys.stderr)  # The library's own.
        status = self._process.wait()
        self._log.seek(0)
        log = log_tail(self._log.read())
        raise ComparisonError(f"{self._process.args!r} ended with status {status}:\n{log}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


class _Library(Engine):
    def __init__(self, python: Path, driver: str, packages: Sequence[str]) -> None:
        self._python = python
        self._module = f"{__package__}.{driver}"
        self._packages = packages
        self._drivers: dict[tuple[str, str], _Driver] = {}

    @abstractmethod
    def _folder(self, model: Model, setting: str) -> Path: ...

    def version(self, model: Model) -> str:
        def of(package: str) -> str:
            code = f"import importlib.metadata as m; print(m.version({package!r}))"
            done = subprocess.run([self._python, "-c", code], capture_output=True, text=True)
            if done.returncode != 0:
                raise ComparisonError(f"{package} is not installed for {self._python}")
            return f"{package} {done.stdout.strip()}"

        return ", ".join(map(of, self._packages))

    def time(self, setting: str, warm_up: Workload, work: Workload) -> Timing:
        key = work.model.name, setting
        if key not in self._drivers:
            folder = self._folder(work.model, setting)
            command = [self._python, "-m", self._module, folder, setting, THREADS]
            self._drivers[key] = _Driver(command)
        self._drivers[key].time(warm_up)
        return self._drivers[key].time(work)

    def release(self) -> None:
        while self._drivers:
            self._drivers.popitem()[1].close()


class Transformers(_Library):
    def __init__(self) -> None:
        super().__init__(Path(sys.executable), "drive_transformers", ["transformers", "torch"])

    def settings(self, model: Model, load: Load) -> list[str]:
        # Without 16-bit multiply-adds in the CPU, PyTorch is often faster with wider weights.
        return ["float32", "bfloat16"]

    def _folder(self, model: Model, setting: str) -> Path:
        return model.folder


class OpenVino(_Library):
    def __init__(self, python: Path, work_dir: Path) -> None:
        super().__init__(python, "drive_openvino", ["openvino-genai"])
        self._work_dir = work_dir

    def settings(self, model: Model, load: Load) -> list[str]:
        modes = ["paged"] if load.streams > 1 else ["paged", "stateful"]
        choices = itertools.product(
            ["int8"] if model.gguf else ["f16", "bf16"], ("f16 KV", "bf16 KV"), modes
        )
        return [", ".join(parts) for parts in choices]

    def _folder(self, model: Model, setting: str) -> Path:
        weights = setting.partition(", ")[0]
        command = [
            *(self._python.with_name("optimum-cli"), "export", "openvino", "--model", model.folder),
            *("--task", "text-generation-with-past"),
            # Without the flag, a model of under a billion weights keeps its checkpoint's type.
            *(("--weight-format", "fp16") if weights == "f16" else ()),
            *(("--weight-format", "int8") if weights == "int8" else ()),
        ]
        return made_once(
            self._work_dir / f"{model.plain_name}-openvino-{weights}",
            lambda partial: convert([*command, partial], _NO_TELEMETRY),
        )
