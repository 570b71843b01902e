"""The channel behind `agent.stream`, for trio and for asyncio: the one place where a turn's events wait."""

from collections import deque

import trio

from snaffle.services.agents import TurnStream
from snaffle.services.llm import Chunk, ReasoningDelta, TextDelta
from snaffle.services.log import SessionEvent

BACKLOG = 256
"""Unread events at which the turn waits for its reader before it asks the model again."""
_JOINED = 1024
"""Characters up to which unread deltas are joined, so that they take little more memory than their text."""


class Feed(TurnStream):
    """Chunks come by a callback that cannot wait, so it holds at most `BACKLOG` events and one step's."""

    def __init__(self) -> None:
        self._events: deque[SessionEvent | Chunk] = deque()
        self._readers = trio.lowlevel.ParkingLot()
        self._turn = trio.lowlevel.ParkingLot()
        self._ended = False

    def put(self, event: SessionEvent | Chunk) -> None:
        """Add an event, without waiting."""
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
        """Say that no more will come."""
        self._ended = True
        self._readers.unpark_all()
        self._turn.unpark_all()

    async def pace(self) -> None:
        """Wait while the reader is `BACKLOG` events behind."""
        if len(self._events) >= BACKLOG:
            await self._turn.park()

    async def receive(self) -> SessionEvent | Chunk:
        """Return the next event."""
        await trio.lowlevel.checkpoint()
        while not self._events:
            if self._ended:
                raise trio.EndOfChannel
            await self._readers.park()
        if len(self._events) <= BACKLOG and self._turn:
            self._turn.unpark()
        return self._events.popleft()

    async def receive_all(self) -> list[SessionEvent | Chunk]:
        """Return all that has come, and an empty list at the end."""
        try:
            events = [await self.receive(), *self._events]
        except trio.EndOfChannel:
            return []
        self._events.clear()
        self._turn.unpark()
        return events

    async def aclose(self) -> None:
        """Drop what is unread, and whatever comes later."""
        self._events.clear()
        self.end()
        await trio.lowlevel.checkpoint()
