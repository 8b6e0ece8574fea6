"""Starts and stops the `cistern serve` behind a pipeline."""

import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import IO

from ._errors import StartupError
from ._options import FilePath

STOP_TIMEOUT_SECONDS = 5
LAST_LINES = 20

# A pipeline's server is on loopback, serves its owner, and logs in the form that is read here.
_RESERVED_FLAG = re.compile(r"host|tls_.*|.*_key_file|log_format|stop_with_pid")
_ANNOUNCEMENT = re.compile(r" *gRPC +(\S+:\d+)\n")
_LOG_LINE = re.compile(r"\d{4}-\S+Z (\w+) (.*)")

_logger = logging.getLogger("cistern.server")


class ServerProcess:
    """The server ends on `stop`, when this object is dropped, or when this process ends."""

    def __init__(
        self, model: FilePath | None, executable: FilePath, flags: Mapping[str, object]
    ) -> None:
        process = subprocess.Popen(
            _command(model, executable, flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C interrupts a call, and leaves the model loaded.
        )
        self.stop = weakref.finalize(self, _stop, process, os.getpid())
        self._output = _Output(process)

    @property
    def address(self) -> Future[str]:
        """Set once it serves. Fails with a StartupError if it exits before that."""
        return self._output.address

    @property
    def ending(self) -> str | None:
        """Once it has exited, how, with its last words."""
        return self._output.ending


def _command(
    model: FilePath | None, executable: FilePath, flags: Mapping[str, object]
) -> list[str]:
    program = shutil.which(os.path.expanduser(executable))
    if program is None:
        raise StartupError(
            f"cannot find the server's program, {os.fspath(executable)!r}: install Cistern on the "
            "PATH, or give its path as `executable`"
        )
    command = [program, "serve", f"--stop-with-pid={os.getpid()}"]
    for name, value in {"grpc_port": 0, "http_port": 0, **flags}.items():
        if _RESERVED_FLAG.fullmatch(name):
            raise TypeError(f"a pipeline takes no {name!r}: run `cistern serve`, and connect to it")
        flag = "--" + name.replace("_", "-")
        if value is True:
            command.append(flag)
        elif isinstance(value, list | tuple):
            command.append(f"{flag}={','.join(map(str, value))}")
        elif value is not None and value is not False:
            command.append(f"{flag}={value}")
    return command if model is None else [*command, os.path.expanduser(model)]


def _stop(process: subprocess.Popen[str], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A fork is exiting.
        return
    try:
        # The first signal lets other clients' requests finish, and the second does not.
        for _ in range(2):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_SECONDS)
    finally:
        process.kill()
        process.wait()


class _Output:
    """Reads both of a server's pipes to their ends, so that it never waits to write."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.address: Future[str] = Future()
        self.address.set_running_or_notify_cancel()  # Now a waiter cannot cancel it.
        self.ending: str | None = None
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        threading.Thread(target=self._watch, args=[process], name="cistern", daemon=True).start()

    def _watch(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout and process.stderr
        log = threading.Thread(target=self._relay, args=[process.stderr], name="cistern-log")
        log.start()
        with process.stdout as lines:
            for line in lines:
                if not self.address.done() and (match := _ANNOUNCEMENT.fullmatch(line)):
                    self.address.set_result(match[1])
        log.join()
        status = process.wait()
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        words = "\n".join(self._last_lines)
        self.ending = f"the server {how}:\n{words}" if words else f"the server {how}"
        if not self.address.done():
            self.address.set_exception(StartupError(self.ending))

    def _relay(self, lines: IO[str]) -> None:
        """Log lines go to `logging`. Others, such as a download's progress, go to stderr."""
        is_failing = False
        with lines:
            for line in map(str.rstrip, lines):
                if match := _LOG_LINE.fullmatch(line):
                    level = logging.INFO if match[1] == "info" else logging.WARNING
                    _logger.log(level, "%s", match[2])
                    continue
                if line.startswith("cistern: "):  # The reason for its exit, which is raised.
                    is_failing = True
                    self._last_lines.clear()
                self._last_lines.append(line)
                if not is_failing:
                    with suppress(OSError, ValueError):  # Closed.
                        print(line, file=sys.stderr, flush=True)
