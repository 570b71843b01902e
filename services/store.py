"""The contract for keeping session logs. `snaffle.testing.stores` holds its tests.

A store keeps lines of JSON and never changes them, so whatever they hold survives a copy.
"""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, Protocol

import attrs

from snaffle.kernel import SnaffleError

Lines = Sequence[bytes]
"""One event each, without the newline."""

Reach = Literal["process", "machine", "network"]
"""How far apart the users of one store can be."""

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class StoreError(SnaffleError):
    """A log could not be read or written."""


class NoSession(StoreError):
    """No session has that id."""


class SessionBusy(StoreError):
    """Someone else is writing to the session, or its id is taken."""


class Damaged(StoreError):
    """A line of the log is not the event that belongs there."""


class NewerFormat(StoreError):
    """A later version of Snaffle wrote this, in a form that this one cannot read."""


@attrs.frozen
class SessionInfo:
    """A session's entry in a listing."""

    id: str
    title: str
    """Empty until the session has a message or a name."""
    workspace: str
    updated: float
    """When it was last appended to, in seconds since the epoch."""
    parent: str | None = None
    """The session that started this one as a subagent."""
    problem: str | None = None
    """Why the log cannot be opened, where a listing can tell."""
    metadata: Mapping[str, Any] = attrs.field(factory=dict, hash=False)
    forked_from: str | None = None
    """The session of which this one began as a copy."""


class Writer(Protocol):
    """The one right to append to a session. Its calls come one at a time, and are not cancelled.

    A class whose `append` never heeds cancellation may set `ignores_cancellation = True`. That saves
    shielding it, twice a step.
    """

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        """Store the lines so that they outlive this process and, with `sync`, this machine's power.

        Readers see them once this returns. `sync` covers the earlier lines too, and may come with no lines.
        `title` is given when these lines change the session's title: keep it for `list`.
        After a `StoreError` the next call starts with the same lines, which must not be stored twice.
        """

    async def aclose(self) -> None:
        """Give up the right, so that the session can be opened or deleted."""


class SessionStore(Protocol):
    """Where logs are kept. Provide one as the row `session-store`:

        def apply(ctx: Context) -> None:
            ctx.provide(SessionStore, MyStore())

    - A session has at most one `Writer`, among all the processes that share the store. The death of a
      process must free its sessions.
    - A log with no line in it yet counts as no session, though its writer holds the id.
    - Ids have passed `check_id`. An error about a session names its id.
    - Calls come from many trio tasks at once. Do blocking work in `snaffle.support.threads.in_thread`, as
      users' tools can take up all of trio's own threads.
    - Raise `StoreError` for any failure, such as a full disk or a lost connection.

    `snaffle.plugins.memory_store` is a short example. A store may also have a `reach` (see `reach_of`), and
    indexes (see `snaffle.services.search.SearchableStore` and `snaffle.services.metadata.MetadataIndex`).
    """

    async def create(self, session: str) -> Writer:
        """Start an empty log. Raises `SessionBusy` if the id has a line or a writer."""

    async def open(self, session: str) -> tuple[Writer, Lines]:
        """Lock a log, and then read it. Raises `NoSession`, or `SessionBusy` at once if it has a writer.

        Return the lines in a new `snaffle.support.spool.Spool`, and a long log is never in memory whole.
        """

    async def read(self, session: str) -> Lines:
        """Return the lines so far, byte for byte, without writing or locking anything. Raises `NoSession`."""

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Deliver all but the first `after` lines, and then new ones as they come, whoever writes them.

        Polling will do. A slow `deliver` must not hold up the writer. It goes on until it is cancelled, or
        raises `NoSession` once there is no such session.
        """

    async def list(self) -> Sequence[SessionInfo]:
        """List every session, starting with the one that was last appended to.

        `snaffle.services.lines.summarise(id, [first_line], updated, title)` makes each entry.
        """

    async def delete(self, session: str) -> None:
        """Remove a log, its title and any other copy of its text, and free its id.

        Raises `NoSession`, or `SessionBusy` if it has a writer.
        """


def reach_of(store: SessionStore) -> Reach:
    """Say who can share a store's sessions. That is its attribute `reach`, or else `"network"`."""
    reach: Reach = getattr(store, "reach", "network")
    return reach


def with_subagents(ids: Iterable[str], listing: Sequence[SessionInfo]) -> list[str]:
    """Return the ids with those of their subagents' sessions, at any depth. Each comes before its parent."""
    children = defaultdict[str | None, list[str]](list)
    for info in listing:
        children[info.parent].append(info.id)
    found = list(ids)
    for id in found:
        found += children.pop(id, ())
    return list(dict.fromkeys(reversed(found)))


def is_id(session: str) -> bool:
    """Say whether this can be an id. One is safe as a file name, in a URL and on a command line."""
    return _ID.fullmatch(session) is not None


def check_id(session: str) -> str:
    """Return the id, or raise `NoSession` if it cannot be one."""
    if not isinstance(session, str):
        raise NoSession(f"A session's id is a string, not a value of type {type(session).__name__}.")
    if not is_id(session):
        raise NoSession(
            f"{session[:200]!r} cannot be a session's id: use up to 128 of a-z, A-Z, 0-9, dot, _ and -,"
            " starting with a letter or a digit."
        )
    return session
