"""The sessions in the sidebar. Ours are kept up to date from the bus, so that a turn costs no listing."""

import contextlib
import itertools
from collections.abc import Sequence

import attrs
import trio

from snaffle.kernel import Context, SnaffleError
from snaffle.services.lines import title_after
from snaffle.services.log import SessionEvent, SessionStart, SessionTitle, TurnEnd, UserMessage
from snaffle.services.sessions import Logged, Sessions
from snaffle.services.store import SessionInfo

PAGE = 100
RELIST_SECONDS = 10
"""How late other processes' sessions show up, or fifty times as long as a listing takes if that is more."""


@attrs.frozen
class Listed:
    info: SessionInfo
    excerpt: str = ""


class Sidebar:
    def __init__(self, ctx: Context) -> None:
        self._kernel = ctx.kernel
        self._infos: dict[str, SessionInfo] = {}
        """Oldest first."""
        self._listed_by: Sessions | None = None
        self._due = 0.0
        self._listing = trio.Lock()
        self._meanwhile: list[SessionEvent] = []
        ctx.on(Logged, self._logged)

    def newest(self, count: int = PAGE) -> Sequence[Listed]:
        """As far as they are known. A page shows these at once, and its stream brings them up to date."""
        infos = (info for info in reversed(self._infos.values()) if not info.parent)
        return [Listed(info) for info in itertools.islice(infos, count)]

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
            self._infos, self._listed_by = {info.id: info for info in reversed(found)}, sessions
            for event in self._meanwhile:
                self._note(event)

    def relist(self) -> None:
        self._due = 0

    def remove(self, session: str) -> None:
        self._infos.pop(session, None)
        if self._listing.locked():
            self.relist()

    async def search(self, query: str) -> Sequence[Listed]:
        with contextlib.suppress(SnaffleError):
            return [Listed(hit.info, hit.excerpt) for hit in await self._kernel.get(Sessions).search(query)]
        return ()

    def _logged(self, logged: Logged) -> None:
        if isinstance(event := logged.event, SessionStart | SessionTitle | UserMessage | TurnEnd):
            if self._listing.locked():
                self._meanwhile.append(event)
            self._note(event)

    def _note(self, event: SessionEvent) -> None:
        if info := self._infos.pop(event.session, None):
            self._infos[info.id] = attrs.evolve(
                info, title=title_after(info.title, event), updated=event.time
            )
        elif type(event) is SessionStart:
            self._infos[event.session] = SessionInfo(
                event.session, "", event.workspace, event.time, event.parent
            )
        else:
            self.relist()
