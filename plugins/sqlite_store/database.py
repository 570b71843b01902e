"""Runs work on the file for trio. sqlite3 blocks, so the work runs in threads."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import attrs
import outcome
import trio

from snaffle.plugins.sqlite_store.schema import migrate
from snaffle.services.store import StoreError
from snaffle.support.file_locks import locked_folder
from snaffle.support.threads import in_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

PATIENCE = 60
"""Seconds for which a write waits for another process's."""


@attrs.define(eq=False)
class _Write:
    work: Callable[[sqlite3.Connection], object]
    sync: bool
    result: "outcome.Outcome[Any] | None" = None


class Database:
    """One connection that writes, and one for each read. Making it blocks, and makes the file if need be."""

    def __init__(self, file: Path) -> None:
        self.file = file.resolve()
        self.locks = self.file.with_name(f"{self.file.name}-locks")
        """The folder of the files that sessions' writers hold."""
        self._writing = trio.Lock()
        self._waiting: list[_Write] = []
        self._reading = trio.CapacityLimiter(16)
        with self.explained():
            if self.file.exists() and not self.file.is_file():
                raise StoreError(f"{file} is not a file. Name one for the sessions, such as sessions.db.")
            for folder in (self.file.parent, self.locks):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # Processes that start together take turns, as SQLite does not wait to turn WAL on.
            with locked_folder(self.locks), contextlib.ExitStack() as on_failure:
                if not self.file.exists():
                    self.file.touch(0o600)
                elif not self.file.stat().st_size:
                    self.file.chmod(0o600)  # SQLite gives its other files the same mode.
                self._writer = self._connect()
                on_failure.callback(self._writer.close)
                self._writer.execute("PRAGMA secure_delete = ON").fetchall()
                self._writer.execute("PRAGMA fullfsync = ON")  # A plain fsync is not enough on macOS.
                migrate(self._writer, str(self.file))
                on_failure.pop_all()

    async def read(self, work: Callable[[sqlite3.Connection, *Args], T], *args: *Args) -> T:
        """Run `work` on a snapshot. It neither waits for writers nor holds them up."""

        def run() -> T:
            with self.explained(), contextlib.closing(self._connect()) as connection:
                connection.execute("BEGIN")
                return work(connection, *args)

        async with self._reading:
            return await in_thread(run)

    async def write(self, work: Callable[[sqlite3.Connection, *Args], T], *args: *Args, sync: bool) -> T:
        """Run `work` whole or not at all. With `sync`, it and all before it are on the disk afterwards.

        Writes that wait together share one transaction, and so one thread and one sync.
        """
        self._waiting.append(write := _Write(lambda connection: work(connection, *args), sync))
        try:
            async with self._writing:
                if not write.result:
                    group = [each for each in self._waiting if not each.result]
                    with trio.CancelScope(shield=True):
                        await in_thread(self._commit, group)
        finally:
            self._waiting.remove(write)
        assert write.result
        with self.explained():
            return write.result.unwrap()  # type: ignore[no-any-return]

    async def maintain(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on the connection that writes, outside any transaction."""
        async with self._writing:
            with self.explained():
                return await in_thread(work, self._writer)

    async def aclose(self) -> None:
        """Close the file, once any write has ended."""
        with trio.CancelScope(shield=True):
            await self.maintain(sqlite3.Connection.close)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the errors of SQLite and of the system into a `StoreError` that names the file."""
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"Cannot use {self.file}: {str(error).rstrip('.')}.") from None
        except OSError as error:
            raise StoreError(f"Cannot use {error.filename or self.file}: {error.strerror}.") from None

    def _commit(self, group: list[_Write]) -> None:
        """Give each write its result. If one raises, all are run again alone, so that only that one fails."""
        connection, begun = self._writer, False
        try:
            connection.execute(f"PRAGMA synchronous = {'FULL' if any(w.sync for w in group) else 'NORMAL'}")
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                begun = True
                values = [write.work(connection) for write in group]
        except Exception as error:
            for write in group:
                if begun and len(group) > 1:
                    self._commit([write])
                else:
                    write.result = outcome.Error(error)
        else:
            for write, value in zip(group, values, strict=True):
                write.result = outcome.Value(value)

    def _connect(self) -> sqlite3.Connection:
        # With mode=rw, a file that someone has removed is an error, and not a new and empty store.
        address = f"{self.file.as_uri()}?mode=rw"
        return sqlite3.connect(address, PATIENCE, isolation_level=None, check_same_thread=False, uri=True)
