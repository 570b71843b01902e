"""The tables, made on first use."""

import sqlite3

from snaffle.services.store import NewerFormat, StoreError

APPLICATION_ID = int.from_bytes(b"Snfl")
"""Marks a file as ours, in SQLite's header."""

# All that a session said is in `texts`, which is only ever appended to: its lines, by `seq`, and its titles,
# which have none. The other tables hold numbers and ids, and refer to a session by its `key`, which is never
# used twice. An index on something else in a log is a table like `grams`, added by the next migration.
MIGRATIONS = (
    f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE sessions (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        title INTEGER, -- The key of its text.
        updated REAL NOT NULL DEFAULT 0,
        lines INTEGER NOT NULL DEFAULT 0,
        indexed INTEGER NOT NULL DEFAULT 0 -- How many of its lines are in `grams`.
    );
    CREATE INDEX sessions_by_time ON sessions (updated);
    CREATE INDEX sessions_to_index ON sessions (key) WHERE indexed < lines;
    CREATE TABLE texts (
        key INTEGER PRIMARY KEY,
        session INTEGER NOT NULL,
        seq INTEGER,
        text BLOB NOT NULL,
        UNIQUE (session, seq)
    );
    CREATE TABLE grams (
        block INTEGER, gram INTEGER, bits INTEGER NOT NULL, PRIMARY KEY (block, gram)
    ) WITHOUT ROWID;
    CREATE TABLE erased (session INTEGER PRIMARY KEY, bytes INTEGER NOT NULL);
    """,
    """
    CREATE TABLE metadata (
        entry INTEGER, -- A hash of one key and its value.
        session INTEGER,
        PRIMARY KEY (entry, session)
    ) WITHOUT ROWID;
    CREATE INDEX metadata_by_session ON metadata (session);
    """,
)


def migrate(connection: sqlite3.Connection, name: str) -> None:
    """Bring the file called `name` up to date. One that is not ours is refused, and left as it is."""
    [(version,)] = connection.execute("PRAGMA user_version")
    [(application,)] = connection.execute("PRAGMA application_id")
    [(tables,)] = connection.execute("SELECT count(*) FROM sqlite_master")
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(f"{name} is another program's database. Give the session store a file of its own.")
    if version > len(MIGRATIONS):
        raise NewerFormat(
            f"{name} has schema version {version}, and this Snaffle knows up to {len(MIGRATIONS)}."
            " Upgrade Snaffle to use it."
        )
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    for number, migration in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN IMMEDIATE; {migration} PRAGMA user_version = {number}; COMMIT")
