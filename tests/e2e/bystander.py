"""An innocent client that runs beside whatever a test does to the server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc

from tests.e2e.choices import Choice
from tests.e2e.client import GREEDY, Client
from tests.e2e.server import Server


class Bystander:
    """`with Bystander(server):` repeats a greedy gRPC stream for as long as the block runs.

    Leaving the block fails unless each stream gave the bits that it gave alone, on entering. With
    `may_be_refused`, a refusal for overload is retried.
    """

    def __init__(self, server: Server, max_tokens: int = 48, may_be_refused: bool = False) -> None:
        self._client = Client(server.grpc_address, credentials=server.credentials)
        self._max_tokens = max_tokens
        self._may_be_refused = may_be_refused
        self._done = threading.Event()
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._alone = self._generate()
        assert self._alone
        self._repeating = self._thread.submit(self._repeat)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        with self._thread, self._client:
            if error_type is None:
                self._repeating.result()

    def _repeat(self) -> None:
        while True:
            choice = self._generate()
            assert choice in (self._alone, None), "the bystander's output changed"
            if choice and self._done.is_set():
                return
            self._done.wait(0.01)

    def _generate(self) -> Choice | None:
        try:
            return self._client.generate("A quiet word", max_tokens=self._max_tokens, **GREEDY)
        except grpc.RpcError as error:
            if self._may_be_refused and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                return None
            raise
