"""The page that starts a session, and a session's chat."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import attrs
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.activity import Tail
from snaffle.plugins.web.api import Choice, Words
from snaffle.plugins.web.jobs import end_of, exited_badly, output_of
from snaffle.plugins.web.logs import Log, ToolUse
from snaffle.plugins.web.messages import json, number, read
from snaffle.plugins.web.site import Routes, Site
from snaffle.plugins.web.timeline import has_failed
from snaffle.services.commands import Commands
from snaffle.services.content import text_of
from snaffle.services.host import Host
from snaffle.services.llm import Llm, NoModel
from snaffle.services.log import AssistantMessage, SessionEvent, ToolCalled
from snaffle.services.sandbox import Sandbox
from snaffle.services.undo import Undo

PAGE = 120
"""Events that a chat shows at first, and then for each scroll to its top."""
PAGE_MARKDOWN = 50_000
"""Characters of replies at which a page ends early, as rendering them holds up the event loop."""
NESTED = 10
"""A tool's card shows this many of its latest calls, and as many earlier ones that failed."""

_SEEN = {"user/message", "assistant/message", "history/compact", "history/rewind", "turn/end"}


@attrs.frozen
class Standing:
    """How a call is doing, with any output that is not in its result."""

    status: str
    output: Tail = Tail()
    job: str | None = None
    """The id of its job, while that runs."""


def items(site: Site, log: Log, events: Iterable[SessionEvent]) -> str:
    """A call, its result and the calls that it made are one item, which each of them renders again."""
    shown: dict[int, SessionEvent | ToolUse] = {}
    for event in events:
        if use := log.uses.get(event.seq) or log.revised.get(event.seq):
            shown[use.outermost.call.seq] = use.outermost
        elif event.type in _SEEN:
            shown[event.seq] = event
    return "".join(
        call(site, log, item) if isinstance(item, ToolUse) else site.part("chat.item", item, log)
        for seq, item in shown.items()
        if not log.is_undone(seq)
    )


def call(site: Site, log: Log, use: ToolUse) -> str:
    """Render a call with its result, or with its output so far."""
    now = standing(site, log, use)
    output = attrs.evolve(now.output, text=now.output.text and site.mask(now.output.text))
    failed = itertools.islice(filter(has_failed, use.nested[:-NESTED]), NESTED)
    nested = [Markup(call(site, log, inner)) for inner in [*failed, *use.nested[-NESTED:]]]
    raised = site.raised(log.id, use.call.call_id)
    return site.part("chat.tool", use, attrs.evolve(now, output=output), nested, raised, log.header.workspace)


def standing(site: Site, log: Log, use: ToolUse) -> Standing:
    """Say how a call is doing now."""
    id = use.call.call_id
    if not (result := use.result):
        if use.pause or any(pending.request.call.call_id == id for pending in site.approvals.of(log.id)):
            return Standing("waiting")
        turn = site.activity.turns.get(log.id)
        return Standing("running", turn.outputs.get(id, Tail())) if turn else Standing("unfinished")
    if use.was_cut_off:
        return Standing("unfinished")
    if any(decision.verdict == "deny" for decision in result.decisions):
        return Standing("denied")
    if result.is_error or exited_badly(result.card):
        return Standing("failed")
    if id not in log.jobs:
        return Standing("done")
    job = next((job for job in site.jobs.of(log.id) if job.call.call_id == id), None)
    if job and job.state == "running":
        return Standing("running", output_of(job), job.id)
    if job and job.state == "killed":
        return Standing("stopped", output_of(job))
    end = use.job_end or (end_of(job) if job else None)
    return Standing(end.status, Tail(end.output, end.dropped)) if end else Standing("started")


def history(site: Site, log: Log, before: int) -> str:
    """Render the page of events that ends at the seq `before`."""
    start = before = min(before, len(log.events))
    size = 0
    while start > max(before - PAGE, 0) and size < PAGE_MARKDOWN:
        start -= 1
        if type(event := log.events[start]) is AssistantMessage:
            size += len(text_of(event.content))
        elif (use := log.uses.get(event.seq)) and use.outer:
            start = use.outermost.call.seq - 1
    events = [event for event in log.events[start:before] if _starts_an_item(event)]
    return site.part("chat.earlier", log.id, start) + items(site, log, events)


def _starts_an_item(event: SessionEvent) -> bool:
    return not event.parent if type(event) is ToolCalled else event.type in _SEEN


def model_of(site: Site, log: Log) -> str:
    """Return the model that the session's next step would use."""
    conversation = site.conversations.open.get(log.id)
    return conversation.agent.model if conversation else site.conversations.chosen.get(log.id, log.model)


def regions(site: Site, log: Log) -> dict[str, str]:
    """Render the parts of a chat that change in place, by their element's id."""
    conversation, busy = site.conversations.open.get(log.id), site.state(log.id) != "idle"
    waiting = [event for event in log.queued.values() if event.key is None]
    jobs = [job for job in site.jobs.of(log.id) if job.state == "running"]
    commands, window = conversation.commands if conversation else [], None
    with contextlib.suppress(SnaffleError):
        window = site.kernel.get(Llm).provider(log.model).context_window(log.model.partition("/")[2])
    paused = "" if busy or log.in_turn else site.part("cards.paused", log.id, log.pending)
    return {
        "approvals": site.part("cards.approvals", site.approvals.of(log.id)) + paused,
        "status": site.part("chat.status", log, busy, commands, site.kernel.find(Undo) is not None),
        "queue": site.part("chat.queue", waiting, busy),
        "jobs": site.part("chat.jobs", log.id, jobs),
        "meter": site.part("chat.meter", log, window, _mode(site, log)),
    }


def _mode(site: Site, log: Log) -> str | None:
    """A sandbox mode that was chosen for a session holds only under the config that it was chosen under."""
    sandbox = site.kernel.find(Sandbox)
    return log.mode.sandbox if sandbox and sandbox.mode(None) == log.mode.configured else None


def workspaces(site: Site) -> list[str]:
    """Return the folders to suggest for a new session."""
    own = [str(host.workspace)] if (host := site.kernel.find(Host)) else []
    recent = [listed.info.workspace for listed in site.sidebar.newest() if listed.info.workspace]
    return list(dict.fromkeys(own + recent))


def _choices(site: Site) -> dict[str, Any]:
    llm, commands = site.kernel.find(Llm), site.kernel.find(Commands)
    ready = []
    for provider in llm.providers() if llm else ():
        with contextlib.suppress(SnaffleError):
            if provider.default_model and not provider.lacks():
                ready.append(f"{provider.name}/{provider.default_model}")
    return {"models": ready, "commands": commands.list() if commands else []}


async def new(site: Site, request: Request) -> Response:
    """Serve the page that starts a session."""
    try:
        model = site.kernel.get(Llm).resolve()
    except NoModel:
        return RedirectResponse("/settings/models", 303)
    return site.page("new.html", model=model, workspaces=workspaces(site), **_choices(site))


async def page(site: Site, request: Request) -> Response:
    """Serve a session's chat."""
    log = await site.log(request)
    values: dict[str, Any] = {"history": history(site, log, len(log.events)), "regions": regions(site, log)}
    return site.page("chat.html", log=log, model=model_of(site, log), **values, **_choices(site))


async def earlier(site: Site, request: Request) -> Response:
    """Serve the events above those that a chat already shows."""
    before = number(request.query_params.get("before"), "before")
    return json({"html": history(site, await site.log(request), before)})


async def answer_paused(site: Site, request: Request) -> Response:
    """Answer one call of a paused turn, with the body that a running turn's would take."""
    is_question = request.path_params["kind"] == "questions"
    answer = (await read(request, Words)).text if is_question else (await read(request, Choice)).answer()
    await site.conversations.resume(
        request.path_params["session"], {request.query_params.get("call", ""): answer}
    )
    return json({})


ROUTES: Routes = {
    "GET /": new,
    "GET /sessions/{session}": page,
    "GET /ui/sessions/{session}/earlier": earlier,
    "POST /ui/sessions/{session}/paused/{kind}": answer_paused,
}
