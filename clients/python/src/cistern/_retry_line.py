"""Paces the retries of one client."""

import asyncio
import heapq
import random

MEAN_PAUSE_SECONDS = 0.1


class RetryLine:
    """Where refused requests wait, oldest first.

    One goes again whenever another request ends, since that has made room, and one after each
    pause, in case another client has. Were each to back off by itself, a full window would either
    flood a busy server or leave it idle, and the result that is due next could starve.
    """

    def __init__(self) -> None:
        self._turns: list[tuple[int, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, serial: int) -> None:
        """`serial` is unique to the request, and lower for an older one."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._turns, (serial, turn))
        if self._timer is None:
            self._start_pause()
        await turn

    def release_one(self) -> None:
        while self._turns:
            _, turn = heapq.heappop(self._turns)
            if not turn.cancelled():
                turn.set_result(None)
                return

    def release_all(self) -> None:
        while self._turns:
            self.release_one()

    def _start_pause(self) -> None:
        # Not from the shared generator, which the program may have seeded for its own use.
        seconds = MEAN_PAUSE_SECONDS * random.SystemRandom().uniform(0.5, 1.5)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._end_pause)

    def _end_pause(self) -> None:
        self._timer = None
        self.release_one()
        if self._turns:
            self._start_pause()
