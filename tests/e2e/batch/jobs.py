"""Runs `cistern batch` in a folder, and reads what it leaves there."""

import json
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.server import KIB, proc_number, wait_for


def as_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def prompts(count: int, **fields: object) -> list[dict[str, Any]]:
    return [{"custom_id": f"row-{i}", "prompt": f"prompt {i}", **fields} for i in range(count)]


def feed(process: "subprocess.Popen[bytes]", rows: Iterable[object]) -> None:
    assert process.stdin
    process.stdin.write(as_lines(rows).encode())
    process.stdin.flush()


def answers(rows: Iterable[Any]) -> list[Any]:
    """All of each row that must not depend on when or how it was run."""
    return [
        (row["custom_id"], row["error"] and row["error"]["code"], body.get("choices"))
        for row in rows
        for body in [row["response"]["body"]]
    ]


@dataclass(frozen=True)
class Job:
    """`where` is the model and its flags, or --server and an address."""

    binary: Path
    where: Sequence[object]
    input: Path
    output: Path

    def command(self, *flags: object) -> list[str]:
        words = [self.binary, "batch", *self.where, "-i", self.input, "-o", self.output, *flags]
        return [str(word) for word in words]

    def write(self, rows: Iterable[object]) -> None:
        self.input.write_text(as_lines(rows))

    def run(self, *flags: object, status: int = 0, limit: str = "", **options: Any) -> str:
        """Expects that exit status, and returns stderr. `limit` is an option of prlimit."""
        # A preexec_fn would run gRPC's fork handlers in the child, and they sometimes abort it.
        wrapper = ["prlimit", limit] if limit else []
        result = subprocess.run(
            [*wrapper, *self.command(*flags)],
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            **options,
        )
        assert result.returncode == status, result.stderr
        assert result.stdout == ""
        return str(result.stderr)

    @contextmanager
    def started(self, *flags: object, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
        options = {"stderr": subprocess.PIPE, **options}
        with subprocess.Popen(self.command(*flags), **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def piped(
        self, *flags: object, **options: Any
    ) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        """Starts it on stdin, so that it cannot end before the test closes that."""
        return replace(self, input=Path("-")).started(*flags, stdin=subprocess.PIPE, **options)

    def rows(self) -> list[Any]:
        """The output, which must be whole rows by even the widest idea of a line ending."""
        text = self.output.read_text()
        assert text.endswith("\n") or not text
        return [json.loads(line) for line in text.splitlines()]

    def count_rows(self) -> int:
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for_rows(self, count: int) -> None:
        wait_for(lambda: self.count_rows() >= count, f"{count} rows")


def uninterrupted(job: Job, *flags: object) -> list[Any]:
    """The answers that the job gives in one run, to another output."""
    reference = replace(job, output=job.output.with_name("reference"))
    reference.run("--overwrite", *flags)
    return answers(reference.rows())


def peak_bytes_until_exit(process: "subprocess.Popen[bytes]") -> int:
    """The sum of the last VmHWM that it and each of its workers were seen with."""
    peaks: dict[int, int] = {}
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(OSError, AssertionError, psutil.Error):  # One of them has just exited.
            for each in (parent, *parent.children()):
                peaks[each.pid] = proc_number(each.pid, "status", "VmHWM") * KIB
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
    return sum(peaks.values())
