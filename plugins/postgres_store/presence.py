"""Shows other replicas that this one is alive, by holding an advisory lock on a connection of its own.

The server drops the lock when the process dies, and when it has been silent for a lease.
"""

import secrets
from typing import NoReturn
from uuid import UUID

import psycopg
import trio

from snaffle.plugins.postgres_store.database import RETRY, Connection, Database
from snaffle.support.threads import in_thread

RELEASE = """
    UPDATE snaffle_sessions SET holder = NULL, fence = NULL
    WHERE id = %(id)s AND fence = %(fence)s RETURNING 1
"""


class Presence:
    """The lock that this process holds while it lives. Its sessions' rows name it by `key`."""

    def __init__(self, database: Database, lease: float) -> None:
        self.key = secrets.randbits(63)
        self.unreleased: dict[UUID, str] = {}
        """Sessions, by fence, that were let go while the database was away."""
        self._database = database
        self._lease = lease
        self._connection: Connection | None = None

    def connect(self) -> Connection:
        """Return the lock's connection, opening it if need be. This blocks."""
        if not self._connection:
            self._connection = self._database.connect()
            self._database.reached()
            self._connection.execute(f"SET idle_session_timeout = {round(self._lease * 1000)}")
        return self._connection

    def renew(self) -> bool:
        """Say whether the lock is ours. A rival's look at it, or our last connection, may be in the way."""
        connection = self.connect()
        [(held,)] = connection.execute("SELECT pg_try_advisory_lock(%s)", [self.key])
        for fence, session in self.unreleased.copy().items():
            connection.execute(RELEASE, {"id": session, "fence": fence})
            del self.unreleased[fence]
        return bool(held)

    async def keep(self) -> NoReturn:
        """Renew the lock four times a lease, and take it again after an outage."""
        while True:
            try:
                if await in_thread(self.renew):
                    with trio.move_on_after(self._lease / 4):  # Or until the server hangs up.
                        await trio.lowlevel.wait_readable(self.connect().fileno())
                    continue
            except psycopg.Error:
                self.close()
            await trio.sleep(RETRY)

    def close(self) -> None:
        """Give up the lock."""
        if connection := self._connection:
            self._connection = None
            connection.close()
