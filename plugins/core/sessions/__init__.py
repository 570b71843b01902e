"""The default `sessions` service: append-only logs, on whichever store is loaded."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import accumulate
from pathlib import Path
from typing import NoReturn, TypeVar

import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.plugins.core.sessions import deleting
from snaffle.plugins.core.sessions.live import LiveSession
from snaffle.services.content import well_formed
from snaffle.services.host import Host, Notice
from snaffle.services.lines import Log, amend, as_title, checked_events, parse, title_of
from snaffle.services.log import (
    AgentSetup,
    SessionEvent,
    SessionFormat,
    SessionStart,
    SessionTitle,
)
from snaffle.services.metadata import Metadata, MetadataIndex, checked, entries
from snaffle.services.search import Hit, SearchableStore, find
from snaffle.services.sessions import Deleted, Session, Sessions, new_id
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
    reach_of,
    with_subagents,
)
from snaffle.support.spool import Spool
from snaffle.support.threads import in_thread

T = TypeVar("T")

_LARGE = 256 * 1024
"""Bytes of log whose decoding would hold up the event loop for over a millisecond."""


class StoredSessions:
    """The default `Sessions`."""

    def __init__(self, ctx: Context, store: SessionStore, home: Path | None) -> None:
        self._ctx = ctx
        self._home = home
        self.store = store
        self._open: dict[str, LiveSession] = {}
        self._gone_with_parent: set[str] = set()
        """A loop that deletes each session of a listing comes to these later, and that is no error."""

    async def create(
        self,
        workspace: Path,
        *,
        id: str | None = None,
        parent: str | None = None,
        metadata: Metadata | None = None,
    ) -> Session:
        """Start a session. The caller closes it."""
        header = SessionStart(
            1, str(workspace), parent, metadata={} if metadata is None else checked(metadata)
        )
        chosen = new_id() if id is None else check_id(id)
        on_closed = self._discard_if_empty if id is None else self._forget
        writer = await self.store.create(chosen)
        session = LiveSession(self._ctx, chosen, writer, self._spool(), (), on_closed)
        async with self._starting(session):
            session.append(header, "session")
        return session

    async def open(self, id: str) -> Session:
        """Take over a session, and close the turn that its last writer died in, if any."""
        return await self._take_over(id)

    async def _take_over(self, id: str, *, forked: bool = False) -> Session:
        writer, lines = await self.store.open(check_id(id))
        try:
            session = await _sized(lines, self._resume, id, writer, lines)
        except BaseException:
            await _close(writer)
            raise
        async with self._starting(session):
            session.end_cut_turn(forked=forked)
        return session

    def _resume(self, id: str, writer: Writer, lines: Lines) -> LiveSession:
        if isinstance(lines, Spool) and all(map(bytes.strip, lines)):
            spool = lines
        else:
            spool = self._spool().fill(filter(bytes.strip, lines))
        events = (event for event, _ in checked_events(id, lines))
        return LiveSession(self._ctx, id, writer, spool, events, self._forget)

    def _spool(self) -> Spool:
        """A store that is only in this process's memory may be meant to leave no trace on the disk."""
        return Spool(self._home, on_disk=reach_of(self.store) != "process")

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

    async def list(self, *, metadata: Metadata | None = None) -> Sequence[SessionInfo]:
        """Return every session, or those that have all the entries of `metadata`. Newest first."""
        store = self.store
        if metadata is None or not (wanted := checked(metadata)):
            return await store.list()
        found = await (store.list_by_metadata(wanted) if isinstance(store, MetadataIndex) else store.list())
        needed = entries(wanted)
        return [info for info in found if needed <= entries(info.metadata)]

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

    async def search(self, query: str, *, limit: int | None = None) -> Sequence[Hit]:
        """Find a phrase, in any case, in what was said and in tools' arguments and results. Newest first."""
        if not query.strip():
            raise SnaffleError("Give some text to search for.")
        if isinstance(self.store, SearchableStore):
            return await self.store.search_text(query, limit)
        hits: list[Hit] = []
        for info in await self.list():
            if limit is not None and len(hits) >= limit:
                break
            try:
                lines = await self.store.read(info.id)
            except NoSession:
                continue  # It was deleted meanwhile.
            except StoreError as error:
                if not info.problem:
                    raise  # The store has failed, and "no match" would not be true.
                self._ctx.emit(Notice(f"Session {info.id} was not searched. {error}", "warning"))
                continue
            if found := await _sized(lines, find, lines, query):
                hits.append(Hit(info, *found))
        return hits

    async def rename(self, id: str, title: str) -> None:
        """Set the title. This works in mid-turn too, if this process is the session's writer."""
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
        await (await self._take_over(fork, forked=True)).aclose()  # Ends the turn that was cut, if any.
        if at is None and log.problem:
            cut = f"Session {id} is damaged, so the fork has only its first {len(log.events)} events."
            self._ctx.emit(Notice(cut, "warning"))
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

    async def delete(self, id: str, *more: str) -> Sequence[str]:
        """Delete sessions with their subagents'. Those go first, so that a second try can find the rest."""
        named, listing = {check_id(each) for each in (id, *more)}, await self.list()
        gone = (named & self._gone_with_parent).difference(info.id for info in listing)
        ids = with_subagents(sorted(named - gone), listing)
        await deleting.prepare(self.store, ids, self._home)
        self._gone_with_parent -= named
        with trio.CancelScope(shield=True):
            for each in ids:
                await self.store.delete(each)
                if each not in named:
                    self._gone_with_parent.add(each)
                self._ctx.emit(Deleted(each))
        return ids

    @asynccontextmanager
    async def _starting(self, session: LiveSession) -> AsyncIterator[None]:
        try:
            yield
            await session.flush()
        except BaseException:
            await session.abandon()
            raise
        self._open[session.id] = session

    async def _forget(self, session: LiveSession) -> None:
        if self._open.get(session.id) is session:
            del self._open[session.id]

    async def _discard_if_empty(self, session: LiveSession) -> None:
        """A log that holds nothing, under an id that nobody chose, is not kept."""
        await self._forget(session)
        if all(isinstance(event, SessionStart | SessionFormat | AgentSetup) for event in session.events):
            await _discard(self.store, session.id)

    async def close_all(self) -> None:
        """Close every session that is still open."""
        for session in tuple(self._open.values()):
            try:
                await session.aclose()
            except StoreError as error:
                self._ctx.report(error, f"closing of session {session.id}")


async def _sized(lines: Lines, work: Callable[..., T], *args: object) -> T:
    if len(lines) > 1000 or any(size > _LARGE for size in accumulate(map(len, lines))):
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


def apply(ctx: Context, store: SessionStore, host: Host | None) -> None:
    """Provide `Sessions`."""
    sessions = StoredSessions(ctx, store, host.home if host else None)
    ctx.defer(sessions.close_all)
    ctx.provide(Sessions, sessions)
