"""The tables, made on first use in the first schema of the connection's search path."""

from snaffle.plugins.postgres_store.database import Connection
from snaffle.services.store import NewerFormat, StoreError

# Lines and titles are bytes: text cannot hold U+0000, and jsonb would not give back what it was given.
MIGRATIONS = (
    """
    CREATE TABLE snaffle_schema (version integer PRIMARY KEY);
    CREATE TABLE snaffle_sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        title bytea NOT NULL DEFAULT '',
        updated timestamptz NOT NULL DEFAULT now(),
        lines bigint NOT NULL DEFAULT 0,
        holder bigint,
        fence uuid
    ) WITH (fillfactor = 70);
    CREATE TABLE snaffle_events (
        session bigint REFERENCES snaffle_sessions ON DELETE CASCADE,
        seq bigint,
        line bytea NOT NULL,
        PRIMARY KEY (session, seq)
    )
    """,
)

_OLDEST_SERVER = 14
"""The first with `idle_session_timeout`."""


def migrate(connection: Connection) -> None:
    """Replicas that start together take turns. With nothing to do, it needs no right to create tables."""
    if connection.info.server_version < _OLDEST_SERVER * 10_000:
        raise StoreError(f"The session store needs PostgreSQL {_OLDEST_SERVER} or later.")
    with connection.transaction():
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('snaffle'), 0)")
        version = 0
        if connection.execute("SELECT 1 WHERE to_regclass('snaffle_schema') IS NOT NULL").fetchall():
            [(version,)] = connection.execute("SELECT max(version) FROM snaffle_schema")
        if version > len(MIGRATIONS):
            raise NewerFormat(
                f"The database has schema version {version}, and this Snaffle knows up to {len(MIGRATIONS)}."
                " Upgrade Snaffle to use it."
            )
        for number, migration in enumerate(MIGRATIONS[version:], version + 1):
            connection.execute(migration)
            connection.execute("INSERT INTO snaffle_schema VALUES (%s)", [number])
