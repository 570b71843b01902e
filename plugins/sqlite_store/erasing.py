"""Deletes a session so that none of its text stays in the file or its write-ahead log.

When SQLite deletes rows it moves their neighbours, and a move can leave a copy that not even `secure_delete`
clears. So a session's texts are overwritten with zeros where they lie. The rows go later, many at a time,
when the whole file is rewritten.
"""

import contextlib
import sqlite3

from snaffle.plugins.sqlite_store import index
from snaffle.plugins.sqlite_store.database import PATIENCE


def erase(connection: sqlite3.Connection, session: int) -> None:
    """Remove the session with this key, and overwrite its texts."""
    connection.execute("UPDATE texts SET text = zeroblob(length(text)) WHERE session = ?", [session])
    connection.execute(
        "INSERT INTO erased SELECT :key, total(length(text)) FROM texts WHERE session = :key",
        {"key": session},
    )
    connection.execute("DELETE FROM sessions WHERE key = ?", [session])
    connection.execute("DELETE FROM metadata WHERE session = ?", [session])
    index.remove(connection, session)


def reclaim(connection: sqlite3.Connection) -> None:
    """Give the space of erased sessions back to the disk, once they are a quarter of the file."""
    [(wasted,)] = connection.execute("SELECT total(bytes) FROM erased")
    [(size,)] = connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    if wasted > size / 4:
        with contextlib.suppress(sqlite3.OperationalError):  # With no room for a copy, the next delete tries.
            connection.execute("DELETE FROM texts WHERE session IN (SELECT session FROM erased)")
            connection.execute("VACUUM")
            connection.execute("DELETE FROM erased WHERE session NOT IN (SELECT session FROM texts)")


def empty_wal(connection: sqlite3.Connection) -> bool:
    """Move the write-ahead log into the file, and empty it. Return False if a reader is in the way."""
    connection.execute("PRAGMA busy_timeout = 20").fetchall()  # All writers wait for as long as this does.
    try:
        [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        connection.execute(f"PRAGMA busy_timeout = {PATIENCE * 1000}").fetchall()
    return not busy
