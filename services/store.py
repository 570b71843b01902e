"""The contract for keeping session logs. `snaffle.testing.stores` holds its tests.

A store keeps lines of JSON and never looks inside them, so whatever they hold survives a copy.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, Protocol

import attrs

from snaffle.kernel import SnaffleError

Lines = Sequence[bytes]
"""One event each, without the newline."""

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class StoreError(SnaffleError):
    """A log could not be read or written."""


class NoSession(StoreError):
    pass


class SessionBusy(StoreError):
    """Someone else is writing to the session, or its id is taken."""


class Damaged(StoreError):
    """A line of the log is not the event that belongs there."""


class NewerFormat(StoreError):
    pass


@attrs.frozen
class SessionInfo:
    id: str
    title: str
    """Empty until the session has a message or a name."""
    workspace: str
    updated: float
    parent: str | None = None
    problem: str | None = None
    """Why the log cannot be opened, where a listing can tell."""


class Writer(Protocol):
    """The one right to append to a session. Its calls come one at a time, and are not cancelled."""

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        """Store the lines so that they outlive this process and, with `sync`, this machine's power.

        `sync` covers the earlier lines too. `title` is given when these lines change the session's title.
        After a `StoreError` the next call starts with the same lines, which must not be stored twice.
        """

    async def aclose(self) -> None: ...


class SessionStore(Protocol):
    """A log with no line in it yet counts as no session."""

    async def create(self, session: str) -> Writer:
        """Start an empty log. Raises `SessionBusy` if the id is taken."""

    async def open(self, session: str) -> tuple[Writer, Lines]:
        """Lock a log, and then read it. Raises `NoSession` or `SessionBusy`."""

    async def read(self, session: str) -> Lines:
        """Return the lines so far, without writing or locking anything. Raises `NoSession`."""

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Deliver all but the first `after` lines, and then new ones as they come, whoever writes them.

        It goes on until it is cancelled, or raises `NoSession` once there is no such session.
        """

    async def list(self) -> Sequence[SessionInfo]:
        """Newest first. `snaffle.services.lines.summarise` makes each entry."""

    async def delete(self, session: str) -> None:
        """Raises `NoSession` or `SessionBusy`."""


def is_id(session: str) -> bool:
    """An id is safe as a file name, in a URL and on a command line."""
    return _ID.fullmatch(session) is not None


def check_id(session: str) -> str:
    if not is_id(session):
        raise NoSession(
            f"{session[:200]!r} cannot be a session's id: use up to 128 of a-z, A-Z, 0-9, dot, _ and -,"
            " starting with a letter or a digit."
        )
    return session
