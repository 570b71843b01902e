"""The two event streams: HTML for a page, and JSON for other clients.

Neither has a queue. Each remembers how far it has got, and reads on from there once its client has taken
the last write. So a client that stalls holds nothing up, and one that comes back misses nothing.
"""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import attrs
import trio
from starlette.requests import Request
from starlette.responses import Response

from snaffle.plugins.web import chat, plugins, tools
from snaffle.plugins.web.activity import Draft
from snaffle.plugins.web.logs import Log
from snaffle.plugins.web.messages import EventStream, Write, frame, number
from snaffle.plugins.web.preview import Preview
from snaffle.plugins.web.sidebar import PAGE, RELIST_SECONDS, Listed
from snaffle.plugins.web.site import Routes, Site
from snaffle.services.llm import ReasoningDelta, TextDelta
from snaffle.services.log import Rewound

FRAME_SECONDS = 0.04
SPARE = 9
"""A stream rests this many times as long as it took to render, which leaves the event loop to turns."""
BATCH = 200


def _stream(site: Site, log: Log | None, *sources: Callable[[], Awaitable[bytes]]) -> EventStream:
    async def pump(news: Callable[[], Awaitable[bytes]], write: Write) -> None:
        while True:
            changed, started = site.activity.next_change(), time.thread_time()
            data = await news()
            rest = max(FRAME_SECONDS, min((time.thread_time() - started) * SPARE, 2))
            if data:
                await write(data)
            await trio.sleep(rest)
            with trio.move_on_after(RELIST_SECONDS) as quiet:
                await changed.wait()
            if quiet.cancelled_caught:
                await write(b":\n\n")

    async def produce(write: Write) -> None:
        async with trio.open_nursery() as nursery:
            for news in sources:
                nursery.start_soon(pump, news, write)
            await (site.logs.follow(log) if log else trio.sleep_forever())
            nursery.cancel_scope.cancel()

    return EventStream(produce)


class PageFeed:
    """Sends an open page the HTML of whatever changes on it."""

    def __init__(self, site: Site, log: Log | None, request: Request) -> None:
        query = request.query_params
        self._site, self._log = site, log
        self._view, self._item, self._search = (query.get(key, "") for key in ("view", "item", "q"))
        self._after = number(query.get("after"), "after")
        self._noticed = site.activity.noticed
        self._count = number(query.get("count"), "count", PAGE)
        self._hits: Sequence[Listed] | None = None
        self._recover_at = 0.0
        self._preview = Preview(site)
        self._running: dict[int, object] = {}
        self._seen: dict[str, object] = {}

    async def sidebar(self) -> bytes:
        """Apart from `news`, as listing or searching many sessions takes a while."""
        site = self._site
        await site.sidebar.refresh()
        if self._search and self._is_new("listing", site.sidebar.version):
            self._hits = await site.sidebar.search(self._search, self._count + 1)
        listed = site.sidebar.newest(self._count + 1) if self._hits is None else self._hits
        if not self._is_new("sessions", [(entry, site.state(entry.info.id)) for entry in listed]):
            return b""
        regions = {
            "sessions": site.part("frame.sessions", site, listed, self._log, self._search, self._count)
        }
        if self._view == "new":
            regions["workspaces"] = site.part("frame.options", chat.workspaces(site))
        return frame({"regions": regions})

    async def upkeep(self) -> bytes:
        """Do the slow work that a session's page needs. What comes of it arrives as `news`."""
        if (log := self._log) and self._view == "chat":
            unattended = log.in_turn and log.id not in self._site.activity.turns
            if unattended and trio.current_time() >= self._recover_at:
                self._recover_at = trio.current_time() + RELIST_SECONDS
                await self._site.conversations.recover(log.id)
            await self._site.logs.price(log)
        return b""

    async def news(self) -> bytes:
        site, log = self._site, self._log
        regions = {id: html for id, html in self._regions() if self._is_new(f"#{id}", html)}
        fresh = (notice for serial, notice in site.activity.notices if serial > self._noticed)
        notices = [attrs.evolve(notice, text=site.mask(notice.text)) for notice in fresh]
        self._noticed = site.activity.noticed
        update: dict[str, object] = {"regions": regions, "notices": notices}
        if log:
            update |= self._session_news(log)
        return frame(update) if any(update.values()) else b""

    def _is_new(self, key: str, value: object) -> bool:
        seen, self._seen[key] = self._seen.get(key, self), value
        return seen != value

    def _regions(self) -> Iterator[tuple[str, str]]:
        site, log = self._site, self._log
        if self._is_new("plugins", (site.activity.plugins_version, trio.current_time() // RELIST_SECONDS)):
            yield "health", site.part("frame.health", site.troubled())
            if self._view == "plugins":
                yield from plugins.regions(site, self._item).items()
        if self._view == "tools":
            yield from tools.regions(site, self._item).items()
        if log:
            yield "title", site.part("frame.title", log)
            yield "limits", site.part("frame.limits", log.budget)
        if log and self._view == "chat":
            yield from chat.regions(site, log).items()

    def _session_news(self, log: Log) -> dict[str, object]:
        site, update = self._site, dict[str, object]()
        after = len(log.events)
        if self._view == "chat":
            if after > self._after + BATCH:
                after = self._after + BATCH
                site.activity.touch()
            if any(type(event) is Rewound for event in log.events[self._after : after]):
                self._after = update["after"] = after
                update["transcript"] = chat.history(site, log, after)
            update["items"] = self._changed_calls(log) + chat.items(
                site, log, log.events[self._after : after]
            )
            caught_up = after == len(log.events)
            update["draft"] = self._preview.update(
                site.activity.draft(log.id, log.open_step) if caught_up else None
            )
        if after > self._after:
            update["after"] = self._after = after
        now = site.state(log.id)
        state = {
            "busy": now != "idle",
            "waiting": now == "waiting" or bool(log.pending),
            "model": chat.model_of(site, log),
        }
        if self._is_new("state", state := state | {"title": log.title, "planning": log.mode.planning}):
            update["state"] = state
        return update

    def _changed_calls(self, log: Log) -> str:
        """Render again each call on the page that is not over, or whose job is not, if it has news."""
        site = self._site
        jobs = [log.jobs[job.call.call_id] for job in site.jobs.of(log.id) if job.call.call_id in log.jobs]
        watched = [use for use in jobs if not use.job_end] + list(log.open_calls.values())
        calls = {use.call.seq: use for use in watched if use.call.seq <= self._after}
        before, self._running = self._running, {seq: chat.standing(site, log, calls[seq]) for seq in calls}
        changed = [seq for seq in before | self._running if before.get(seq) != self._running.get(seq)]
        return chat.items(site, log, [log.events[seq - 1] for seq in changed])


class ClientFeed:
    """Sends a client of the HTTP API a session's events, from after a given one."""

    def __init__(self, site: Site, log: Log, after: int) -> None:
        self._site, self._log, self._after = site, log, after
        self._draft: Draft | None = None
        self._reasoning = self._text = 0
        self._asked: dict[str, str] = {}
        self._state = ""

    async def news(self) -> bytes:
        fresh = self._log.events[self._after : self._after + BATCH]
        self._after += len(fresh)
        frames = [frame(event, event.seq) for event in fresh]
        if self._after < len(self._log.events):
            self._site.activity.touch()
        else:
            frames += map(frame, self._live())
        return b"".join(frames)

    def _live(self) -> Iterator[object]:
        site, log = self._site, self._log
        if draft := site.activity.draft(log.id, log.open_step):
            if draft is not self._draft:
                self._draft, self._reasoning, self._text = draft, 0, 0
                yield from [draft.retry] if draft.retry else []
            if reasoning := "".join(draft.reasoning[self._reasoning :]):
                yield ReasoningDelta(reasoning)
            if text := "".join(draft.text[self._text :]):
                yield TextDelta(text)
            self._reasoning, self._text = len(draft.reasoning), len(draft.text)
        waiting = {pending.id: pending for pending in site.approvals.of(log.id)}
        yield from (
            {"type": f"{kind}/closed", "id": id} for id, kind in self._asked.items() if id not in waiting
        )
        yield from (pending.as_json() for id, pending in waiting.items() if id not in self._asked)
        self._asked = {id: pending.kind for id, pending in waiting.items()}
        if self._state != (state := site.state(log.id)):
            self._state = state
            yield {"type": "state", "state": state}


async def for_page(site: Site, request: Request) -> Response:
    """Open the stream that keeps a page up to date."""
    log = await site.logs.get(session) if (session := request.query_params.get("session")) else None
    feed = PageFeed(site, log, request)
    return _stream(site, log, feed.news, feed.sidebar, feed.upkeep)


async def for_client(site: Site, request: Request) -> Response:
    """Open a session's stream of events. A client that reconnects goes on where it was."""
    after = number(request.headers.get("last-event-id") or request.query_params.get("after"), "after")
    log = await site.log(request)
    return _stream(site, log, ClientFeed(site, log, after).news)


ROUTES: Routes = {"GET /ui/live": for_page, "GET /api/sessions/{session}/stream": for_client}
