"""However a request is left, the server stops work on it and holds nothing."""

import asyncio
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.clients.programs import ENDLESS


@contextmanager
def nothing_finishes(server):
    """The block's endless requests must be gone after it, and not for having filled the context."""
    server.wait_until_idle()
    finished = server.metrics()("request_success_total", finished_reason="length")
    yield
    server.wait_until_idle()
    assert server.metrics()("request_success_total", finished_reason="length") == finished


def test_break_cancels_a_stream_that_a_variable_still_holds(cistern, client, server):
    with nothing_finishes(server):
        stream = client.stream("a", **ENDLESS)
        for _ in stream:
            break
    with pytest.raises(cistern.ClosedError, match="the stream was left"):
        list(stream)


def test_an_exception_in_the_loop_cancels_a_stream(client, server):
    with nothing_finishes(server), pytest.raises(ZeroDivisionError):
        for chunk in client.stream("a", **ENDLESS):
            1 / chunk["index"]


def test_leaving_its_block_or_dropping_it_cancels_a_stream(client, server):
    with nothing_finishes(server), client.stream("a", **ENDLESS) as stream:
        assert next(stream)["token_ids"] and next(stream)["token_ids"]
    with nothing_finishes(server):
        stream = client.stream("a", **ENDLESS)
        server.wait_for_requests(1)
        del stream


def test_break_cancels_the_rest_of_a_map(client, server):
    def source():
        # Refused at once, the first would be handed over before any other was read.
        with server.unresponsive():
            yield from ("", "a")
        yield from itertools.repeat("a")

    with nothing_finishes(server):
        for _ in client.map(source(), keep_going=True, progress=False, **ENDLESS):
            server.wait_for_status(lambda status: status["requests"]["running"])
            break


def test_a_failed_prompt_cancels_the_rest_of_its_batch(cistern, client, server):
    with nothing_finishes(server), pytest.raises(cistern.InvalidRequestError):
        client(["", "a", "b"], **ENDLESS)


def test_a_timeout_cancels(cistern, server):
    async def connect():
        while True:
            with suppress(cistern.DeadlineError):  # The timeout limits connecting too.
                return await cistern.aio.connect(server.grpc_address, timeout=2)

    async def call():
        async with await connect() as client:
            with server.frozen(), pytest.raises(cistern.DeadlineError, match="in 2 s"):
                await client("a", **ENDLESS)
            await asyncio.to_thread(server.wait_until_idle)

    with nothing_finishes(server):
        asyncio.run(call())


def test_closing_a_client_fails_the_calls_of_other_threads(cistern, client, server):
    with nothing_finishes(server), ThreadPoolExecutor() as threads:
        calls = [
            threads.submit(client, ["a", "b"], keep_going=True, **ENDLESS),
            threads.submit(list, client.stream("c", **ENDLESS)),
        ]
        server.wait_for_requests(3)
        client.close()
        assert [type(call.exception()) for call in calls] == [cistern.ClosedError] * 2
    with pytest.raises(cistern.ClosedError):
        client.status()


@pytest.mark.parametrize("call", ["client('a', **o)", "client(['a'], **o)", "list(stream)"])
def test_ctrl_c_cancels_a_call_and_the_client_goes_on(program, server, call):
    code = f"""
        import signal, sys, cistern
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client, o = cistern.connect(sys.argv[1]), {ENDLESS}
        try:
            stream = client.stream("a", **o) if "stream" in {call!r} else None
            {call}
        except KeyboardInterrupt:
            print(client("a", max_tokens=4, stop="!", logit_bias={{33: 100}})["finish_reason"])
        sys.stdin.read()
    """
    with nothing_finishes(server):
        script = program(code, server.grpc_address)
        server.wait_for_requests(1)
        os.killpg(script.process.pid, signal.SIGINT)
        assert script.read_line() == "stop"
    script.finish()
    assert not script.stderr()


async def break_from_a_held_stream(client, running):
    stream = client.stream("a", **ENDLESS)
    async for _ in stream:
        break
    return stream


async def leave_a_streams_block(client, running):
    async with client.stream("a", **ENDLESS) as stream:
        await anext(stream)
    return stream


async def drop_a_stream(client, running):
    _stream = client.stream("a", **ENDLESS)
    await running()


async def break_from_a_map(client, running):
    async for _ in client.map(["", *"abcdefgh"], keep_going=True, progress=False, **ENDLESS):
        await running()
        break


async def cancel_a_task(client, running):
    task = asyncio.create_task(client(["a", "b"], **ENDLESS))
    await running()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert task.cancelled()


@pytest.mark.parametrize(
    "leave",
    [
        break_from_a_held_stream,
        leave_a_streams_block,
        drop_a_stream,
        break_from_a_map,
        cancel_a_task,
    ],
)
def test_leaving_cancels_under_asyncio(cistern, server, leave):
    async def running():
        await asyncio.to_thread(
            server.wait_for_status, lambda status: status["requests"]["running"]
        )

    async def main():
        async with cistern.aio.connect(server.grpc_address) as client:
            _held = await leave(client, running)
            await asyncio.to_thread(server.wait_until_idle)  # Before closing, which also cancels.

    with nothing_finishes(server):
        asyncio.run(main())
