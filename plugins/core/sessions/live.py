"""A log that this process is writing, and the closing of a turn that was cut short."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec
import trio

from snaffle.kernel import Context
from snaffle.services.content import Text
from snaffle.services.events import Events
from snaffle.services.history import History
from snaffle.services.lines import encode, title_after, title_of
from snaffle.services.log import (
    SessionEvent,
    SessionFormat,
    SessionStart,
    SessionTitle,
    ToolCalled,
    ToolResult,
    TurnEnd,
    UserMessage,
    UserUnqueued,
    format_of,
)
from snaffle.services.sessions import Logged
from snaffle.services.store import StoreError, Writer
from snaffle.support.spool import Spool
from snaffle.support.threads import in_bare_thread

E = TypeVar("E", bound=SessionEvent)
_NO_SHIELD = contextlib.nullcontext()


class LiveSession:
    """The default `Session`. `on_closed` is awaited once, after the writer has been closed.

    `lines` has one line for each of the stored `events`, and gets those that are stored later.
    """

    def __init__(
        self,
        ctx: Context,
        id: str,
        writer: Writer,
        lines: Spool,
        events: Iterable[SessionEvent],
        on_closed: Callable[["LiveSession"], Awaitable[None]],
    ) -> None:
        self.id = id
        self.events = Events(lines, events)
        self.history = History(self.events, log=self.events)
        self.title = title_of(self.events.select(UserMessage, SessionTitle))
        self.on_stored: Callable[[SessionEvent], None] | None = None
        self._ctx = ctx
        self._on_closed = on_closed
        self._writer = writer
        # Only its own class can say so, as a subclass or a wrapper may add an await.
        self._ignores_cancellation = vars(type(writer)).get("ignores_cancellation", False)
        self._lines = lines
        self._pending: list[bytes] = []
        self._stored_title = self.title
        self._flushing = trio.Lock()
        self._closed = False

    @property
    def header(self) -> SessionStart:
        """The first event."""
        header = self.events[0]
        assert isinstance(header, SessionStart)
        return header

    def append(self, event: E, source: str) -> E:
        """Number an event and add it. It is stored at the next `flush`.

        Raises `BadEvent`, and adds nothing, if the event is not JSON or does not fit its own type.
        """
        if self._closed:
            raise StoreError(f"Session {self.id} is closed.")
        seq = len(self.events) + 1
        event = msgspec.structs.replace(event, session=self.id, seq=seq, time=time.time(), source=source)
        if (type(event) is SessionStart) != (seq == 1):
            raise StoreError("A log has one session/start event, which comes first.")
        line = encode(event)
        if (needed := format_of(event)) > self.history.format:
            self.append(SessionFormat(needed), "session")
            return self.append(event, source)
        self._pending.append(line)
        self.events.append(event)
        self.history.add(event)
        self.title = title_after(self.title, event)
        return event

    async def flush(self, *, sync: bool = False) -> None:
        """Store what was appended. It cannot be cancelled, which would leave that in doubt."""
        if not (self._pending or sync):
            return
        try:
            self._flushing.acquire_nowait()  # Saves a trip round the event loop, twice a step.
        except trio.WouldBlock:
            with trio.CancelScope(shield=True):
                await self._flushing.acquire()
        try:
            if self._pending or (sync and not self._closed):
                with _NO_SHIELD if self._ignores_cancellation else trio.CancelScope(shield=True):
                    await self._store(sync)
        finally:
            self._flushing.release()

    def answer_open_calls(self, why: str) -> None:
        """Give each call that has no result one. A call that may have run is never run again."""
        history = self.history
        for inner in reversed(list(history.nested.values())):
            text = Text(f"{why} {self._state_of(inner.call_id)}")
            self.append(ToolResult(inner.call_id, inner.name, True, (text,), parent=inner.parent), "session")
        for call in list(history.unanswered.values()):
            if call.call_id not in history.started and call.call_id not in history.waiting:
                arguments = _object_in(call.arguments)
                self.append(ToolCalled(call.call_id, call.name, arguments, waiting=True), "model")
            text = Text(f"{why} {self._state_of(call.call_id)}")
            self.append(ToolResult(call.call_id, call.name, True, (text,)), "session")

    def end_cut_turn(self, *, forked: bool = False) -> None:
        """End the turn that the log stops in, if any: its writer died, or it was `forked` from there.

        Messages that were waiting and calls that were put off belong to the original, so a fork drops them.
        """
        for seq in list(self.history.queued) if forked else ():
            self.append(UserUnqueued(seq), "session")
        if self.history.in_turn or forked:
            self.answer_open_calls("The session was forked" if forked else "The process ended")
        if self.history.in_turn:
            self.append(TurnEnd("interrupted", "The session was forked here." if forked else ""), "session")

    async def aclose(self) -> None:
        """Store what is left, and let go of the log."""
        if self._closed:
            return
        self._closed = True
        with trio.CancelScope(shield=True):
            try:
                await self.flush(sync=True)
            finally:
                self._pending.clear()
                try:
                    await self._writer.aclose()
                finally:
                    await self._on_closed(self)

    async def abandon(self) -> None:
        """Let go of the log without storing what is left."""
        self._pending.clear()
        await self.aclose()

    def _state_of(self, call_id: str) -> str:
        if call_id in self.history.started:
            return "while this call was running. Its outcome is unknown: check before repeating it."
        if not (paused := self.history.paused.get(call_id)):
            return "before this call ran."
        done = "It had started, and did not finish." if paused.started else "It did not run."
        return f"while this call waited for the user, so it was given up. {done}"

    async def _store(self, sync: bool) -> None:
        lines, title, end = self._pending[:], self.title, len(self.events)
        await self._writer.append(lines, sync=sync, title=None if title == self._stored_title else title)
        del self._pending[: len(lines)]
        self._lines.extend(lines)
        self._stored_title = title
        ctx = self._ctx
        for event in self.events[end - len(lines) : end]:
            if ctx.listening(Logged):
                ctx.emit(Logged(event))
            if self.on_stored:
                self.on_stored(event)
        if self._lines.due:
            self.events.release()
            await in_bare_thread(self._lines.spill)


def _object_in(arguments: str) -> dict[str, object]:
    """A session must reopen even if an adapter broke its promise of a JSON object."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, object])
    except (msgspec.MsgspecError, RecursionError):
        return {}
