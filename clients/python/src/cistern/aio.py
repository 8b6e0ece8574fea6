"""The asyncio client. Its methods are those of `cistern.Client`, which describes them."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Sequence,
)
from contextlib import aclosing
from typing import Any, Self, TypeVar, Unpack, overload

from . import _calls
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

__all__ = ["Client", "Stream", "connect", "pipeline"]

R = TypeVar("R")


def pipeline(
    model: FilePath | None = None,
    *,
    executable: FilePath = "cistern",
    timeout: float | None = None,
    **flags: object,
) -> "_Opening":
    """As `cistern.pipeline`. Await it, or enter it with `async with`."""

    async def start() -> Connection:
        claim_grpc()
        server = ServerProcess(model, executable, flags)
        try:
            address = await asyncio.wrap_future(server.address)
            options = ConnectOptions(api_key="", timeout=timeout)
            return await Connection.open(address, options, server)
        except BaseException:
            await asyncio.to_thread(server.stop)
            raise

    return _Opening(start)


def connect(address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectOptions]) -> "_Opening":
    """As `cistern.connect`. Await it, or enter it with `async with`."""
    return _Opening(lambda: Connection.open(address, options))


class _Opening:
    def __init__(self, open_connection: Callable[[], Awaitable[Connection]]) -> None:
        self._open_connection = open_connection

    def __await__(self) -> Generator[Any, None, "Client"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "Client":
        self._client = Client(await self._open_connection())
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


class Client:
    """Belongs to the event loop that opened it. Cancelling a task cancels its requests."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def address(self) -> str:
        return self._connection.address

    @overload
    async def __call__(  # type: ignore[overload-overlap]
        self, prompts: Prompt, /, **options: Unpack[BatchOptions]
    ) -> Completion: ...
    @overload
    async def __call__(
        self, prompts: Iterable[Prompt], /, **options: Unpack[BatchOptions]
    ) -> list[Completion]: ...
    async def __call__(self, prompts: Any, /, **options: Unpack[BatchOptions]) -> Any:
        return await _run(_calls.Generating(self._connection, options), prompts)

    @overload
    async def chat(  # type: ignore[overload-overlap]
        self, prompts: str | Sequence[Message], /, **options: Unpack[BatchOptions]
    ) -> Completion: ...
    @overload
    async def chat(
        self, prompts: Iterable[str | Sequence[Message]], /, **options: Unpack[BatchOptions]
    ) -> list[Completion]: ...
    async def chat(self, prompts: Any, /, **options: Unpack[BatchOptions]) -> Any:
        return await _run(_calls.Chatting(self._connection, options), prompts)

    @overload
    async def score(  # type: ignore[overload-overlap]
        self, prompts: Prompt, /, **options: Unpack[ScoreOptions]
    ) -> Score: ...
    @overload
    async def score(
        self, prompts: Iterable[Prompt], /, **options: Unpack[ScoreOptions]
    ) -> list[Score]: ...
    async def score(self, prompts: Any, /, **options: Unpack[ScoreOptions]) -> Any:
        return await _run(_calls.Scoring(self._connection, options), prompts)

    def map(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt], /, **options: Unpack[BatchOptions]
    ) -> AsyncGenerator[Completion, None]:
        """Read it with `async for`. The prompts may come from an asynchronous iterable."""
        if not isinstance(prompts, AsyncIterable):
            check_batch(prompts)
        return _each(_calls.mapping(self._connection, options), prompts)

    def stream(self, prompt: Prompt, /, **options: Unpack[Options]) -> "Stream":
        """Read it with `async for`."""
        return Stream(_calls.Streaming(self._connection, prompt, options))

    async def tokenize(
        self, prompt: str | Sequence[Message], /, **options: Unpack[PromptOptions]
    ) -> list[int]:
        return await _calls.tokenize(self._connection, prompt, options)

    async def detokenize(
        self, token_ids: Iterable[int], /, *, skip_special_tokens: bool = False
    ) -> str:
        return await _calls.detokenize(self._connection, token_ids, skip_special_tokens)

    async def info(self) -> ModelInfo:
        return read_model_info(await self._connection.ask("GetModelInfo", pb.GetModelInfoRequest()))

    async def status(self) -> Status:
        return read_status(await self._connection.ask_admin("GetStatus"))

    async def flush(self) -> int:
        return int((await self._connection.ask_admin("FlushCache")).freed_blocks)

    async def sleep(self) -> int:
        return int((await self._connection.ask_admin("Sleep")).freed_bytes)

    async def wake(self) -> int:
        return int((await self._connection.ask_admin("Wake")).taken_bytes)

    async def close(self) -> None:
        if is_forked():
            return
        try:
            await self._connection.close()
        finally:
            if self._connection.server:
                await asyncio.to_thread(self._connection.server.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<cistern.aio.Client of {self.address}>"


def _start(coroutine: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
    """A task that may be abandoned, without asyncio logging that its failure went unread."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    return task


async def _run(job: _calls.Job[R], prompts: object) -> R | list[R]:
    batch = as_batch(prompts)
    if batch is None:
        return await job.prepare(prompts, None)
    async with aclosing(_each(job, batch)) as results:
        return [result async for result in results]


async def _asynchronously(prompts: Iterable[object]) -> AsyncIterator[object]:
    for prompt in prompts:
        yield prompt
        await asyncio.sleep(0)  # Filling a window must not hold up the loop's other tasks.


async def _each(
    job: _calls.Job[R], prompts: Iterable[object] | AsyncIterable[object]
) -> AsyncGenerator[R, None]:
    source = aiter(prompts if isinstance(prompts, AsyncIterable) else _asynchronously(prompts))
    with Window(job, prompts, _start) as window:
        while window.is_open:
            if window.wants_prompt:
                try:
                    prompt = await anext(source)
                except Exception as ending:
                    window.end(ending)
                else:
                    window.add(prompt)
            if call := window.due():
                result = await call
                window.advance()
                yield result


class Stream:
    """As `cistern.Stream`, for `async for` and `async with`."""

    def __init__(self, streaming: _calls.Streaming) -> None:
        self._streaming = streaming
        self._call: asyncio.Task[None] | None = None
        chunks = self._chunks = asyncio.Queue[Chunk | None]()
        self._call = _start(streaming.run(chunks.put_nowait))
        self._call.add_done_callback(lambda _: chunks.put_nowait(None))
        self._is_left = self._is_read = False

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while chunk := await self._take():
                yield chunk
        finally:
            await self.aclose()

    async def __anext__(self) -> Chunk:
        if chunk := await self._take():
            return chunk
        raise StopAsyncIteration

    async def result(self) -> Completion:
        async for _ in self:
            pass
        return self._streaming.result()

    async def aclose(self) -> None:
        """Cancels the request, unless it has ended."""
        assert self._call
        self._is_left = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if self._call and not (self._call.get_loop().is_closed() or is_forked()):
            self._call.get_loop().call_soon_threadsafe(self._call.cancel)

    async def _take(self) -> Chunk | None:
        assert self._call
        if self._is_read:
            return None
        if self._is_left:
            raise ClosedError("the stream was left, which cancelled it")
        if chunk := await self._chunks.get():
            return chunk
        self._is_read = True
        if not self._call.cancelled():
            self._call.result()
        return None
