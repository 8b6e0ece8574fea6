"""The thread on which synchronous clients make their calls.

One event loop there reads hundreds of streams at once, whatever the caller is doing meanwhile, and
whether or not the caller has a loop of its own, as a notebook does.
"""

import asyncio
import functools
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from ._fork import claim_grpc, is_forked

T = TypeVar("T")

# A signal does not end a wait if it reaches another thread, or on Windows. So waits are short.
SIGNAL_CHECK_SECONDS = 0.2

_lock = threading.Lock()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Older grpcio wakes every loop that uses it, and all but the first raise, to no effect."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, BlockingIOError) and "PollerCompletionQueue" in str(record.msg))


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cistern-calls", daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Cancelling the future cancels the coroutine."""
    if is_forked():
        coroutine.close()
    claim_grpc()
    with _lock:
        loop = _start_loop()
    # With asyncio.run_coroutine_threadsafe, a Ctrl-C here would leave nothing to cancel it by.
    future = Future[T]()
    try:
        loop.call_soon_threadsafe(_start, coroutine, future)
    except BaseException:
        future.cancel()
        raise
    return future


def _start(coroutine: Coroutine[Any, Any, T], future: Future[T]) -> None:
    def pass_result(task: asyncio.Task[T]) -> None:
        with suppress(InvalidStateError):  # The future has been cancelled.
            if task.cancelled():
                future.cancel()
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

    def pass_cancel(future: Future[T]) -> None:
        if future.cancelled():
            task.get_loop().call_soon_threadsafe(task.cancel)

    task = asyncio.create_task(coroutine)
    task.add_done_callback(pass_result)
    future.add_done_callback(pass_cancel)


def wait(future: Future[T]) -> T:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(SIGNAL_CHECK_SECONDS)
    return future.result()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for the result. Ctrl-C cancels the coroutine."""
    future = submit(coroutine)
    try:
        return wait(future)
    finally:
        future.cancel()
