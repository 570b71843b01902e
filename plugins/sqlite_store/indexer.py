"""Adds sessions' new lines to the full-text index: a few at once, and many in the background.

A search reads the sessions that are not wholly indexed, so a delay or a failure here costs only time.
"""

import contextlib
from sqlite3 import Connection

import trio

from snaffle.plugins.sqlite_store import index
from snaffle.plugins.sqlite_store.database import Database
from snaffle.services.search import searched_texts
from snaffle.services.store import Lines, StoreError
from snaffle.support.threads import in_thread

AT_ONCE = 64 * 1024
"""Bytes of new lines that are indexed while the caller waits."""
BATCH = 1024 * 1024
"""Bytes of lines that the background task indexes in one transaction."""
WAIT = 1.0
"""Seconds for which closing a session, or the store, waits for the index. A search hands on what is left."""

_NEW = """
    SELECT sessions.key, seq, lines, CAST(text AS BLOB) FROM sessions
    JOIN texts ON session = sessions.key AND seq > indexed WHERE id = ? ORDER BY seq
"""


class Indexer:
    """Keeps the index up to date. It needs no session's lock, as a stored line never changes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._backlog: set[str] = set()
        self._wake = trio.Event()
        self._closing = False
        self._working = trio.CancelScope()

    async def update(self, session: str) -> None:
        """Index a session's new lines if they are few, or else leave them to the background task."""
        with trio.move_on_after(WAIT, shield=True):
            if not await self._index(session, AT_ONCE, partly=False):
                return
        self._defer(session)

    async def catch_up(self) -> None:
        """Hand the background task all that is not indexed, such as what another process left."""
        for session in await self._database.read(_behind):
            self._defer(session)

    async def work(self) -> None:
        """Work through the backlog, until `finish` ends that."""
        with self._working:
            while self._backlog or not self._closing:
                if not self._backlog:
                    self._wake = trio.Event()
                    await self._wake.wait()
                elif await self._index(session := self._backlog.pop(), BATCH, partly=True):
                    self._backlog.add(session)

    def finish(self) -> None:
        """Have `work` return once the backlog is empty, or after `WAIT`."""
        self._closing = True
        self._working.relative_deadline = WAIT
        self._wake.set()

    def _defer(self, session: str) -> None:
        self._backlog.add(session)
        self._wake.set()

    async def _index(self, session: str, size: int, *, partly: bool) -> bool:
        """Index about `size` bytes of new lines, and say whether more are left."""
        with contextlib.suppress(StoreError):
            key, last, more, lines = await self._database.read(_new_lines, session, size)
            if not partly and sum(map(len, lines)) >= size:
                return True
            if lines:
                texts = (text for _, text in searched_texts(lines))
                grams = await in_thread(index.grams_of, texts, abandon_on_cancel=True)
                await self._database.write(_add, key, last, grams, sync=False)
            return more
        return False


def _behind(connection: Connection) -> list[str]:
    return [id for (id,) in connection.execute("SELECT id FROM sessions WHERE indexed < lines")]


def _new_lines(connection: Connection, session: str, size: int) -> tuple[int, int, bool, Lines]:
    """Return the session's key, the last line's seq, whether more follow, and lines of about `size` bytes."""
    key, seq, count, lines = 0, 0, 0, []
    for key, seq, count, line in connection.execute(_NEW, [session]):  # noqa: B007
        lines.append(line)
        if (size := size - len(line)) <= 0:
            break
    return key, seq, seq < count, lines


def _add(connection: Connection, key: int, last: int, grams: list[int]) -> None:
    # A session that was deleted meanwhile has no row, and must leave nothing in the index.
    if connection.execute(
        "UPDATE sessions SET indexed = max(indexed, ?) WHERE key = ?", [last, key]
    ).rowcount:
        index.add(connection, key, grams)
