"""The Trajectory view: a row for each event, the timeline over them, and the inspector."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.plugins.web import timeline
from snaffle.plugins.web.logs import Log, ToolUse
from snaffle.plugins.web.markup import pretty
from snaffle.plugins.web.messages import json, number
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import llm
from snaffle.services.history import request_at
from snaffle.services.lines import as_title
from snaffle.services.log import (
    AssistantMessage,
    PromptSnapshot,
    RequestRewrite,
    Section,
    SessionEvent,
    StepStart,
)
from snaffle.services.sessions import Sessions
from snaffle.services.trajectory import describe
from snaffle.support.threads import in_thread

MAX_ROWS = 1000


@attrs.frozen
class Change:
    """One way in which a step's request differs from the one before."""

    verb: str
    what: str
    diff: str = ""


@attrs.frozen
class Step:
    """A step's request, as the inspector shows it."""

    number: int
    request: llm.Request
    sections: Sequence[Section]
    changes: Sequence[Change]
    kept: int
    """How many of its first messages the step before also sent."""


def _matching(events: Sequence[SessionEvent], log: Log, query: Mapping[str, str]) -> Sequence[SessionEvent]:
    if turn := number(query.get("turn"), "The turn"):
        events = [event for event in events if log.places[event.seq - 1][0] == turn]
    if source := query.get("source"):
        events = [event for event in events if event.source == source]
    if kind := query.get("type"):
        events = [event for event in events if event.type == kind]
    if words := query.get("q", "").split():
        search = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE).search
        entries = ((event, describe(event)) for event in events)
        events = [event for event, entry in entries if search(entry.headline) or search(entry.body)]
    return events


def _step(events: Sequence[SessionEvent], step: int) -> Step:
    request, sections = _sent(events, step)
    if step == 1:
        return Step(step, request, sections, (), 0)
    last, last_sections = _sent(events, step - 1)
    pairs = enumerate(zip(last.messages, request.messages, strict=False))
    kept = next((i for i, (old, new) in pairs if old != new), min(len(last.messages), len(request.messages)))
    changes = [Change("changed", f"model, from {last.model}")] if last.model != request.model else []
    changes += _compare("section", *({s.name: s.text for s in side} for side in (last_sections, sections)))
    schemas = (
        {tool.name: f"{tool.description}\n{pretty(tool.parameters)}" for tool in side.tools}
        for side in (last, request)
    )
    changes += _compare("tool", *schemas)
    if dropped := len(last.messages) - kept:
        changes.append(Change("removed", f"{dropped} message{'s' * (dropped > 1)}, from number {kept + 1}"))
    if added := len(request.messages) - kept:
        changes.append(Change("added", f"{added} message{'s' * (added > 1)}"))
    return Step(step, request, sections, changes, kept)


def _sent(events: Sequence[SessionEvent], step: int) -> tuple[llm.Request, Sequence[Section]]:
    request, sections = request_at(events, step), tuple[Section, ...]()
    for event in events:
        if type(event) is PromptSnapshot:
            sections = event.sections
        elif type(event) is StepStart and event.step == step:
            break
    if request.system != "\n\n".join(section.text for section in sections):
        sections = (Section("system, rewritten", request.system, "llm/stream middleware"),)
    return request, sections


def _compare(noun: str, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Change]:
    for name in {**before, **after}:
        if name not in before or name not in after:
            yield Change("added" if name in after else "removed", f"{noun} {name}")
        elif before[name] != after[name]:
            lines = difflib.unified_diff(before[name].split("\n"), after[name].split("\n"), n=1, lineterm="")
            yield Change("changed", f"{noun} {name}", "\n".join(lines))


async def page(site: Site, request: Request) -> Response:
    """Serve the Trajectory view."""
    return site.page("trajectory.html", log=await site.log(request), query=request.query_params)


async def rows(site: Site, request: Request) -> Response:
    """Render a window of the events that match the filters."""
    log, query = await site.log(request), request.query_params
    found = await in_thread(_matching, log.events[:], log, query)
    count, start = (
        min(number(query.get("count"), "count", 200), MAX_ROWS),
        number(query.get("start"), "start"),
    )
    index = 0
    if around := number(query.get("around"), "around"):
        index = sum(event.seq < around for event in found)
        start = index - count // 2
    start = max(min(start, len(found) - count), 0)
    shown = [(event, describe(event), log.places[event.seq - 1]) for event in found[start : start + count]]
    html = site.part("trajectory.rows", shown, log.uses)
    return json(
        {"html": html, "start": start, "end": start + len(shown), "total": len(found), "index": index}
    )


async def overview(site: Site, request: Request) -> Response:
    """Render the timeline, and list what the filters can choose from."""
    log = await site.log(request)
    chart = timeline.draw(_matching(log.events, log, {"turn": request.query_params.get("turn", "")}), log)
    return json(
        {
            "html": site.part("trajectory.timeline", chart),
            "sources": sorted({event.source for event in log.events}),
            "types": sorted({event.type for event in log.events}),
            "turns": log.places[-1][0],
        }
    )


async def inspect(site: Site, request: Request) -> Response:
    """Render one event in the inspector."""
    log, seq = await site.log(request), number(request.path_params["seq"], "The event")
    if not 1 <= seq <= len(log.events):
        raise HTTPException(404, f"This session has no event {seq}.")
    event, place, step = log.events[seq - 1], log.places[seq - 1], None
    if place[1] and isinstance(event, StepStart | RequestRewrite | AssistantMessage):
        step = await in_thread(_step, log.events[:], place[1])
    children = await _children(site, log, use) if (use := log.uses.get(seq)) else []
    raised = site.raised(log.id, use.call.call_id) if use else ""
    html = site.part("inspector.event", event, describe(event), place, use, step, children, raised)
    return json({"html": html})


async def _children(site: Site, log: Log, use: ToolUse) -> list[str]:
    """A result names its subagent's session, unless it failed, is too long to keep, or has not come yet."""
    if use.child:
        return [use.child]
    if use.call.name != "subagent":
        return []
    wanted = log.id, as_title(str(use.call.arguments.get("prompt")))
    return [info.id for info in await site.kernel.get(Sessions).list() if (info.parent, info.title) == wanted]


ROUTES: Routes = {
    "GET /sessions/{session}/trajectory": page,
    "GET /ui/sessions/{session}/rows": rows,
    "GET /ui/sessions/{session}/timeline": overview,
    "GET /ui/sessions/{session}/events/{seq}": inspect,
}
