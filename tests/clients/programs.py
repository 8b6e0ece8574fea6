"""Runs a user's script in a process of its own."""

import subprocess
import tempfile
import textwrap

import psutil

from tests.conftest import REPOSITORY
from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.server import is_alive, wait_for

PACKAGE = REPOSITORY / "clients/python"

# Flags for a pipeline that starts quickly.
SMALL = {"device": "cpu", "threads": 1, "kv_cache_tokens": 2048}

# Options for a request that runs until it has filled the context.
ENDLESS = {"ignore_eos": True, "temperature": 0}


def wait_until_gone(processes):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)), "the server and its workers to exit")


class Program:
    """It has a process group of its own, as a shell would give it."""

    def __init__(self, python, code, arguments, folder, env):
        self._stderr = tempfile.TemporaryFile("w+", dir=folder)  # noqa: SIM115
        self.process = subprocess.Popen(
            [*python, "-c", textwrap.dedent(code), *map(str, arguments)],
            cwd=folder,
            env=env,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            process_group=0,
        )

    def read_line(self):
        line = self.process.stdout.readline()
        assert line, self.stderr()
        return line.rstrip("\n")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def finish(self, status=0):
        """Closes its stdin, waits for it to exit, and returns the rest of its stdout."""
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait(DEADLINE_SECONDS) == status, self.stderr()
        return output

    def kill(self):
        with self.process, self._stderr:
            self.process.kill()
