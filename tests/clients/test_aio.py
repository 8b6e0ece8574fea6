"""The asyncio client gives what the synchronous one does, which test_calls.py holds to the API."""

import asyncio
import inspect

import psutil
import pytest

from tests.clients.programs import ENDLESS, SMALL, wait_until_gone

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_the_two_clients_have_the_same_methods(cistern):
    def parameters(owner):
        return {
            name: list(inspect.signature(function).parameters)
            for name, function in inspect.getmembers(owner, inspect.isfunction)
            if name == "__call__" or not name.startswith("_")
        }

    assert parameters(cistern.aio.Client) == parameters(cistern.Client)
    assert parameters(cistern).items() <= parameters(cistern.aio).items()


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client("a", **GREEDY),
        lambda client: client(["a", [300], None], keep_going=True, **GREEDY),
        lambda client: client.chat(["a"], cache_salt=repr(client), **GREEDY),
        lambda client: client.score(["a well", "a tank"], top=1),
        lambda client: client.tokenize("a well"),
        lambda client: client.detokenize([97, 258], skip_special_tokens=True),
        lambda client: client.info(),
        lambda client: client.status(),
    ],
)
def test_a_call_gives_the_same_result(cistern, client, call):
    async def main():
        async with cistern.aio.connect(client.address) as other:
            # The synchronous client works inside a running loop, as it must in a notebook.
            assert await call(other) == call(client)

    asyncio.run(main())


def test_map_and_stream(cistern, client):
    prompts = [f"prompt {number}" for number in range(40)]
    expected = client(prompts, **GREEDY)
    read = []

    async def source():
        for prompt in prompts:
            read.append(prompt)
            yield prompt
        raise OSError("the source broke")

    async def main():
        other = await cistern.aio.connect(client.address)
        results = []
        with pytest.raises(OSError, match="the source broke"):
            async for result in other.map(source(), window=4, **GREEDY):
                assert len(read) <= len(results) + 4
                results.append(result)
        assert results == expected
        assert [result async for result in other.map(prompts, **GREEDY)] == expected

        chunks = [chunk async for chunk in other.stream(prompts[0], **GREEDY)]
        assert "".join(chunk["text"] for chunk in chunks) == expected[0]["text"]
        with pytest.raises(cistern.InvalidRequestError, match="top_p"):
            await anext(other.stream("a", top_p=2))
        await other.close()

    asyncio.run(main())


def test_a_client_refuses_another_loop(cistern, server):
    async def main():
        async with cistern.aio.connect(server.grpc_address) as client:
            with pytest.raises(RuntimeError, match="belongs to another event loop"):
                await asyncio.to_thread(asyncio.run, client.status())

    asyncio.run(main())


def test_closing_fails_a_call_but_lets_a_cancelled_one_be_cancelled(cistern, server):
    async def main():
        async with cistern.aio.connect(server.grpc_address) as client:
            kept, cancelled = (asyncio.create_task(client("a", **ENDLESS)) for _ in range(2))
            await asyncio.to_thread(server.wait_for_requests, 2)
            cancelled.cancel()
        await asyncio.wait([kept, cancelled])
        assert isinstance(kept.exception(), cistern.ClosedError)
        assert cancelled.cancelled()

    server.wait_until_idle()
    asyncio.run(main())


def test_a_pipeline_owns_its_server(cistern, build_dir, tiny_model_dir):
    flags = {"executable": build_dir / "bin/cistern", **SMALL}

    async def main():
        async with cistern.aio.pipeline(tiny_model_dir, **flags) as pipe:
            assert await pipe.flush() == 0
            assert await pipe.sleep() == await pipe.wake() > 0
            worker = psutil.Process((await pipe.status())["workers"][0]["pid"])
            processes = [worker, worker.parent()]
        assert not processes[1].is_running()
        wait_until_gone(processes)
        with pytest.raises(cistern.StartupError, match="--memory"):
            await cistern.aio.pipeline(tiny_model_dir, memory="1MiB", **flags)

    asyncio.run(main())
