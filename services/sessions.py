"""The contract for sessions: append-only logs of events, on whichever store is loaded."""

import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import attrs

from snaffle.kernel import Emit
from snaffle.services.events import Events
from snaffle.services.history import History
from snaffle.services.lines import Log
from snaffle.services.llm import Request
from snaffle.services.log import SessionEvent, SessionStart
from snaffle.services.metadata import Metadata
from snaffle.services.search import Hit
from snaffle.services.store import SessionInfo, SessionStore

E = TypeVar("E", bound=SessionEvent)


@attrs.frozen
class Logged(Emit, name="session/event"):
    """An event has been stored."""

    event: SessionEvent


@attrs.frozen
class Deleted(Emit, name="session/deleted"):
    """This process has deleted a session. A plugin that keeps anything of it should drop that now."""

    session: str


class Session(Protocol):
    """A log that this process is writing. It holds the session's lock until it is closed.

    An event is published, as `Logged` and to `on_stored`, only once it is stored:

        session.append(PluginEvent("review/score", {"stars": 5}), "review")
        await session.flush()
    """

    id: str
    events: Events
    """Every event so far, stored or not. Only `append` adds to it. Older ones are read back as needed."""
    history: History
    """What the model sees of `events`."""
    title: str
    on_stored: Callable[[SessionEvent], None] | None
    """Called with each event once it is stored. The running turn sets it; plugins listen to `Logged`."""

    @property
    def header(self) -> SessionStart:
        """The first event."""

    def append(self, event: E, source: str) -> E:
        """Number an event, add it and return it. It is stored at the next `flush`.

        Raises `BadEvent`, and adds nothing, if the event is not JSON or does not fit its own type.
        """

    async def flush(self, *, sync: bool = False) -> None:
        """Store what was appended, so that it outlives the process and, with `sync`, a power cut.

        It cannot be cancelled. After a `StoreError` the events are kept for the next `flush`.
        """

    def answer_open_calls(self, why: str) -> None:
        """Give each call that has no result one, which says truly whether its tool had started.

        `why` opens the sentence that the model reads, as in "The turn ended".
        """

    async def aclose(self) -> None:
        """Store what is left and let go. An empty log, under an id that nobody chose, is dropped."""


@attrs.define
class Sending:
    """The `on_send` of a logged request. Law 19: how middleware changed it is stored before it goes."""

    session: Session
    request: Request
    """As the log has it."""
    source: str

    async def __call__(self, outgoing: Request) -> None:
        if outgoing is not self.request:
            self.session.append(self.session.history.describe(outgoing), self.source)
            self.request = outgoing
        await self.session.flush()


class Sessions(Protocol):
    """Creates, opens, reads and finds sessions. Methods take a whole id; `resolve` makes one of a prefix.

    for event in await sessions.read(await sessions.resolve("4863")):
        print(event.seq, event.type)
    """

    store: SessionStore
    """Where the logs are kept."""

    async def create(
        self,
        workspace: Path,
        *,
        id: str | None = None,
        parent: str | None = None,
        metadata: Metadata | None = None,
    ) -> Session:
        """Start a session, which the caller closes. Raises `SessionBusy` if `id` is taken."""

    async def open(self, id: str) -> Session:
        """Take over a session, and end the turn that its last writer died in. The caller closes it.

        Raises `NoSession`, `SessionBusy`, `Damaged` or `NewerFormat`.
        """

    async def read(self, id: str) -> Sequence[SessionEvent]:
        """Return the events stored so far. Raises `Damaged` or `NewerFormat` if some cannot be read."""

    async def load(self, id: str) -> Log:
        """Return the events up to any damage, and what that is."""

    async def follow(
        self, id: str, deliver: Callable[[Sequence[SessionEvent]], Awaitable[object]], *, after: int = 0
    ) -> NoReturn:
        """Deliver the events after seq `after`, and then new ones, whichever process writes them.

        It reads from the store at the pace of `deliver`, so a slow follower costs the writer nothing.
        """

    async def list(self, *, metadata: Metadata | None = None) -> Sequence[SessionInfo]:
        """Return every session, or those that have all the entries of `metadata`. Newest first."""

    async def latest(self, workspace: Path | None = None) -> str | None:
        """Return the newest conversation, leaving out subagents' and those in which nothing was said."""

    async def resolve(self, prefix: str | None) -> str:
        """Return the id that is `prefix` or alone starts with it. None stands for the latest session."""

    async def search(self, query: str, *, limit: int | None = None) -> Sequence[Hit]:
        """Find a phrase, in any case, in what was said and in tools' arguments and results.

        Returns a hit for every session that holds it, or for the newest `limit`. Newest first.
        """

    async def rename(self, id: str, title: str) -> None:
        """Set the title. This works in mid-turn too, if this process is the session's writer."""

    async def fork(self, id: str, *, at: int | None = None) -> str:
        """Copy the events up to seq `at`, or up to any damage, into a new session. Returns its id."""

    async def copy(self, id: str, target: SessionStore) -> None:
        """Copy a session to another store, byte for byte. Copying it again adds what is new."""

    async def delete(self, id: str, *more: str) -> Sequence[str]:
        """Delete sessions for good, with their subagents' and their lines in chat's history. Forks stay.

        Returns the ids of all that it deleted, and emits `Deleted` for each. Raises `NoSession`, or
        `SessionBusy` if one is open, here or anywhere, and then deletes none.
        """


def new_id() -> str:
    """Make an id for a session."""
    return os.urandom(8).hex()
