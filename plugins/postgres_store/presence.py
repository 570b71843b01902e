"""Shows other replicas that this one is alive, by holding an advisory lock on a connection of its own.

The server drops the lock when the process dies, and when it has been silent for a lease.
"""

import contextlib
import secrets
from typing import NoReturn
from uuid import UUID

import psycopg
import trio

from snaffle.plugins.postgres_store.database import RETRY, Connection, Database
from snaffle.services.store import StoreError
from snaffle.support.threads import in_thread

_RELEASE_WAIT = 1.0
"""Seconds for which closing a session waits for the database. It is well within an unload's deadline."""

_RELEASE = """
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
        self._pause = trio.CancelScope()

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
            connection.execute(_RELEASE, {"id": session, "fence": fence})
            del self.unreleased[fence]
        return bool(held)

    async def release(self, session: str, fence: UUID) -> None:
        """Let go of a session: now, or as soon as the database answers."""
        with trio.move_on_after(_RELEASE_WAIT, shield=True), contextlib.suppress(StoreError):
            await self._database.run(_RELEASE, abandon_on_cancel=True, id=session, fence=fence)
            return
        self.release_later(session, fence)

    def release_later(self, session: str, fence: UUID) -> None:
        """Have `keep` let go of a session, on the lock's own connection."""
        self.unreleased[fence] = session
        self._pause.cancel()

    async def keep(self) -> NoReturn:
        """Renew the lock four times a lease, and take it again after an outage."""
        while True:
            try:
                if await in_thread(self.renew):
                    self._pause = trio.move_on_after(0 if self.unreleased else self._lease / 4)
                    with self._pause:  # Or until the server hangs up.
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
