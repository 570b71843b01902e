"""The `sessions` service: append-only logs, on whichever store is loaded."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Emit, SnaffleError
from snaffle.services.content import Text, well_formed
from snaffle.services.history import History
from snaffle.services.lines import Log, amend, as_title, encode, parse, title_after, title_of
from snaffle.services.llm import Request
from snaffle.services.log import (
    FORMAT,
    SessionEvent,
    SessionStart,
    SessionTitle,
    ToolCalled,
    ToolResult,
    TurnEnd,
)
from snaffle.services.store import (
    Lines,
    NewerFormat,
    NoSession,
    SessionBusy,
    SessionInfo,
    SessionStore,
    StoreError,
    Writer,
    check_id,
)
from snaffle.support.threads import in_thread

E = TypeVar("E", bound=SessionEvent)
T = TypeVar("T")

_LARGE = 256 * 1024
"""Bytes of log whose decoding would hold up the event loop for over a millisecond."""


@attrs.frozen
class Logged(Emit, name="session/event"):
    """An event has been stored."""

    event: SessionEvent


@attrs.frozen
class Hit:
    """A session's first match for a search."""

    info: SessionInfo
    seq: int
    excerpt: str
    matches: int
    """How many of its events match."""


class Session:
    """A log that this process is writing. Events are published only once they are stored."""

    def __init__(
        self, sessions: "Sessions", id: str, writer: Writer, events: Sequence[SessionEvent] = ()
    ) -> None:
        self.id = id
        self.events = list(events)
        self.history = History(events)
        self.title = title_of(events)
        self.on_stored: Callable[[SessionEvent], None] | None = None
        self._sessions = sessions
        self._writer = writer
        self._pending: list[bytes] = []
        self._stored_title = self.title
        self._flushing = trio.Lock()
        self._closed = False
        self._disposable = False

    @property
    def header(self) -> SessionStart:
        header = self.events[0]
        assert isinstance(header, SessionStart)
        return header

    def append(self, event: E, source: str) -> E:
        """Number an event and add it. It is stored at the next `flush`.

        Raises `BadEvent`, and adds nothing, if the event is not JSON or does not fit its own type.
        """
        if self._closed:
            raise StoreError(f"Session {self.id} is closed.")
        event = msgspec.structs.replace(
            event, session=self.id, seq=len(self.events) + 1, time=time.time(), source=source
        )
        if (type(event) is SessionStart) != (not self.events):
            raise StoreError("A log has one session/start event, which comes first.")
        self._pending.append(encode(event))
        self.events.append(event)
        self.history.add(event)
        self.title = title_after(self.title, event)
        return event

    async def flush(self, *, sync: bool = False) -> None:
        """Store what was appended. It cannot be cancelled, which would leave that in doubt."""
        with trio.CancelScope(shield=True):
            try:
                self._flushing.acquire_nowait()  # Saves a trip round the event loop, twice a step.
            except trio.WouldBlock:
                await self._flushing.acquire()
            try:
                if self._pending or (sync and not self._closed):
                    await self._store(sync)
            finally:
                self._flushing.release()

    def answer_open_calls(self, why: str) -> None:
        """Give each call that has no result one. A call that may have run is never run again."""
        for call in list(self.history.unanswered.values()):
            text = f"{why} while this call was running. Its outcome is unknown: check before repeating it."
            if call.call_id not in self.history.started:
                text = f"{why} before this call ran."
                self.append(ToolCalled(call.call_id, call.name, _object_in(call.arguments)), "model")
            self.append(ToolResult(call.call_id, call.name, True, (Text(text),)), "session")

    async def aclose(self) -> None:
        """Let go of the log. One that holds nothing, under an id that nobody chose, is not kept."""
        if self._closed:
            return
        self._closed = True
        with trio.CancelScope(shield=True):
            try:
                await self.flush(sync=True)
            finally:
                self._pending.clear()
                self._sessions._open.pop(self.id, None)
                await self._writer.aclose()
            if self._disposable and len(self.events) <= 1:
                await _discard(self._sessions.store, self.id)

    async def _store(self, sync: bool) -> None:
        lines, title, end = self._pending[:], self.title, len(self.events)
        await self._writer.append(lines, sync=sync, title=None if title == self._stored_title else title)
        del self._pending[: len(lines)]
        self._stored_title = title
        ctx = self._sessions._ctx
        for event in self.events[end - len(lines) : end]:
            if ctx.listening(Logged):
                ctx.emit(Logged(event))
            if self.on_stored:
                self.on_stored(event)


@attrs.define
class Sending:
    """The `on_send` of a logged request. Law 19: how middleware changed it is stored before it goes."""

    session: Session
    request: Request
    """As the log has it."""
    source: str

    async def __call__(self, outgoing: Request) -> None:
        if outgoing is not self.request:
            self.session.append(self.session.history.describe(outgoing), self.source)
            self.request = outgoing
        if self.session._pending:
            await self.session.flush()


class Sessions:
    """Methods take a whole id. `resolve` makes one of what a user typed."""

    def __init__(self, ctx: Context, store: SessionStore) -> None:
        self._ctx = ctx
        self.store = store
        self._open: dict[str, Session] = {}

    async def create(self, workspace: Path, *, id: str | None = None, parent: str | None = None) -> Session:
        """Start a session. The caller closes it."""
        chosen = new_id() if id is None else check_id(id)
        session = Session(self, chosen, await self.store.create(chosen))
        session._disposable = id is None
        async with self._starting(session):
            session.append(SessionStart(FORMAT, str(workspace), parent), "session")
        return session

    async def open(self, id: str) -> Session:
        """Take over a session, and close the turn that its last writer died in, if any."""
        writer, lines = await self.store.open(check_id(id))
        try:
            session = await _sized(lines, lambda: Session(self, id, writer, parse(id, lines).whole().events))
        except BaseException:
            await _close(writer)
            raise
        async with self._starting(session):
            if session.history.in_turn:
                session.answer_open_calls("The process ended")
                session.append(TurnEnd("interrupted"), "session")
        return session

    async def read(self, id: str) -> Sequence[SessionEvent]:
        """Return the events stored so far. Raises `Damaged` or `NewerFormat` if some cannot be read."""
        return (await self.load(id)).whole().events

    async def load(self, id: str) -> Log:
        """Return the events up to any damage, and what that is."""
        lines = await self.store.read(check_id(id))
        return await _sized(lines, lambda: parse(id, lines))

    async def follow(
        self, id: str, deliver: Callable[[Sequence[SessionEvent]], Awaitable[object]], *, after: int = 0
    ) -> NoReturn:
        """Deliver the events after seq `after`, and then new ones, whichever process writes them.

        It reads from the store at the pace of `deliver`, so a slow follower costs the writer nothing.
        """

        async def on_lines(lines: Lines) -> None:
            nonlocal after
            log = await _sized(lines, lambda: parse(id, lines, after))
            if log.events:
                after = log.events[-1].seq
                await deliver(log.events)
            log.whole()

        await self.store.follow(check_id(id), after, on_lines)

    async def list(self) -> Sequence[SessionInfo]:
        """Newest first."""
        return await self.store.list()

    async def latest(self, workspace: Path | None = None) -> str | None:
        """Return the newest conversation, leaving out subagents' and those in which nothing was said."""
        for info in await self.list():
            mine = workspace is None or info.workspace == str(workspace)
            if mine and not info.parent and (info.title or info.problem):
                return info.id
        return None

    async def resolve(self, prefix: str | None) -> str:
        """Return the id that is `prefix` or alone starts with it. None stands for the latest session."""
        if prefix is None:
            if latest := await self.latest():
                return latest
            raise NoSession("There are no sessions yet. Start one with `snaffle run`.")
        check_id(prefix)
        found = [info.id for info in await self.list() if info.id.startswith(prefix)]
        if not found:
            raise NoSession(f"There is no session {prefix}. `snaffle sessions list` shows them all.")
        if len(found) > 1 and prefix not in found:
            some = ", ".join(found[:5]) + (", …" if len(found) > 5 else "")
            raise NoSession(f"{len(found)} sessions start with {prefix}: {some}. Give more of the id.")
        return prefix if prefix in found else found[0]

    async def search(self, query: str, *, limit: int = 50) -> Sequence[Hit]:
        """Find a phrase, in any case, in what was said and in tools' arguments and results. Newest first."""
        from snaffle.services.trajectory import find

        if not query.strip():
            raise SnaffleError("Give some text to search for.")
        hits: list[Hit] = []
        for info in await self.list():
            if len(hits) >= limit:
                break
            try:
                log = await self.load(info.id)
            except StoreError:
                continue  # It was deleted meanwhile, or the listing says what is wrong with it.
            if found := await _sized(log.lines, find, log.events, query):
                hits.append(Hit(info, *found))
        return hits

    async def rename(self, id: str, title: str) -> None:
        """Works in mid-turn too, if this process is the session's writer."""
        if not (title := as_title(well_formed(title))):
            raise SnaffleError("The title is empty.")
        session = (live := self._open.get(id)) or await self.open(id)
        try:
            session.append(SessionTitle(title), "user")
            await session.flush(sync=True)
        finally:
            if not live:
                await session.aclose()

    async def fork(self, id: str, *, at: int | None = None) -> str:
        """Copy the events up to seq `at`, or up to any damage, into a new session. Returns its id."""
        log, fork = await self.load(id), new_id()
        if not log.events or (at or 0) > len(log.events) or (not at and type(log.problem) is NewerFormat):
            log.whole()
        if at is not None and not 1 <= at <= len(log.events):
            raise SnaffleError(f"Session {id} has events 1 to {len(log.events)}, and no event {at}.")

        def relabel() -> Lines:
            header, *rest = log.lines[:at]
            header = amend(header, session=fork, forked_from=id, parent=None)
            return [header, *(amend(line, session=fork) for line in rest)]

        await _fill(self.store, fork, await _sized(log.lines, relabel), title_of(log.events[:at]))
        await (await self.open(fork)).aclose()  # Ends the turn that was cut, if any.
        return fork

    async def copy(self, id: str, target: SessionStore) -> None:
        """Copy a session to another store, byte for byte. Copying it again adds what is new."""
        log = (await self.load(id)).whole()
        title = title_of(log.events)
        try:
            writer, there = await target.open(id)
        except NoSession:
            return await _fill(target, id, log.lines, title)
        try:
            if tuple(there) != tuple(log.lines[: len(there)]):
                raise SessionBusy(f"The other store has a session {id} with events that this one lacks.")
            with trio.CancelScope(shield=True):
                await writer.append(log.lines[len(there) :], sync=True, title=title)
        finally:
            await _close(writer)

    async def delete(self, id: str) -> None:
        """Raises `SessionBusy` while the session is open, here or anywhere."""
        await self.store.delete(check_id(id))

    @asynccontextmanager
    async def _starting(self, session: Session) -> AsyncIterator[None]:
        try:
            yield
            await session.flush()
        except BaseException:
            session._pending.clear()
            await session.aclose()
            raise
        self._open[session.id] = session

    async def _close_all(self) -> None:
        for session in tuple(self._open.values()):
            try:
                await session.aclose()
            except StoreError as error:
                self._ctx.report(error, f"closing of session {session.id}")


def new_id() -> str:
    return os.urandom(8).hex()


async def _sized(lines: Lines, work: Callable[..., T], *args: object) -> T:
    if len(lines) > 1000 or sum(map(len, lines)) > _LARGE:
        return await in_thread(work, *args)
    return work(*args)


async def _fill(store: SessionStore, id: str, lines: Lines, title: str) -> None:
    """Write a whole new log, and leave no part of it if that fails."""
    writer = await store.create(id)
    with trio.CancelScope(shield=True):
        try:
            try:
                await writer.append(lines, sync=True, title=title)
            finally:
                await writer.aclose()
        except StoreError:
            await _discard(store, id)
            raise


async def _close(writer: Writer) -> None:
    with trio.CancelScope(shield=True):
        await writer.aclose()


async def _discard(store: SessionStore, id: str) -> None:
    try:
        await store.delete(id)
    except StoreError:
        return  # It is only litter, and no reason to fail.


def _object_in(arguments: str) -> dict[str, object]:
    """A session must reopen even if an adapter broke its promise of a JSON object."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, object])
    except (msgspec.MsgspecError, RecursionError):
        return {}


def apply(ctx: Context, store: SessionStore) -> None:
    sessions = Sessions(ctx, store)
    ctx.defer(sessions._close_all)
    ctx.provide(Sessions, sessions)
