"""Whoever watches a turn: the caller's `on_event`, or the reader of a stream."""

from collections.abc import Awaitable, Callable

import msgspec

from snaffle.services.agents import OnEvent
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent


class Watcher(msgspec.Struct, eq=False):
    """Passes on a turn's events. An `on_event` that raises stops the turn, and its error is kept."""

    _on_event: OnEvent | None
    _stop: Callable[[], None]
    _pace: Callable[[], Awaitable[None]] | None
    error: Exception | None = None

    def show(self, event: SessionEvent | Chunk) -> None:
        """Pass on one event."""
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:
                self._on_event, self.error = None, error
                self._stop()

    async def caught_up(self) -> None:
        """Wait until the reader is ready for another step's events."""
        if self._pace:
            await self._pace()
