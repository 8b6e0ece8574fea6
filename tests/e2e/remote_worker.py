"""Runs `cistern-worker` on TCP, and speaks the worker protocol to it."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from tests.e2e.choices import DEADLINE_SECONDS
from tests.e2e.client import generate_modules
from tests.e2e.server import wait_for

worker_pb, _worker_pb_grpc = generate_modules("cistern.worker.v1.worker")

TOKEN = "only-for-tests-0123456789"


def write_token(folder: Path, token: str = TOKEN) -> Path:
    path = folder / f"{token}.txt"
    path.write_text(token + "\n")
    return path


class RemoteWorker:
    """`with RemoteWorker(build_dir, *flags) as worker:` listens at `worker.address`.

    `launcher` is a command that runs the rest of its arguments in its own place.
    """

    def __init__(
        self,
        build_dir: Path,
        *flags: object,
        listen: str = "127.0.0.1:0",
        launcher: Sequence[str] = (),
        program: str = "cistern-worker",
    ) -> None:
        path = str(build_dir / "bin" / program)
        self._command = [*launcher, path, "--listen", listen, *map(str, flags)]

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile(prefix="cistern-test-")
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        assert self.process.stdout
        with self.process.stdout as stdout:
            line = stdout.readline()
        assert line.startswith("Listening on "), self.log()
        self.address = line.split()[-1]
        self._channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = _worker_pb_grpc.WorkerServiceStub(self._channel)
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def state(self) -> Any:
        return self.stub.GetState(
            worker_pb.GetStateRequest(),
            metadata=[("cistern-token", TOKEN)],
            timeout=DEADLINE_SECONDS,
        )

    def wait_until_empty(self) -> None:
        def is_empty() -> bool:
            state = self.state()
            return bool(state.num_sequences == state.num_blocks_held == 0)

        wait_for(is_empty, "the worker to drop everything")

    def wait_until_free(self) -> None:
        """Waits until it would serve a new scheduler, which is a little after it is empty."""

        def is_let_in() -> bool:
            # The stream names no epoch, so it ends at once if it is let in.
            metadata = [("cistern-token", TOKEN), ("cistern-scheduler", "test")]
            call = self.stub.Step(iter([]), metadata=metadata, timeout=DEADLINE_SECONDS)
            return bool(call.code() == grpc.StatusCode.INVALID_ARGUMENT)

        wait_for(is_let_in, "the worker to let its scheduler go")

    def as_its_scheduler(self, epoch: int) -> list[tuple[str, str]]:
        """The metadata that its scheduler's calls had in that epoch."""
        *_, scheduler = re.findall(r"serving scheduler (\w+)", self.log())
        return [
            ("cistern-token", TOKEN),
            ("cistern-scheduler", scheduler),
            ("cistern-epoch", str(epoch)),
        ]
