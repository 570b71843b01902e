"""A session's row names the process that holds it and that writer's fence, which every append must match."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any, NoReturn
from uuid import uuid4

import psycopg
import trio

from snaffle.kernel import ungroup
from snaffle.plugins.postgres_store.database import Database, explain
from snaffle.plugins.postgres_store.presence import Presence
from snaffle.plugins.postgres_store.schema import migrate
from snaffle.services.following import follow_by_polling
from snaffle.services.lines import summarise
from snaffle.services.store import Lines, NoSession, SessionBusy, SessionInfo, check_id
from snaffle.support.spool import Spool
from snaffle.support.threads import in_thread

_FREE = """
    CASE WHEN s.holder IS NULL OR s.fence = %(fence)s OR s.fence = ANY(%(unreleased)s::uuid[]) THEN true
         WHEN s.holder = %(holder)s THEN false
         ELSE pg_try_advisory_xact_lock_shared(s.holder) END
"""
_CREATE = f"""
    INSERT INTO snaffle_sessions AS s (id, holder, fence) VALUES (%(id)s, %(holder)s, %(fence)s)
    ON CONFLICT (id) DO UPDATE SET holder = %(holder)s, fence = %(fence)s WHERE s.lines = 0 AND {_FREE}
    RETURNING true
"""
_OPEN = f"""
    WITH taken AS (
        UPDATE snaffle_sessions s SET holder = %(holder)s, fence = %(fence)s
        WHERE id = %(id)s AND lines > 0 AND {_FREE} RETURNING 1
    )
    SELECT EXISTS (TABLE taken) FROM snaffle_sessions WHERE id = %(id)s AND lines > 0
"""
# `lines >= start` refuses to leave a gap, as it would on a standby that was promoted without our last lines.
_APPEND = """
    WITH held AS (
        UPDATE snaffle_sessions
        SET updated = now(), lines = greatest(lines, %(end)s::bigint),
            title = coalesce(%(title)s::bytea, title)
        WHERE id = %(id)s AND fence = %(fence)s AND lines >= %(start)s::bigint RETURNING key
    ), added AS (
        INSERT INTO snaffle_events SELECT key, %(start)s::bigint + n, line
        FROM held, unnest(%(lines)b::bytea[]) WITH ORDINALITY AS given (line, n) ON CONFLICT DO NOTHING
    )
    TABLE held
"""
_READ = """
    SELECT key, line FROM snaffle_sessions
    LEFT JOIN snaffle_events ON session = key AND seq > %(after)s::bigint
    WHERE id = %(id)s AND lines > 0 ORDER BY seq
"""
_PAGE = """
    SELECT line, lines FROM (
        SELECT seq, line, lines, sum(length(line)) OVER (ORDER BY seq) - length(line) AS start
        FROM snaffle_sessions JOIN snaffle_events ON session = key
        WHERE id = %(id)s AND seq > %(after)s::bigint AND seq <= %(after)s::bigint + 10000
    ) page WHERE start < %(size)s::bigint ORDER BY seq
"""
_PAGE_SIZE = 4 * 2**20
"""Bytes of a log that are fetched at a time, when it is opened."""
_LIST = """
    SELECT id, line, date_part('epoch', updated), title
    FROM snaffle_sessions JOIN snaffle_events ON session = key AND seq = 1 ORDER BY updated DESC
"""
_DELETE = "DELETE FROM snaffle_sessions WHERE id = %(id)s AND fence = %(fence)s RETURNING 1"


class PostgresWriter:
    """The right to append to one session, once `claim` has won it."""

    def __init__(self, database: Database, presence: Presence, session: str) -> None:
        self._database = database
        self._presence = presence
        self._session = check_id(session)
        self._fence = uuid4()
        self.count = 0

    async def claim(self, statement: str) -> bool | None:
        """Say whether the session is now ours, or None if the statement found no row."""
        try:
            rows = await self.run(
                statement, holder=self._presence.key, unreleased=[*self._presence.unreleased.copy()]
            )
        except BaseException:
            self._presence.release_later(self._session, self._fence)  # Only the answer may have been lost.
            raise
        return rows[0][0] if rows else None

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        """Every append is a synchronous commit, so `sync` has nothing to add."""
        if not lines and title is None:
            return
        end, named = self.count + len(lines), None if title is None else title.encode()
        if not await self.run(_APPEND, lines=list(lines), start=self.count, end=end, title=named):
            raise SessionBusy(f"This process has lost its lock on session {self._session}. Open it again.")
        self.count = end

    async def aclose(self) -> None:
        """Let go of the session: now, or as soon as the database is back."""
        await self._presence.release(self._session, self._fence)

    async def run(self, statement: str, **values: Any) -> Sequence[tuple[bool]]:
        """Run a statement that takes this session's id and this writer's fence."""
        return await self._database.run(statement, id=self._session, fence=self._fence, **values)


class PostgresStore:
    """A `SessionStore` that any number of machines can share. `open_store` makes one."""

    def __init__(self, database: Database, presence: Presence) -> None:
        self._database = database
        self._presence = presence

    async def create(self, session: str) -> PostgresWriter:
        """Start an empty log."""
        writer = PostgresWriter(self._database, self._presence, session)
        if not await writer.claim(_CREATE):
            raise SessionBusy(f"There is already a session {session}.")
        return writer

    async def open(self, session: str) -> tuple[PostgresWriter, Lines]:
        """Lock a log, and then read it."""
        writer = await self._lock(session)
        try:
            lines, more = Spool(), True
            while more:
                rows = await self._database.run(_PAGE, id=session, after=len(lines), size=_PAGE_SIZE)
                lines.extend([line for line, _ in rows])
                if lines.due:
                    await in_thread(lines.spill)
                more = bool(rows) and len(lines) < rows[0][1]
        except BaseException:
            await writer.aclose()
            raise
        writer.count = len(lines)
        return writer, lines

    async def read(self, session: str) -> Lines:
        """Return the lines so far."""
        return (await self._read(session, 0))[1]

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Poll for new lines. NOTIFY would make all writers' commits queue for one lock."""
        await follow_by_polling(self._read, session, after, deliver)

    async def list(self) -> Sequence[SessionInfo]:
        """List the sessions, newest first."""
        rows = await self._database.run(_LIST)
        return await in_thread(
            lambda: [summarise(id, [header], updated, title.decode()) for id, header, updated, title in rows]
        )

    async def delete(self, session: str) -> None:
        """Delete a session's rows."""
        writer = await self._lock(session)
        try:
            await writer.run(_DELETE)
        finally:
            await writer.aclose()

    async def _lock(self, session: str) -> PostgresWriter:
        writer = PostgresWriter(self._database, self._presence, session)
        if (taken := await writer.claim(_OPEN)) is None:
            raise NoSession(f"There is no session {session}.")
        if not taken:
            raise SessionBusy(f"Session {session} is open elsewhere. Close it there, or fork it.")
        return writer

    async def _read(self, session: str, after: int) -> tuple[int, Lines]:
        """Also return the row's key, which tells a session from a later one under the same id."""
        if not (rows := await self._database.run(_READ, id=check_id(session), after=after)):
            raise NoSession(f"There is no session {session}.")
        return rows[0][0], [line for _, line in rows if line is not None]


@asynccontextmanager
async def open_store(database: Database, lease: float) -> AsyncIterator[PostgresStore]:
    """Raises at once if the database cannot be used, as a wrong address is likelier than a restart."""
    with closing(database), closing(Presence(database, lease)) as presence:
        try:
            await in_thread(migrate, await in_thread(presence.connect))
            await in_thread(presence.renew)
        except psycopg.Error as error:
            raise explain(error) from None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(presence.keep)
                yield PostgresStore(database, presence)
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
