"""The channel behind `agent.stream`, for trio and for asyncio: the one place where a turn's events wait."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import trio

from snaffle.kernel import Unloaded
from snaffle.services.agents import Agent, TurnStream
from snaffle.services.llm import ReasoningDelta, TextDelta
from snaffle.services.log import ToolCalled, ToolResult, ToolStarted
from snaffle.services.streams import StreamEvent, ToolProgress
from snaffle.services.tools import Progress

BACKLOG = 256
"""Unread events at which the turn waits for its reader before it asks the model again."""
MAX_PROGRESS = 1_000_000
"""Characters of unread progress beyond which more is dropped, as a tool cannot be made to wait."""


class Feed(TurnStream[Any]):
    """Chunks come by a callback that cannot wait, so it holds at most `BACKLOG` events and one step's."""

    def __init__(self) -> None:
        self._events: deque[StreamEvent] = deque()
        self._readers = trio.lowlevel.ParkingLot()
        self._turn = trio.lowlevel.ParkingLot()
        self._ended = False
        self._join_at = 2 * BACKLOG
        self._running: set[str] = set()
        self._unread_progress = 0
        # For a reader in another thread.
        self._lock = threading.Lock()
        self._token = trio.lowlevel.current_trio_token()
        self._wake: Callable[[bool], object] | None = None

    @contextlib.contextmanager
    def showing_progress(self, agent: Agent) -> Iterator[None]:
        """Add the progress of this turn's calls for the length of the block."""

        def show(event: Progress) -> None:
            call = event.call
            if call.agent is agent and call.call_id in self._running and self._unread_progress < MAX_PROGRESS:
                self.put(ToolProgress(call.call_id, call.name, event.text))

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Unloaded):  # The agent is closed, and its turn will say so.
                stack.callback(agent.ctx.on(Progress, show).undo)
            yield

    def put(self, event: StreamEvent) -> None:
        """Add an event, without waiting."""
        if self._ended:
            return
        with self._lock:
            first = not self._events
            if type(event) is not TextDelta:
                self._note(event)
            self._events.append(event)
            if len(self._events) >= self._join_at:
                self._join_latest()
        if self._wake:
            if first:
                self._wake(False)
        elif self._readers:
            self._readers.unpark()

    def end(self) -> None:
        """Say that no more will come."""
        with self._lock:
            self._ended, wake, self._wake = True, self._wake, None
        if wake:
            wake(True)
        self._readers.unpark_all()
        self._turn.unpark_all()

    async def pace(self) -> None:
        """Wait while the reader is `BACKLOG` events behind."""
        if len(self._events) >= BACKLOG:
            if self._wake:
                self._wake(True)
            await self._turn.park()

    async def receive(self) -> StreamEvent:
        """Return the next event."""
        await trio.lowlevel.checkpoint()
        while not self._events:
            if self._ended:
                raise trio.EndOfChannel
            await self._readers.park()
        if len(self._events) <= BACKLOG and self._turn:
            self._turn.unpark()
        if type(event := self._events.popleft()) is ToolProgress:
            self._unread_progress -= len(event.text)
        return event

    async def receive_all(self) -> list[StreamEvent]:
        """Return all that has come, and an empty list at the end."""
        try:
            return [await self.receive(), *self._drain()]
        except trio.EndOfChannel:
            return []

    def take(self, wake: Callable[[bool], object]) -> list[StreamEvent] | None:
        """Return all that has come. It wakes the kernel's thread only if the turn may be waiting."""
        with self._lock:
            if self._ended or self._events:
                return self._drain()
            self._wake = wake
            return None

    async def aclose(self) -> None:
        """Drop what is unread, and whatever comes later."""
        with self._lock:
            self._events.clear()
        self.end()
        await trio.lowlevel.checkpoint()

    def _note(self, event: StreamEvent) -> None:
        if isinstance(event, ToolCalled | ToolStarted):
            self._running.add(event.call_id)
        elif isinstance(event, ToolResult):
            self._running.discard(event.call_id)
        elif isinstance(event, ToolProgress):
            self._unread_progress += len(event.text)

    def _join_latest(self) -> None:
        """Join the latest pieces of each text, so that they take little more memory than the text does."""
        latest: list[Any] = [self._events.pop() for _ in range(BACKLOG)]
        for _, run in itertools.groupby(reversed(latest), _text_key):
            first, *rest = run
            if rest:
                first = msgspec.structs.replace(
                    first, text=first.text + "".join([each.text for each in rest])
                )
            self._events.append(first)
        self._join_at = len(self._events) + BACKLOG

    def _drain(self) -> list[StreamEvent]:
        events, self._unread_progress, self._join_at = list(self._events), 0, 2 * BACKLOG
        self._events.clear()
        if len(events) >= BACKLOG:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._turn.unpark)
        return events


def _text_key(event: StreamEvent) -> object:
    """Return what neighbours share if they are pieces of one text."""
    if type(event) is TextDelta or type(event) is ReasoningDelta:
        return type(event)
    return event.call_id if type(event) is ToolProgress else object()
