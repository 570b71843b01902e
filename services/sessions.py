"""The `sessions` service: append-only logs, on whichever store is loaded."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Emit
from snaffle.services.content import Text
from snaffle.services.history import History
from snaffle.services.log import FORMAT, SessionEvent, SessionStart, ToolCalled, ToolResult, TurnEnd
from snaffle.services.store import SessionStore, StoreError, Writer

E = TypeVar("E", bound=SessionEvent)


@attrs.frozen
class Logged(Emit, name="session/event"):
    """An event has been stored."""

    event: SessionEvent


class Session:
    """A log that this process is writing. Events are published only once they are stored."""

    def __init__(self, ctx: Context, id: str, writer: Writer, events: Sequence[SessionEvent]) -> None:
        self.id = id
        self.events = list(events)
        self.history = History(events)
        self.on_stored: Callable[[SessionEvent], None] | None = None
        self._ctx = ctx
        self._writer = writer
        self._stored = len(events)
        self._flushing = trio.Lock()
        self._closed = False

    @property
    def header(self) -> SessionStart:
        header = self.events[0]
        assert isinstance(header, SessionStart)
        return header

    def append(self, event: E, source: str) -> E:
        """Number an event and add it. It is stored at the next `flush`."""
        event = msgspec.structs.replace(
            event, session=self.id, seq=len(self.events) + 1, time=time.time(), source=source
        )
        self.events.append(event)
        self.history.add(event)
        return event

    async def flush(self, *, sync: bool = False) -> None:
        """Store what was appended. It cannot be cancelled, which would leave that in doubt."""
        with trio.CancelScope(shield=True):
            async with self._flushing:
                pending = self.events[self._stored :]
                await self._writer.append(pending, sync=sync)
                self._stored += len(pending)
                for event in pending:
                    self._ctx.emit(Logged(event))
                    if self.on_stored:
                        self.on_stored(event)

    def answer_open_calls(self, why: str) -> None:
        """Give each call that has no result one. A call that may have run is never run again."""
        for call in list(self.history.unanswered.values()):
            if call.call_id in self.history.started:
                text = (
                    f"{why} while this call was running. Its outcome is unknown: check before repeating it."
                )
            else:
                self.append(ToolCalled(call.call_id, call.name, msgspec.json.decode(call.arguments)), "model")
                text = f"{why} before this call ran."
            self.append(ToolResult(call.call_id, call.name, True, (Text(text),)), "session")

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        with trio.CancelScope(shield=True):
            try:
                if self._stored < len(self.events):
                    await self.flush(sync=True)
            finally:
                await self._writer.aclose()


class Sessions:
    def __init__(self, ctx: Context, store: SessionStore) -> None:
        self._ctx = ctx
        self.store = store

    async def create(self, workspace: Path, *, id: str | None = None, parent: str | None = None) -> Session:
        id = id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        session = Session(self._ctx, id, await self.store.create(id), ())
        session.append(SessionStart(FORMAT, str(workspace), parent), "session")
        return await _flushed(session)

    async def open(self, id: str) -> Session:
        """Take over a session, and close the turn that its last writer died in, if any."""
        session = Session(self._ctx, id, *await self.store.open(id))
        if not session.events:
            await session.aclose()
            raise StoreError(f"The log of session {id} is empty.")
        if session.history.in_turn:
            session.answer_open_calls("The process ended")
            session.append(TurnEnd("interrupted"), "session")
        return await _flushed(session)


async def _flushed(session: Session) -> Session:
    try:
        await session.flush()
    except BaseException:
        await session.aclose()
        raise
    return session


def apply(ctx: Context, store: SessionStore) -> None:
    ctx.provide(Sessions, Sessions(ctx, store))
