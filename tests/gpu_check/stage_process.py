"""How a stage is run: in a process of its own, against a deadline."""

import faulthandler
import multiprocessing
import os
import pkgutil
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tests.gpu_check.machine import Machine
from tests.gpu_check.results import Check, Outcome, Unavailable, check_for, tail
from tests.gpu_check.stages import Stage

_NEEDED_PACKAGES = ("numpy", "psutil", "torch")


class StageProcess:
    """Imports the stage's code at once, and then waits for `run`.

    Importing PyTorch and transformers can take half a minute, which so passes during other stages.
    """

    def __init__(self, stage: Stage, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._log = log
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_stage_main, args=(stage, log, far_end))
        log.touch()
        self._process.start()
        far_end.close()

    def run(self, machine: Machine, seconds: float) -> Iterator[Check]:
        """Its checks as they come. If any fails, the last has the ends of the stage's logs."""
        failed = False
        try:
            for check in self._receive(machine, seconds):
                failed |= check.outcome == Outcome.FAILED
                yield check
        finally:
            self.close()
        if failed and (logs := self._log_tails(machine.scratch)):
            yield Check("logs", Outcome.FAILED, note=logs)

    def close(self) -> None:
        """Leaves no process of the stage's."""
        if self._connection.closed:
            return
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive(self, machine: Machine, seconds: float) -> Iterator[Check]:
        deadline = time.monotonic() + seconds
        try:
            self._connection.send(machine)
            while self._connection.poll(max(0, deadline - time.monotonic())):
                if (check := self._connection.recv()) is None:
                    return
                yield check
        except (EOFError, ConnectionError):
            self._process.join()
            note = f"the stage died with status {self._process.exitcode}"
            yield Check("error", Outcome.FAILED, note=note)
        else:
            self._process.terminate()  # It logs where it was.
            self._process.join(5)
            yield Check("deadline", Outcome.FAILED, note=f"stopped after {seconds:.0f} seconds")

    def _log_tails(self, scratch: Path) -> str:
        """The stage's own, and those that its programs and servers left when they were killed."""
        paths = (self._log, *scratch.glob("*.log"), *scratch.glob("*/stderr"))
        tails = (tail(path.read_text(errors="replace")) for path in paths)
        return "\n\n".join(filter(None, tails))


def _stage_main(stage: Stage, log: Path, connection: Connection) -> None:
    _prepare_process(log)
    try:
        run = _load(stage)
    except Exception as error:
        connection.recv()
        connection.send(check_for("start", error))
    else:
        machine = connection.recv()
        for check in _checks(stage, run, machine):
            connection.send(check)
    connection.send(None)


def _prepare_process(log: Path) -> None:
    os.setsid()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Some containers make PyTorch's fp32 products in TF32, which would spoil the reference.
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The baseline compiles a few small kernels. A pool of compilers would take longer to start.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def _load(stage: Stage) -> Callable[..., Iterator[Check]]:
    try:
        return pkgutil.resolve_name(f"{__package__}.{stage.entry}")
    except ImportError as error:
        if error.name in _NEEDED_PACKAGES:
            raise Unavailable(f"this Python lacks {error.name}") from error
        raise


def _checks(stage: Stage, run: Callable[..., Iterator[Check]], machine: Machine) -> Iterator[Check]:
    tempfile.tempdir = str(machine.scratch)
    try:
        for program in stage.programs:
            if not (machine.build_dir / program).exists():
                raise Unavailable(f"{program} was not built, or not packed")
        yield from run(*stage.arguments, machine)
    except Exception as error:
        yield check_for("start" if isinstance(error, Unavailable) else "error", error)
    if machine.complaints:
        yield Check("warnings", Outcome.FAILED, note="\n".join(machine.complaints[:20]))
