"""Runs statements for trio, and waits out a restart. psycopg has no trio support, so they run in threads."""

from collections.abc import Mapping
from typing import Any

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from snaffle.kernel import ConfigError
from snaffle.services.store import StoreError

Connection = psycopg.Connection[tuple[Any, ...]]
Rows = list[tuple[Any, ...]]

RETRY = 0.25
"""Seconds between attempts to reach a database that has gone away."""

# Without these, a thread would wait for hours on a server whose machine is gone, or stay on a standby.
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
    "target_session_attrs": "read-write",
    "fallback_application_name": "snaffle",
}

# Whatever the server's defaults, a commit is on disk when it returns, and a statement that waited for a
# row's lock looks at that row again.
_SETTINGS = """
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET default_transaction_isolation = 'read committed'
"""


class Database:
    """A pool of connections, with threads of its own."""

    def __init__(self, url: str, connections: int, patience: float) -> None:
        self._parameters = _DEFAULTS | _parse(url)
        self.password = str(self._parameters.get("password", ""))
        self._limiter = trio.CapacityLimiter(connections)
        self._idle: list[Connection] = []
        self._patience = patience
        self._down_since: float | None = None
        self._closed = False

    def connect(self) -> Connection:
        """Open a connection outside the pool. This blocks."""
        connection = psycopg.connect(autocommit=True, **self._parameters)
        try:
            connection.execute(_SETTINGS)
        except psycopg.Error:
            connection.close()
            raise
        return connection

    async def run(self, statement: str, *, abandon_on_cancel: bool = False, **values: object) -> Rows:
        """Run one statement as a transaction. It must be safe to run twice, as its answer can be lost.

        All callers share one wait, so the writes that close a failed turn do not each sit through another.
        """
        while not self._closed:
            try:
                rows = await trio.to_thread.run_sync(
                    self._run, statement, values, limiter=self._limiter, abandon_on_cancel=abandon_on_cancel
                )
            except psycopg.Error as error:
                if not (_gone(error) and self._still_waiting()):
                    raise explain(error) from None
                await trio.sleep(RETRY)
            else:
                self.reached()
                return rows
        raise StoreError("The PostgreSQL store has been unloaded.")

    def reached(self) -> None:
        """Note that the server has answered, so that the next outage gets a whole wait."""
        self._down_since = None

    def close(self) -> None:
        """Close the idle connections now, and the others when they are done."""
        self._closed = True
        while connection := self._take():
            connection.close()

    def _still_waiting(self) -> bool:
        since = self._down_since = self._down_since or trio.current_time()
        return trio.current_time() - since < self._patience

    def _take(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _run(self, statement: str, values: Mapping[str, object]) -> Rows:
        kept = self._take()
        connection = kept or self.connect()
        try:
            rows = connection.execute(statement, values, binary=True).fetchall()
        except psycopg.Error as error:
            connection.close()
            if not (kept and _gone(error)):
                raise
            return self._run(statement, values)  # It broke while it was idle, and the server may be back.
        self._idle.append(connection)
        if self._closed:
            self.close()
        return rows


def explain(error: psycopg.Error) -> StoreError:
    """The detail of a server's error can quote a row, so only its first line is given."""
    return StoreError(f"PostgreSQL: {error.diag.message_primary or ' '.join(str(error).split())}")


def _gone(error: psycopg.Error) -> bool:
    """No answer, a broken connection, a shutdown, or a failover that has left us on a standby."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P", "25006"))


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes what it cannot parse, and takes the rest of a password after an @ or / for a name."""
    try:
        parameters = conninfo_to_dict(str(url).strip())
    except (psycopg.Error, UnicodeError):
        parameters = {}
    names = (str(parameters.get(key, "")) for key in ("host", "port", "dbname"))
    if not parameters or any("@" in name for name in names):
        raise ConfigError(
            "The url is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
            " In a password, write @ as %40, / as %2F, % as %25 and a space as %20."
        )
    return parameters
