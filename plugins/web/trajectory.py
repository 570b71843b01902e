"""The Trajectory view: a row for each event, the timeline over them, and the inspector."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.plugins.web import timeline, tools
from snaffle.plugins.web.logs import Log, ToolUse
from snaffle.plugins.web.markup import image_type, pretty
from snaffle.plugins.web.messages import json, number
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import llm
from snaffle.services.content import Image
from snaffle.services.history import request_at
from snaffle.services.lines import as_title
from snaffle.services.log import (
    AssistantMessage,
    Message,
    PluginEvent,
    PromptSnapshot,
    RequestRetry,
    RequestRewrite,
    Rewound,
    Section,
    SessionEvent,
    StepStart,
    ToolPaused,
    ToolResult,
    ToolStarted,
    TurnEnd,
    UserUnqueued,
)
from snaffle.services.sessions import Sessions
from snaffle.services.trajectory import Entry, describe
from snaffle.services.undo import WRITES
from snaffle.support.threads import in_thread

MAX_ROWS = 1000
NESTED = 200
"""How many of the calls that a tool made the inspector lists."""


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
    events: Sequence[SessionEvent]

    def is_logged(self, message: Message) -> bool:
        """Say whether a message was sent just as the log has it."""
        return 0 < message.seq <= len(self.events) and self.events[message.seq - 1] is message


@attrs.frozen
class Row:
    """An event, with what the rest of the log says of it."""

    event: SessionEvent
    entry: Entry
    place: tuple[int, int]
    use: ToolUse | None
    """The call that it is about."""
    failed: bool
    undone: bool

    @classmethod
    def of(cls, event: SessionEvent, log: Log) -> "Row":
        """Look an event of `log` up."""
        place, undone = log.places[event.seq - 1], log.is_undone(event.seq)
        return cls(event, _entry(event, log), place, _use(event, log), _failed(event, log), undone)

    @property
    def depth(self) -> int:
        """How many calls its own is nested in."""
        depth, use = 0, self.use
        while use and (use := use.outer):
            depth += 1
        return depth


def _use(event: SessionEvent, log: Log) -> ToolUse | None:
    if isinstance(event, ToolStarted | ToolPaused):
        earlier = (log.uses.get(seq) for seq in range(event.seq, 0, -1))
        return next((use for use in earlier if use and use.call.call_id == event.call_id), None)
    return log.uses.get(event.seq) or log.revised.get(event.seq)


def _failed(event: SessionEvent, log: Log) -> bool:
    if type(event) is ToolResult:
        return timeline.has_failed(use) if (use := log.uses.get(event.seq)) else event.is_error
    return type(event) is RequestRetry or (type(event) is TurnEnd and event.reason == "error")


def _entry(event: SessionEvent, log: Log) -> Entry:
    """Put in words the events that mean little without the ones that they point at."""
    match event:
        case Rewound(before=seq) | UserUnqueued(queued=seq) if not 0 < seq < event.seq:
            pass
        case Rewound(before=seq) if type(target := log.events[seq - 1]) is Rewound:
            return Entry(f"redid the turn that event {seq} undid", _entry(target, log).body)
        case Rewound(before=seq):
            return Entry(f"undid turn {log.places[seq - 1][0]}", describe(log.events[seq - 1]).body)
        case UserUnqueued(queued=seq):
            return Entry("taken back", describe(log.events[seq - 1]).body)
        case ToolStarted():
            return Entry("was allowed")
        case ToolPaused(pending=pending) if pending:
            asked = "\n".join(call.question or call.reason for call in pending)
            return Entry(f"waits for {'an answer' if pending[0].question else 'approval'}", asked)
        case PluginEvent() if (use := log.revised.get(event.seq)) and use.job_end:
            return Entry(
                f"its job {'ended' if use.job_end.status == 'done' else use.job_end.status}",
                use.job_end.output,
            )
        case PluginEvent(name, failure) if name == WRITES:
            return (
                Entry("this turn cannot be undone", str(failure))
                if failure
                else Entry("files saved for undo")
            )
    return describe(event)


def _matching(events: Sequence[SessionEvent], log: Log, query: Mapping[str, str]) -> Sequence[SessionEvent]:
    if turn := number(query.get("turn"), "The turn"):
        events = [event for event in events if log.places[event.seq - 1][0] == turn]
    if source := query.get("source"):
        events = [event for event in events if event.source == source]
    if kind := query.get("type"):
        events = [event for event in events if event.type == kind]
    if query.get("failed"):
        events = [event for event in events if _failed(event, log)]
    if words := query.get("q", "").split():
        search = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE).search
        entries = ((event, _entry(event, log)) for event in events)
        events = [event for event, entry in entries if search(entry.headline) or search(entry.body)]
    return events


def _step(events: Sequence[SessionEvent], step: int) -> Step:
    request, sections = _sent(events, step)
    if step == 1:
        return Step(step, request, sections, (), 0, events)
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
    return Step(step, request, sections, changes, kept, events)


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
    shown = [Row.of(event, log) for event in found[start : start + count]]
    html = site.part("trajectory.rows", shown)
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
    log = await site.log(request)
    row, step = Row.of(_event(log, request), log), None
    if row.place[1] and isinstance(row.event, StepStart | RequestRewrite | AssistantMessage):
        step = await in_thread(_step, log.events[:], row.place[1])
    children = await _children(site, log, use) if (use := row.use) else []
    raised = site.raised(log.id, use.call.call_id) if use else ""
    nested = [(inner, timeline.has_failed(inner)) for inner in use.nested[:NESTED]] if use else []
    repeatable = use and use.call.name in tools.shared(site) and _was_read(use, log)
    html = site.part("inspector.event", row, step, children, nested, raised, repeatable)
    return json({"html": html})


async def image(site: Site, request: Request) -> Response:
    """Serve one of an event's images."""
    blocks = getattr(_event(await site.log(request), request), "content", ())
    index = number(request.path_params["index"], "The image")
    if index >= len(blocks) or not isinstance(block := blocks[index], Image):
        raise HTTPException(404, "This event has no such image.")
    return Response(block.data, media_type=image_type(block))


def _event(log: Log, request: Request) -> SessionEvent:
    if not 1 <= (seq := number(request.path_params["seq"], "The event")) <= len(log.events):
        raise HTTPException(404, f"This session has no event {seq}.")
    return log.events[seq - 1]


def _was_read(use: ToolUse, log: Log) -> bool:
    """A call whose arguments could not be read is logged without them, so it cannot be made again."""
    replies = (event for event in reversed(log.events[: use.call.seq]) if type(event) is AssistantMessage)
    calls = next(replies, AssistantMessage(())).calls
    return not any(call.fault and call.call_id == use.call.call_id for call in calls)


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
    "GET /ui/sessions/{session}/events/{seq}/images/{index}": image,
}
