"""Keeps order among the calls that one running tool makes."""

import contextlib
import itertools
from collections.abc import AsyncIterator

import trio

from snaffle.services.tools import Call


class Siblings:
    """The nested calls of one parent. They start in order, and overlap only as a reply's calls would."""

    def __init__(self, max_parallel: int) -> None:
        self._width = max_parallel
        self._slots = trio.Semaphore(max_parallel)
        self._door = trio.StrictFIFOLock()
        self._numbers = itertools.count(1)

    def next_id(self, parent: Call) -> str:
        """Return an id that no call of the session has."""
        taken = parent.agent.session.history.call_ids if parent.agent else ()
        return next(id for n in self._numbers if (id := f"{parent.call_id}.{n}") not in taken)

    @contextlib.asynccontextmanager
    async def place(self, *, alone: bool) -> AsyncIterator[None]:
        """Wait for a free slot or, for a call that must run `alone`, for all of them."""
        with contextlib.ExitStack() as held:
            async with self._door:
                for _ in range(self._width if alone else 1):
                    await self._slots.acquire()
                    held.callback(self._slots.release)
            yield
