"""The store and its writers. A writer holds the lock of a file that is named after its session."""

import contextlib
import json
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import NoReturn

import trio

from snaffle.kernel import ungroup
from snaffle.plugins.sqlite_store import erasing, index
from snaffle.plugins.sqlite_store.database import Database
from snaffle.plugins.sqlite_store.indexer import Indexer
from snaffle.services.following import follow_by_polling
from snaffle.services.lines import summarise
from snaffle.services.metadata import Metadata, entries
from snaffle.services.search import Hit, find
from snaffle.services.store import Lines, NoSession, Reach, SessionBusy, SessionInfo, StoreError, check_id
from snaffle.support.file_locks import LockedFile
from snaffle.support.spool import Spool
from snaffle.support.threads import in_thread

POLL = 0.1
"""Seconds between attempts to empty the write-ahead log."""

ERASE_PATIENCE = 30.0
"""Seconds for which a delete waits for readers that can still see the session."""

_LINES = "SELECT CAST(text AS BLOB) FROM texts WHERE session = ? AND seq > ? ORDER BY seq"
_INFO = """
    SELECT id, CAST(header.text AS BLOB), updated, CAST(coalesce(title.text, '') AS BLOB) FROM sessions
    CROSS JOIN texts header ON header.session = sessions.key AND header.seq = 1
    LEFT JOIN texts title ON title.key = sessions.title
"""
_BY_METADATA = """
    WHERE sessions.key IN (
        SELECT session FROM json_each(?) CROSS JOIN metadata ON entry = value
        GROUP BY session HAVING count(*) = ?
    ) ORDER BY +updated DESC
"""


class SqliteWriter:
    """The right to append to one session. Raises `SessionBusy` if someone else has it."""

    def __init__(self, database: Database, indexer: Indexer, session: str) -> None:
        self.count = 0
        """How many lines are stored."""
        self._database = database
        self._indexer = indexer
        self._session = check_id(session)
        self._synced = True
        with database.explained():
            try:
                self._lock = LockedFile(database.locks / session, create=True)
            except BlockingIOError:
                raise SessionBusy(
                    f"Session {session} is open elsewhere. Close it there, or fork it."
                ) from None

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        """Store the lines in one transaction."""
        if self._lock.closed:
            raise StoreError(f"Session {self._session} is closed.")
        if lines or (self.count and (title is not None or (sync and not self._synced))):
            await self._database.write(_append, self._session, self.count, lines, title, sync=sync)
            self.count, self._synced = self.count + len(lines), sync

    async def aclose(self) -> None:
        """Let go, and index what is new, which spares each step that work."""
        held = self.count and not self._lock.closed
        self.unlock()
        if held:
            await self._indexer.update(self._session)

    def unlock(self) -> None:
        """Let go at once."""
        if not self._lock.closed:
            with contextlib.suppress(OSError):
                (self._database.locks / self._session).unlink()
            self._lock.close()


class SqliteStore:
    """A `SessionStore` in one file, with indexes of its text and metadata. `open_store` makes one."""

    reach: Reach = "machine"

    def __init__(self, database: Database, indexer: Indexer) -> None:
        self._database = database
        self._indexer = indexer
        self._searching = trio.CapacityLimiter(2)
        """Leaves most of the database's readers to the sessions that are running."""

    async def create(self, session: str) -> SqliteWriter:
        """Start a log. It gets its row with its first line."""
        with contextlib.suppress(SessionBusy), contextlib.ExitStack() as on_failure:
            writer = SqliteWriter(self._database, self._indexer, session)
            on_failure.callback(writer.unlock)
            if not await self._database.read(_exists, session):
                on_failure.pop_all()
                return writer
        raise SessionBusy(f"There is already a session {session}.")

    async def open(self, session: str) -> tuple[SqliteWriter, Lines]:
        """Lock a log, and then read it."""
        writer = SqliteWriter(self._database, self._indexer, session)
        try:
            lines = await self._database.read(_spooled, session, self._database.file.parent)
        except BaseException:
            writer.unlock()
            raise
        writer.count = len(lines)
        return writer, lines

    async def read(self, session: str) -> Lines:
        """Return the lines so far."""
        return (await self._database.read(_read, check_id(session), 0))[1]

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Poll for new lines."""
        read = self._database.read
        await follow_by_polling(lambda id, seq: read(_read, id, seq), check_id(session), after, deliver)

    async def list(self) -> Sequence[SessionInfo]:
        """List the sessions, newest first."""
        return await self._database.read(_infos, "ORDER BY updated DESC")

    async def list_by_metadata(self, metadata: Metadata) -> Sequence[SessionInfo]:
        """List the sessions that have the hash of each entry."""
        hashes = _hashes(metadata)
        return await self._database.read(_infos, _BY_METADATA, json.dumps(hashes), len(hashes))

    async def search_text(self, query: str, limit: int | None) -> Sequence[Hit]:
        """Search only the logs that the index cannot rule out."""
        async with self._searching:
            hits = await self._database.read(_search, query, limit)
        await self._indexer.catch_up()
        return hits

    async def delete(self, session: str) -> None:
        """Delete a session, and leave none of its text in any of the store's files."""
        writer = SqliteWriter(self._database, self._indexer, session)
        try:
            await trio.lowlevel.checkpoint()
            with trio.CancelScope(shield=True):
                count = await self._database.write(_delete, session, sync=True)
                await self._database.maintain(erasing.reclaim)
                await self._empty_wal(session, wait=count > 1)  # A header alone is not worth waiting for.
        finally:
            writer.unlock()

    async def _empty_wal(self, session: str, *, wait: bool) -> None:
        deadline = trio.current_time() + ERASE_PATIENCE
        while not await self._database.maintain(erasing.empty_wal) and wait:
            if trio.current_time() > deadline:
                raise StoreError(
                    f"Session {session} is deleted, but its text is still on the disk, as another program is"
                    f" reading {self._database.file}. It goes once all programs have closed that file."
                )
            await trio.sleep(POLL)


@contextlib.asynccontextmanager
async def open_store(file: Path) -> AsyncIterator[SqliteStore]:
    """Open the store in `file`, which is made if it is missing.

    async with open_store(Path("sessions.db")) as store:
        await harness.sessions.copy(session, store)
    """
    async with contextlib.aclosing(await in_thread(Database, file)) as database:
        indexer = Indexer(database)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(indexer.work)
                yield SqliteStore(database, indexer)
                indexer.finish()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None


def _exists(connection: Connection, session: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM sessions WHERE id = ?", [session]).fetchall())


def _row(connection: Connection, session: str) -> tuple[int, int]:
    """Return a session's key and its number of lines."""
    rows = connection.execute("SELECT key, lines FROM sessions WHERE id = ?", [session]).fetchall()
    if not rows:
        raise NoSession(f"There is no session {session}.")
    [(key, lines)] = rows
    return key, lines


def _lines(connection: Connection, key: int, after: int) -> Lines:
    return [line for (line,) in connection.execute(_LINES, [key, after])]


def _spooled(connection: Connection, session: str, folder: Path) -> Lines:
    key, _ = _row(connection, session)
    return Spool(folder).fill(line for (line,) in connection.execute(_LINES, [key, 0]))


def _read(connection: Connection, session: str, after: int) -> tuple[int, Lines]:
    """Also return the key, which tells a session from a later one under the same id."""
    key, count = _row(connection, session)
    return key, _lines(connection, key, min(after, count))


def _append(connection: Connection, session: str, start: int, lines: Lines, title: str | None) -> None:
    if not start:
        connection.execute("INSERT OR IGNORE INTO sessions (id) VALUES (?)", [session])
    key, count = _row(connection, session)
    # A commit that failed may have been stored all the same. Any other lines are a second writer's.
    if count != start and (count < start or _lines(connection, key, start) != list(lines[: count - start])):
        raise SessionBusy(f"This process has lost its lock on session {session}. Open it again.")
    insert = "INSERT OR IGNORE INTO texts (session, seq, text) VALUES (?, ?, ?)"
    connection.executemany(insert, ((key, seq, line) for seq, line in enumerate(lines, start + 1)))
    if not start:
        rows = ((entry, key) for entry in _hashes(summarise(session, lines[:1], 0).metadata))
        connection.executemany("INSERT OR IGNORE INTO metadata VALUES (?, ?)", rows)
    named = None if title is None else connection.execute(insert, [key, None, title.encode()]).lastrowid
    connection.execute(
        "UPDATE sessions SET lines = ?, updated = ?, title = coalesce(?, title) WHERE key = ?",
        [start + len(lines), time.time(), named, key],
    )


def _hashes(metadata: Metadata) -> list[int]:
    return list({zlib.crc32(entry) for entry in entries(metadata)})


def _infos(connection: Connection, clause: str, *values: object) -> list[SessionInfo]:
    rows = connection.execute(f"{_INFO} {clause}", values)
    return [
        summarise(id, [line], updated, title.decode(errors="replace")) for id, line, updated, title in rows
    ]


def _search(connection: Connection, query: str, limit: int | None) -> list[Hit]:
    hits: list[Hit] = []
    left = index.candidates(connection, query)
    for (key,) in connection.execute("SELECT key FROM sessions ORDER BY updated DESC"):
        if not left or (limit is not None and len(hits) >= limit):
            break
        if key in left:
            left.remove(key)
            trio.from_thread.check_cancelled()
            if found := find(_lines(connection, key, 0), query):
                hits += [Hit(info, *found) for info in _infos(connection, "WHERE sessions.key = ?", key)]
    return hits


def _delete(connection: Connection, session: str) -> int:
    """Return how many lines the session had."""
    key, count = _row(connection, session)
    erasing.erase(connection, key)
    return count
