"""The sessions in the sidebar. Ours are kept up to date from the bus, so that a turn costs no listing."""

import contextlib
import itertools
from collections.abc import Sequence

import attrs
import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.services.host import Notice
from snaffle.services.lines import title_after
from snaffle.services.log import SessionEvent, SessionStart, SessionTitle, TurnEnd, UserMessage
from snaffle.services.sessions import Deleted, Logged, Sessions
from snaffle.services.store import SessionInfo

PAGE = 100
RELIST_SECONDS = 10
"""How late other processes' sessions show up, or fifty times as long as a listing takes if that is more."""
TOOL_FORM = "tool-form-"
"""Starts the id of a session that lasts only for one run of a tool's form."""


@attrs.frozen
class Listed:
    """A row of the sidebar. A search gives it an excerpt."""

    info: SessionInfo
    excerpt: str = ""


class Sidebar:
    """The list of sessions that all of the web UI's pages share."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._kernel = ctx.kernel
        self._infos: dict[str, SessionInfo] = {}
        """Oldest first."""
        self.version = 0
        """Goes up whenever a search might find something else."""
        self._listed_by: Sessions | None = None
        self._due = 0.0
        self._listing = trio.Lock()
        self._meanwhile: list[SessionEvent] = []
        ctx.on(Logged, self._logged)
        ctx.on(Deleted, lambda deleted: self.remove(deleted.session))

    def newest(self, count: int = PAGE) -> Sequence[Listed]:
        """Return the newest that are known. A page shows these at once, and its stream updates them."""
        infos = (info for info in reversed(self._infos.values()) if not info.parent)
        kept = (info for info in infos if not info.id.startswith(TOOL_FORM))
        return [Listed(info) for info in itertools.islice(kept, count)]

    async def refresh(self) -> None:
        """List the store if that is due. The sidebar is empty, and no error, while the store is down."""
        async with self._listing:
            sessions, started = self._kernel.find(Sessions), trio.current_time()
            if sessions is self._listed_by and started < self._due:
                return
            self._listed_by, found = None, list[SessionInfo]()
            self._meanwhile.clear()
            self._due = due = started + RELIST_SECONDS
            with contextlib.suppress(SnaffleError):
                found += await sessions.list() if sessions else ()
            if self._due == due:
                self._due = max(due, started + 50 * (trio.current_time() - started))
            infos = {info.id: info for info in reversed(found)}
            self.version += infos != self._infos
            self._infos, self._listed_by = infos, sessions
            for event in self._meanwhile:
                self._note(event)

    def relist(self) -> None:
        """Make the next `refresh` list the store."""
        self._due = 0

    def remove(self, session: str) -> None:
        """Drop a session that has been deleted."""
        self._infos.pop(session, None)
        self.version += 1
        if self._listing.locked():
            self.relist()

    async def search(self, query: str, count: int = PAGE + 1) -> Sequence[Listed]:
        """Return the newest `count` sessions that hold the text. A failure is shown as a notice."""
        try:
            hits = await self._kernel.get(Sessions).search(query, limit=count)
        except SnaffleError as error:
            self._ctx.emit(Notice(f"The search failed. {error}", "error"))
            return ()
        return [Listed(hit.info, hit.excerpt) for hit in hits]

    def _logged(self, logged: Logged) -> None:
        if isinstance(event := logged.event, SessionStart | SessionTitle | UserMessage | TurnEnd):
            if self._listing.locked():
                self._meanwhile.append(event)
            self._note(event)

    def _note(self, event: SessionEvent) -> None:
        self.version += 1
        if info := self._infos.pop(event.session, None):
            self._infos[info.id] = attrs.evolve(
                info, title=title_after(info.title, event), updated=event.time
            )
        elif type(event) is SessionStart:
            self._infos[event.session] = SessionInfo(
                event.session, "", event.workspace, event.time, event.parent, forked_from=event.forked_from
            )
        else:
            self.relist()
