"""The channel behind `agent.stream`."""

from collections import deque

import trio

from snaffle.services.llm import Chunk, ReasoningDelta, TextDelta
from snaffle.services.log import SessionEvent

BACKLOG = 256
"""Unread events at which the turn waits for its reader before it asks the model again."""
_JOINED = 1024
"""Characters up to which unread deltas are joined, so that they take little more memory than their text."""


class Feed(trio.abc.ReceiveChannel[SessionEvent | Chunk]):
    """Chunks come by a callback that cannot wait, so it holds at most `BACKLOG` events and one step's."""

    def __init__(self) -> None:
        self._events: deque[SessionEvent | Chunk] = deque()
        self._readers = trio.lowlevel.ParkingLot()
        self._turn = trio.lowlevel.ParkingLot()
        self._ended = False

    def put(self, event: SessionEvent | Chunk) -> None:
        if self._ended:
            return
        if len(self._events) >= BACKLOG and isinstance(event, TextDelta | ReasoningDelta):
            last = self._events[-1]
            if isinstance(last, type(event)) and len(last.text) < _JOINED:
                self._events.pop()
                event = type(event)(last.text + event.text)
        self._events.append(event)
        if self._readers:
            self._readers.unpark()

    def end(self) -> None:
        self._ended = True
        self._readers.unpark_all()
        self._turn.unpark_all()

    async def pace(self) -> None:
        if len(self._events) >= BACKLOG:
            await self._turn.park()

    async def receive(self) -> SessionEvent | Chunk:
        await trio.lowlevel.checkpoint()
        while not self._events:
            if self._ended:
                raise trio.EndOfChannel
            await self._readers.park()
        if len(self._events) <= BACKLOG and self._turn:
            self._turn.unpark()
        return self._events.popleft()

    async def aclose(self) -> None:
        self._events.clear()
        self.end()
        await trio.lowlevel.checkpoint()
