"""The contract for keeping session logs."""

from collections.abc import Sequence
from typing import Protocol

import attrs

from snaffle.kernel import SnaffleError
from snaffle.services.log import SessionEvent


class StoreError(SnaffleError):
    """A log could not be read or written."""


class NoSession(StoreError):
    pass


class SessionBusy(StoreError):
    """Someone else is writing to the session."""


@attrs.frozen
class SessionInfo:
    id: str
    title: str
    workspace: str
    updated: float
    parent: str | None = None
    problem: str | None = None
    """Why the log cannot be opened, where a listing can tell."""


class Writer(Protocol):
    """The one right to append to a session."""

    async def append(self, events: Sequence[SessionEvent], *, sync: bool) -> None:
        """Store the events so that they outlive this process and, with `sync`, this machine's power.

        After a `StoreError` the same events may be offered again, and must not then be stored twice.
        """

    async def aclose(self) -> None: ...


class SessionStore(Protocol):
    async def create(self, session: str) -> Writer:
        """Start an empty log. Raises `SessionBusy` if the id is taken."""

    async def open(self, session: str) -> tuple[Writer, Sequence[SessionEvent]]:
        """Take over a log. Raises `NoSession` or `SessionBusy`."""

    async def read(self, session: str) -> Sequence[SessionEvent]:
        """Return the events so far, without writing or locking anything."""

    async def list(self) -> Sequence[SessionInfo]:
        """Newest first."""

    async def delete(self, session: str) -> None: ...
