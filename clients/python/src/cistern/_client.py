"""The synchronous client."""

import queue
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack, overload

from . import _calls, _loop
from ._channel import DEFAULT_ADDRESS
from ._connection import Connection
from ._errors import ClosedError
from ._fork import claim_grpc, is_forked
from ._options import (
    BatchOptions,
    ConnectOptions,
    FilePath,
    Message,
    Options,
    Prompt,
    PromptOptions,
    ScoreOptions,
)
from ._prompts import as_batch, check_batch
from ._proto import pb
from ._results import Chunk, Completion, ModelInfo, Score, Status, read_model_info, read_status
from ._server import ServerProcess
from ._window import Window

R = TypeVar("R")


def pipeline(
    model: FilePath | None = None,
    *,
    executable: FilePath = "cistern",
    timeout: float | None = None,
    **flags: object,
) -> "Client":
    """Starts a server for a folder, a GGUF file or a hub id, and returns its client once it serves.

    The server ends when the client is closed or dropped, or when this process ends in any way.

    Args:
        executable: The `cistern` program, by its path or its name on the PATH.
        timeout: As for `connect`. It does not limit the start-up.
        flags: Those of `cistern serve`: `memory="1GiB"`, `max_num_seqs=64`, `enforce_eager=True`,
            `quantization="int4"`, `kv_cache_dtype="int8"`.

    Raises:
        StartupError: With the server's own message.
    """
    claim_grpc()
    server = ServerProcess(model, executable, flags)
    try:
        options = ConnectOptions(api_key="", timeout=timeout)
        return Client(_loop.run(Connection.open(_loop.wait(server.address), options, server)))
    except BaseException:
        server.stop()
        raise


def connect(address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectOptions]) -> "Client":
    """Joins the running server whose gRPC port is HOST:PORT.

    Args:
        api_key: By default, the environment's CISTERN_API_KEY.
        admin_key: For `status`, `flush`, `sleep` and `wake`. By default, `api_key`.
        tls: Use TLS, and trust the public authorities. Each of the next four implies it.
        tls_ca: The PEM file of the authority to trust instead.
        tls_cert, tls_key: The PEM files of this client's certificate and key, for mutual TLS.
        tls_server_name: The name in the server's certificate, if it is not the host in `address`.
        timeout: Seconds that one request may take, queueing and retries included. No limit.
        reconnect_timeout: Seconds to wait for a server that is starting or has gone away: 30.

    Raises:
        UnavailableError: No server answers.
        AuthenticationError: It refuses the key.
    """
    return Client(_loop.run(Connection.open(address, options)))


class Client:
    """Made by `pipeline` or `connect`. Threads may share it. Ctrl-C cancels a call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # At exit, finalizers run newest first. So it hangs up before its server is stopped.
        weakref.finalize(self, _close_if_alive, weakref.ref(self))

    @property
    def address(self) -> str:
        """The server's gRPC port, for `connect` or `cistern status --server`."""
        return self._connection.address

    @overload
    def __call__(self, prompts: Prompt, /, **options: Unpack[BatchOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, prompts: Iterable[Prompt], /, **options: Unpack[BatchOptions]
    ) -> list[Completion]: ...
    def __call__(self, prompts: Any, /, **options: Unpack[BatchOptions]) -> Any:
        """Gives a result for one prompt, or a list of them, in order, for a batch.

        A text or a list of token ids is continued as it is. A list of messages is answered.
        """
        return _run(_calls.Generating(self._connection, options), prompts)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, prompts: str | Sequence[Message], /, **options: Unpack[BatchOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self, prompts: Iterable[str | Sequence[Message]], /, **options: Unpack[BatchOptions]
    ) -> list[Completion]: ...
    def chat(self, prompts: Any, /, **options: Unpack[BatchOptions]) -> Any:
        """Like calling the client, except that a text is a user's message."""
        return _run(_calls.Chatting(self._connection, options), prompts)

    @overload
    def score(self, prompts: Prompt, /, **options: Unpack[ScoreOptions]) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, prompts: Iterable[Prompt], /, **options: Unpack[ScoreOptions]
    ) -> list[Score]: ...
    def score(self, prompts: Any, /, **options: Unpack[ScoreOptions]) -> Any:
        """Gives the logprobs of a prompt's own tokens, or of each prompt's in a batch."""
        return _run(_calls.Scoring(self._connection, options), prompts)

    def map(
        self, prompts: Iterable[Prompt], /, **options: Unpack[BatchOptions]
    ) -> Generator[Completion, None, None]:
        """Yields a result for each prompt, in order, reading at most `window` prompts ahead.

        Closing or dropping the generator cancels those that are in flight.
        """
        check_batch(prompts)
        return _each(_calls.mapping(self._connection, options), prompts)

    def stream(self, prompt: Prompt, /, **options: Unpack[Options]) -> "Stream":
        """Starts one request, whose output is read as it is computed."""
        return Stream(_calls.Streaming(self._connection, prompt, options))

    def tokenize(
        self, prompt: str | Sequence[Message], /, **options: Unpack[PromptOptions]
    ) -> list[int]:
        """Gives the tokens that the prompt would run as."""
        return _loop.run(_calls.tokenize(self._connection, prompt, options))

    def detokenize(self, token_ids: Iterable[int], /, *, skip_special_tokens: bool = False) -> str:
        """Gives the text of some tokens."""
        return _loop.run(_calls.detokenize(self._connection, list(token_ids), skip_special_tokens))

    def info(self) -> ModelInfo:
        """Describes the model as it is served."""
        reply = _loop.run(self._connection.ask("GetModelInfo", pb.GetModelInfoRequest()))
        return read_model_info(reply)

    def status(self) -> Status:
        """Reports the server's requests and blocks, and what each worker says that it holds."""
        return read_status(_loop.run(self._connection.ask_admin("GetStatus")))

    def flush(self) -> int:
        """Empties the prefix cache. Returns the number of blocks freed."""
        return int(_loop.run(self._connection.ask_admin("FlushCache")).freed_blocks)

    def sleep(self) -> int:
        """Lets accepted requests finish, then frees the KV pool. Returns the bytes freed."""
        return int(_loop.run(self._connection.ask_admin("Sleep")).freed_bytes)

    def wake(self) -> int:
        """Takes the pool back and serves again. Returns the bytes taken."""
        return int(_loop.run(self._connection.ask_admin("Wake")).taken_bytes)

    def close(self) -> None:
        """Cancels this client's requests. A pipeline's server has exited when this returns."""
        if is_forked():
            return
        try:
            _loop.run(self._connection.close())
        finally:
            if self._connection.server:
                self._connection.server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cistern.Client of {self.address}>"


def _close_if_alive(reference: weakref.ref[Client]) -> None:
    if client := reference():
        client.close()


def _run(job: _calls.Job[R], prompts: object) -> R | list[R]:
    batch = as_batch(prompts)
    return _loop.run(job.prepare(prompts, None)) if batch is None else list(_each(job, batch))


def _each(job: _calls.Job[R], prompts: Iterable[object]) -> Generator[R, None, None]:
    with Window(job, prompts, _loop.submit) as window:
        source = iter(prompts)
        while window.is_open:
            if window.wants_prompt:
                try:
                    prompt = next(source)
                except Exception as ending:
                    window.end(ending)
                else:
                    window.add(prompt)
            if call := window.due():
                result = _loop.wait(call)
                window.advance()
                yield result


class Stream:
    """The chunks of one request. Leaving a loop over it cancels it, as does closing or dropping."""

    def __init__(self, streaming: _calls.Streaming) -> None:
        self._streaming = streaming
        self._call: Future[None] | None = None
        chunks = self._chunks = queue.SimpleQueue[Chunk | None]()
        self._call = _loop.submit(streaming.run(chunks.put))
        self._call.add_done_callback(lambda _: chunks.put(None))
        self._is_left = self._is_read = False

    def __iter__(self) -> Iterator[Chunk]:
        # The loop alone holds this generator, so `break` ends it even if a variable holds `self`.
        try:
            while chunk := self._take():
                yield chunk
        finally:
            self.close()

    def __next__(self) -> Chunk:
        if chunk := self._take():
            return chunk
        raise StopIteration

    def result(self) -> Completion:
        """Reads what is left, and gives the result that all of the chunks add up to."""
        for _ in self:
            pass
        return self._streaming.result()

    def close(self) -> None:
        """Cancels the request, unless it has ended."""
        self._is_left = True
        if self._call and not is_forked():
            self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _take(self) -> Chunk | None:
        assert self._call
        claim_grpc()
        if self._is_read:
            return None
        if self._is_left:
            raise ClosedError("the stream was left, which cancelled it")
        if chunk := self._wait():
            return chunk
        self._is_read = True
        if not self._call.cancelled():  # By another thread, which only ends the loop.
            self._call.result()
        return None

    def _wait(self) -> Chunk | None:
        while True:
            with suppress(queue.Empty):
                return self._chunks.get(timeout=_loop.SIGNAL_CHECK_SECONDS)
