"""Makes calls to one server: keys, deadlines, retries and errors."""

import asyncio
import itertools
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc

from ._channel import key_metadata, open_channel
from ._error_details import add_details
from ._errors import (
    AuthenticationError,
    ClosedError,
    DeadlineError,
    Error,
    InvalidRequestError,
    ModelChangedError,
    UnavailableError,
)
from ._fork import claim_grpc, is_forked, keep_for_ever
from ._options import ConnectOptions, check_names
from ._proto import PACKAGE, pb
from ._requests import needs_recent_server
from ._retry_line import RetryLine
from ._server import ServerProcess

T = TypeVar("T")

CONNECT_TIMEOUT_SECONDS = 20
RECONNECT_TIMEOUT_SECONDS = 30

_Code = grpc.StatusCode
_ERRORS: dict[Any, type[Error]] = {
    _Code.INVALID_ARGUMENT: InvalidRequestError,
    _Code.OUT_OF_RANGE: InvalidRequestError,
    _Code.UNAUTHENTICATED: AuthenticationError,
    _Code.PERMISSION_DENIED: AuthenticationError,
    _Code.UNAVAILABLE: UnavailableError,
    _Code.CANCELLED: UnavailableError,  # By a server that is exiting.
    _Code.DEADLINE_EXCEEDED: DeadlineError,
}


def _is_overload(error: Any) -> bool:
    return bool(error.code() == _Code.RESOURCE_EXHAUSTED)


async def _release(channel: Any, server: ServerProcess | None) -> None:
    await channel.close()
    if server:
        await asyncio.to_thread(server.stop)


class Connection:
    """Belongs to the event loop that it was made on. It keeps its `server`, if any, running."""

    _channel: Any = None
    _is_closed = True  # Until it has a channel.

    def __init__(
        self, address: str, options: ConnectOptions, server: ServerProcess | None = None
    ) -> None:
        check_names(options, ConnectOptions.__annotations__)
        claim_grpc()
        self.address = address
        self.server = server
        self.info = pb.GetModelInfoResponse()  # As the server gave it when this was opened.
        self._timeout = options.get("timeout")
        reconnect_timeout = options.get("reconnect_timeout")
        self._reconnect_timeout = (
            RECONNECT_TIMEOUT_SECONDS if reconnect_timeout is None else reconnect_timeout
        )
        self._api_key, self._admin_key = key_metadata(options)
        self._loop = asyncio.get_running_loop()
        self._channel = open_channel(address, options)
        self._calls: set[Any] = set()
        self._line = RetryLine()
        self._serials = itertools.count()
        self._answered_at = time.monotonic()
        self._is_closed = False

    @classmethod
    async def open(
        cls, address: str, options: ConnectOptions, server: ServerProcess | None = None
    ) -> "Connection":
        """Fails at once if no server answers, or if it refuses the key."""
        connection = cls(address, options, server)
        try:
            await connection._greet()
        except BaseException:
            await connection.close()
            raise
        return connection

    async def close(self) -> None:
        """Cancels the calls in flight, which fail with an Error."""
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()
        self._line.release_all()
        while self._calls:  # A call that has not unwound would keep the socket open.
            await asyncio.sleep(0.001)
        await self._channel.close()

    def __del__(self) -> None:
        if is_forked():
            keep_for_ever(self._channel)
        elif not (self._is_closed or self._loop.is_closed()):
            channel, server, loop = self._channel, self.server, self._loop
            loop.call_soon_threadsafe(lambda: loop.create_task(_release(channel, server)))

    async def ask(self, method: str, request: Any) -> Any:
        """Calls a unary method of the inference service."""
        return await self.retrying(lambda: self._call("Inference", method, request))

    async def ask_for_model_identity(self) -> str:
        """Waits for a server that is loading its model as for an absent one."""

        async def attempt() -> str:
            info = await self._call("Inference", "GetModelInfo", pb.GetModelInfoRequest())
            if info.HasField("identity") and not info.identity:
                empty = grpc.aio.Metadata()
                raise grpc.aio.AioRpcError(
                    _Code.UNAVAILABLE, empty, empty, "the server is starting"
                )
            return str(info.identity)

        return await self.retrying(attempt)

    async def ask_admin(self, method: str) -> Any:
        """Does not wait for an absent server. What Wake can lack is memory, which will not pass."""
        request = getattr(pb, f"{method}Request")()
        return await self.retrying(
            lambda: self._call("Admin", method, request),
            lambda error: _is_overload(error) and method != "Wake",
        )

    async def generate(self, request: Any, on_part: Callable[[Any], None]) -> None:
        """One attempt, to be made through `retrying`."""
        await self._call("Inference", "Generate", request, on_part)

    async def complete(self, request: Any) -> Any:
        """As `generate`, with the reply in one message."""
        return await self._call("Inference", "Complete", request)

    async def retrying(
        self,
        attempt: Callable[[], Awaitable[T]],
        may_repeat: Callable[[Any], bool] = lambda error: True,
    ) -> T:
        """Outlasts any overload, and a server's absence for `reconnect_timeout`."""
        serial = next(self._serials)
        first_failed_at = None
        async with self._deadline(self._timeout):
            while True:
                try:
                    result = await attempt()
                except grpc.RpcError as error:
                    first_failed_at = first_failed_at or time.monotonic()
                    if _is_overload(error):
                        self._answered_at = time.monotonic()
                    if not (may_repeat(error) and self._may_pass(error, first_failed_at)):
                        self._line.release_one()
                        raise add_details(self._translate(error), error) from None
                else:
                    self._answered_at = time.monotonic()
                    self._line.release_one()
                    return result
                await self._line.wait(serial)

    def _may_pass(self, error: Any, first_failed_at: float) -> bool:
        seconds_absent = time.monotonic() - max(first_failed_at, self._answered_at)
        return _is_overload(error) or (
            _ERRORS.get(error.code()) is UnavailableError
            and "asleep" not in (error.details() or "")  # That lasts until someone wakes it.
            and not (self.server and self.server.ending)
            and seconds_absent < self._reconnect_timeout
        )

    def _translate(self, error: Any) -> Error:
        kind = _ERRORS.get(error.code(), Error)
        details = error.details() or error.code().name
        if error.code() == _Code.FAILED_PRECONDITION and details.startswith("model_identity:"):
            return ModelChangedError(details)
        if kind is not UnavailableError:
            return kind(details)
        if self.server and self.server.ending:
            return kind(self.server.ending)
        if self._channel.get_state() == grpc.ChannelConnectivity.READY:
            return kind(details)
        return kind(f"no gRPC server answers at {self.address} (check the port and TLS): {details}")

    def _start(self, service: str, method: str, request: Any) -> Any:
        claim_grpc()
        if self._is_closed:
            raise ClosedError("the client is closed")
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("this client belongs to another event loop: make one for each")
        if not self.info.HasField("takes_constraints") and needs_recent_server(request):
            raise InvalidRequestError("the server is too old for constraints, tools and reasoning")
        kind = self._channel.unary_stream if method == "Generate" else self._channel.unary_unary
        start = kind(
            f"/{PACKAGE}.{service}Service/{method}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=getattr(pb, f"{method}Response").FromString,
        )
        return start(request, metadata=self._admin_key if service == "Admin" else self._api_key)

    async def _call(
        self, service: str, method: str, request: Any, on_part: Callable[[Any], None] | None = None
    ) -> Any:
        """Returns the reply, or passes on a stream's parts. However it ends, the call has ended."""
        call = self._start(service, method, request)
        self._calls.add(call)
        try:
            if on_part is None:
                return await call
            while (part := await call.read()) is not grpc.aio.EOF:
                on_part(part)
            return None
        except asyncio.CancelledError as cancellation:
            traceback.clear_frames(cancellation.__traceback__)
            task = asyncio.current_task()
            if self._is_closed and task and not task.cancelling():
                raise ClosedError("the client is closed") from None
            raise
        finally:
            call.cancel()
            self._calls.remove(call)
            del (
                call
            )  # Held by a traceback, here or in gRPC's frames, it would keep the socket open.

    async def _greet(self) -> None:
        request = pb.GetModelInfoRequest()
        async with self._deadline(CONNECT_TIMEOUT_SECONDS):
            self.info = await self.retrying(
                lambda: self._call("Inference", "GetModelInfo", request), _is_overload
            )

    @asynccontextmanager
    async def _deadline(self, seconds: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise DeadlineError(f"{self.address} did not finish in {seconds:g} s") from None
