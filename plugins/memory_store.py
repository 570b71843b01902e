"""Keeps sessions in memory, until this plugin unloads. For tests, and for runs that must leave no trace."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import attrs
import trio

from snaffle.kernel import Context
from snaffle.services.lines import summarise
from snaffle.services.store import Lines, NoSession, Reach, SessionBusy, SessionInfo, SessionStore, check_id


@attrs.define(eq=False)
class _Log:
    """It is its own writer, for whoever has `held` it."""

    lines: list[bytes] = attrs.Factory(list)
    title: str = ""
    updated: float = 0.0
    held: bool = False
    changed: trio.Event = attrs.Factory(trio.Event)

    async def append(self, lines: Lines, *, sync: bool, title: str | None = None) -> None:
        self.lines += lines
        self.title = self.title if title is None else title
        self.updated = time.time()
        self.changed.set()
        self.changed = trio.Event()

    async def aclose(self) -> None:
        self.held = False


class MemoryStore:
    """The smallest whole `SessionStore`, and a good one to start your own from."""

    reach: Reach = "process"

    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}

    async def create(self, session: str) -> _Log:
        """Start an empty log."""
        log = self._logs.setdefault(check_id(session), _Log())
        if log.lines or log.held:
            raise SessionBusy(f"There is already a session {session}.")
        log.held = True
        return log

    async def open(self, session: str) -> tuple[_Log, Lines]:
        """Lock a log, and then read it."""
        log = self._find(session)
        if log.held:
            raise SessionBusy(f"Session {session} is open elsewhere. Close it there, or fork it.")
        log.held = True
        return log, tuple(log.lines)

    async def read(self, session: str) -> Lines:
        """Return the lines so far."""
        return tuple(self._find(session).lines)

    async def follow(self, session: str, after: int, deliver: Callable[[Lines], Awaitable[None]]) -> NoReturn:
        """Deliver the lines past `after`, and then each new one."""
        log = self._find(session)
        while self._logs.get(session) is log:
            if lines := log.lines[after:]:
                after += len(lines)
                await deliver(lines)
            else:
                await log.changed.wait()
        raise NoSession(f"Session {session} was deleted.")

    async def list(self) -> Sequence[SessionInfo]:
        """List the sessions, newest first."""
        logs = [(id, log) for id, log in self._logs.items() if log.lines]
        found = [summarise(id, log.lines[:1], log.updated, log.title) for id, log in logs]
        return sorted(found, key=lambda info: -info.updated)

    async def delete(self, session: str) -> None:
        """Forget a session."""
        log, _ = await self.open(session)
        del self._logs[session]
        log.changed.set()

    def _find(self, session: str) -> _Log:
        if (log := self._logs.get(session)) and log.lines:
            return log
        raise NoSession(f"There is no session {session}.")


def apply(ctx: Context) -> None:
    """Provide the `SessionStore`."""
    ctx.provide(SessionStore, MemoryStore())
