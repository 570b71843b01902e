"""The page that starts a session, and a session's chat."""

import contextlib
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.logs import Log
from snaffle.plugins.web.messages import Body, json, number, read
from snaffle.plugins.web.site import Routes, Site
from snaffle.services.cards import TerminalCard
from snaffle.services.commands import Commands, is_command
from snaffle.services.content import text_of
from snaffle.services.host import Host
from snaffle.services.llm import Llm, NoModel
from snaffle.services.log import AssistantMessage, SessionEvent, ToolCalled, ToolResult

PAGE = 120
"""Events that a chat shows at first, and then for each scroll to its top."""
PAGE_MARKDOWN = 50_000
"""Characters of replies at which a page ends early, as rendering them holds up the event loop."""

_SEEN = {"user/message", "assistant/message", "tool/call", "history/compact", "turn/end"}


class Said(Body, frozen=True):
    """What the composer sends: a message, or a slash command."""

    text: str
    model: str | None = None
    steer: bool = True


def items(site: Site, log: Log, events: Iterable[SessionEvent]) -> str:
    """A call and its result are one item, so a result renders its call again."""
    calls_too = (log.uses[e.seq].call if type(e) is ToolResult and e.seq in log.uses else e for e in events)
    shown = {event.seq: event for event in calls_too if event.type in _SEEN}
    return "".join(
        call(site, log, event) if type(event) is ToolCalled else site.part("chat.item", event)
        for event in shown.values()
    )


def call(site: Site, log: Log, event: ToolCalled) -> str:
    """Render a call with its result, or with its output so far."""
    use, output = log.uses[event.seq], ""
    if not (result := use.result):
        status, output = progress(site, log, event)
    elif any(decision.verdict == "deny" for decision in result.decisions):
        status = "denied"
    else:
        exited_badly = isinstance(result.card, TerminalCard) and result.card.exit_code
        status = "failed" if result.is_error or exited_badly else "done"
    raised = site.raised(log.id, event.call_id)
    return site.part("chat.tool", use, status, output and site.mask(output), raised, log.header.workspace)


def progress(site: Site, log: Log, event: ToolCalled) -> tuple[str, str]:
    """Return the status and the latest output of a call that has no result."""
    if any(pending.request.call.call_id == event.call_id for pending in site.approvals.of(log.id)):
        return "waiting", ""
    turn = site.activity.turns.get(log.id)
    return ("running", turn.progress.get(event.call_id, "")) if turn else ("unfinished", "")


def history(site: Site, log: Log, before: int) -> str:
    """Render the page of events that ends at the seq `before`."""
    start = before = min(before, len(log.events))
    size = 0
    while start > max(before - PAGE, 0) and size < PAGE_MARKDOWN:
        start -= 1
        if type(event := log.events[start]) is AssistantMessage:
            size += len(text_of(event.content))
    events = [event for event in log.events[start:before] if type(event) is not ToolResult]
    return site.part("chat.earlier", log.id, start) + items(site, log, events)


def model_of(site: Site, log: Log) -> str:
    """Return the model that the session's next step would use."""
    conversation = site.conversations.open.get(log.id)
    return conversation.agent.model if conversation else site.conversations.chosen.get(log.id, log.model)


def regions(site: Site, log: Log) -> dict[str, str]:
    """Render the parts of a chat that change in place, by their element's id."""
    conversation = site.conversations.open.get(log.id)
    waiting = [(event, text_of(event.content)) for event in log.queued.values() if event.key is None]
    window = None
    with contextlib.suppress(SnaffleError):
        window = site.kernel.get(Llm).provider(log.model).context_window(log.model.partition("/")[2])
    return {
        "approvals": site.part("cards.approvals", site.approvals.of(log.id)),
        "queue": site.part("chat.queue", log.id, waiting, bool(conversation and conversation.busy)),
        "meter": site.part("chat.meter", log.usage, log.context_used, window),
    }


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


async def say(site: Site, request: Request) -> Response:
    """Take what was typed in the composer."""
    said = await read(request, Said)
    async with site.conversations.use(request.path_params["session"], said.model) as conversation:
        agent = conversation.agent
        if is_command(said.text):
            output = await site.kernel.get(Commands).run(agent, said.text)
            return json({"model": agent.model, "output": output})
        await site.conversations.send(agent.id, said.text, said.model, steer=said.steer)
    return json({"model": said.model or agent.model})


ROUTES: Routes = {
    "GET /": new,
    "GET /sessions/{session}": page,
    "GET /ui/sessions/{session}/earlier": earlier,
    "POST /ui/sessions/{session}/say": say,
}
