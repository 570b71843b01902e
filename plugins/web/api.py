"""The JSON API for sessions, turns and approvals. The UI uses it too."""

from pathlib import Path
from typing import Annotated, Literal

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.attachments import File, content_of, handed_back
from snaffle.plugins.web.messages import Body, json, number, read, while_connected
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import trajectory
from snaffle.services.agents import Reply
from snaffle.services.approval import Answer
from snaffle.services.budget import Budget
from snaffle.services.commands import is_command
from snaffle.services.history import request_at
from snaffle.services.host import Host
from snaffle.services.llm import Llm
from snaffle.services.roles import Roles
from snaffle.services.sessions import Sessions
from snaffle.support.threads import in_thread


class NewSession(Body, frozen=True):
    """The body that starts a session."""

    workspace: str | None = None
    model: str | None = None


class Title(Body, frozen=True):
    """The body that renames a session."""

    title: str


class ForkPoint(Body, frozen=True):
    """The body that forks a session, with the last seq to keep."""

    at: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Limits(Budget, frozen=True, forbid_unknown_fields=True):
    """A budget in a body. A misspelt limit must not pass for none."""

    def budget(self) -> Budget:
        """Return the same as the services take it."""
        return Budget(**msgspec.structs.asdict(self))


class NewTurn(Body, frozen=True):
    """The body that sends a message."""

    text: str
    files: tuple[File, ...] = ()
    model: str | None = None
    budget: Limits | None = None
    steer: bool = False
    wait: bool = False


class Choice(Body, frozen=True):
    """The body that answers an approval."""

    choice: Literal["once", "session", "always", "reject", "later"]
    reason: str = ""

    def answer(self) -> Answer:
        """Return the same as the services take it."""
        return Answer(self.choice, self.reason.strip())


class Resume(Body, frozen=True):
    """The body that answers a paused turn."""

    answers: dict[str, bool | str | Choice] = msgspec.field(default_factory=dict)
    model: str | None = None
    wait: bool = False


class Words(Body, frozen=True):
    """The body that answers a question, or runs a slash command."""

    text: str


async def list_sessions(site: Site, request: Request) -> Response:
    """List or search the sessions."""
    sessions, query = site.kernel.get(Sessions), request.query_params.get("q", "").strip()
    limit = number(request.query_params.get("limit"), "limit", 100)
    found = (
        [hit.info for hit in await sessions.search(query, limit=limit)] if query else await sessions.list()
    )
    return json([attrs.asdict(info) | {"state": site.state(info.id)} for info in found[:limit]])


async def create(site: Site, request: Request) -> Response:
    """Start a session."""
    wanted = await read(request, NewSession)
    workspace = folder(site, wanted.workspace or "")
    agent = await site.conversations.start(workspace, wanted.model)
    return json({"id": agent.id, "model": agent.model, "workspace": str(agent.workspace)}, 201)


def folder(site: Site, typed: str) -> Path:
    """Return the workspace that the user means. A relative path starts at the server's own."""
    try:
        if (path := site.kernel.get(Host).workspace / Path(typed.strip()).expanduser()).is_dir():
            return path
    except (OSError, RuntimeError):
        pass
    raise SnaffleError(f"The workspace {typed[:500]} is not a folder.")


async def describe(site: Site, request: Request) -> Response:
    """Give one session's facts and state."""
    log = await site.log(request)
    facts = {"id": log.id, "title": log.title, "workspace": log.header.workspace, "model": log.model or None}
    now = {"state": site.state(log.id), "seq": len(log.events), "problem": log.problem or None}
    await site.logs.price(log)
    spent = {"usage": msgspec.structs.asdict(log.usage), "cost": log.cost, "budget": log.budget}
    return json(facts | now | spent)


async def rename(site: Site, request: Request) -> Response:
    """Set a session's title."""
    await site.kernel.get(Sessions).rename(request.path_params["session"], (await read(request, Title)).title)
    return json({})


async def set_budget(site: Site, request: Request) -> Response:
    """Replace the limits on what a whole session may spend."""
    budget = (await read(request, Limits)).budget()
    async with site.conversations.use(request.path_params["session"]) as conversation:
        await site.kernel.get(Roles).assign(conversation.agent, {"budget": budget})
        await conversation.agent.session.flush(sync=True)
    return json({})


async def delete(site: Site, request: Request) -> Response:
    """Delete a session for good."""
    await site.conversations.delete(request.path_params["session"])
    return json({})


async def fork(site: Site, request: Request) -> Response:
    """Copy a session, up to an event, into a new one."""
    at = (await read(request, ForkPoint)).at
    id = await site.kernel.get(Sessions).fork(request.path_params["session"], at=at)
    site.sidebar.relist()
    site.activity.touch()
    return json({"id": id}, 201)


async def export(site: Site, request: Request) -> Response:
    """Give a session as a file."""
    session, format = request.path_params["session"], request.query_params.get("format", "jsonl")
    if format not in ("jsonl", "markdown"):
        raise HTTPException(400, "The format is jsonl or markdown.")
    stored = await site.kernel.get(Sessions).load(session)
    if not stored.events:
        stored.whole()
    data = trajectory.export(stored, "jsonl" if format == "jsonl" else "markdown")
    name = f"{session}.{'jsonl' if format == 'jsonl' else 'md'}"
    return Response(data, 200, {"content-disposition": f'attachment; filename="{name}"'}, "text/plain")


async def turn(site: Site, request: Request) -> Response:
    """Store a message, and then acknowledge it or wait for its reply."""
    wanted = await read(request, NewTurn)
    if wanted.steer and wanted.wait:
        raise HTTPException(400, "Give steer or wait, not both: a steering message has no reply of its own.")
    if wanted.steer and wanted.budget:
        raise HTTPException(400, "Give steer or budget, not both: a running turn keeps its own.")
    budget = wanted.budget.budget() if wanted.budget else None
    session, content = request.path_params["session"], content_of(wanted.text, wanted.files, site.mask)
    queued = await site.conversations.send(session, content, wanted.model, steer=wanted.steer, budget=budget)
    if not (queued and wanted.wait):
        return json({"queued": queued and str(queued.event.seq)}, 202)
    async with while_connected(request.receive):
        await queued.done.wait()
    return await _as_json(queued.reply)


async def command(site: Site, request: Request) -> Response:
    """Run a slash command, such as `/undo`, and give its answer."""
    if not is_command(line := (await read(request, Words)).text):
        raise HTTPException(400, "A command starts with a slash and its name. /help lists them.")
    async with site.conversations.use(request.path_params["session"]) as conversation:
        return json({"output": await site.conversations.command(conversation, line)})


async def pending(site: Site, request: Request) -> Response:
    """List the calls that a paused turn waits for."""
    log = await site.log(request)
    return json([] if log.in_turn else [msgspec.structs.asdict(call) for call in log.pending])


async def resume(site: Site, request: Request) -> Response:
    """Answer a paused turn, and then acknowledge that or wait for its reply."""
    wanted = await read(request, Resume)
    answers = {id: each.answer() if isinstance(each, Choice) else each for id, each in wanted.answers.items()}
    resuming = await site.conversations.resume(request.path_params["session"], answers, wanted.model)
    if not wanted.wait:
        return json({}, 202)
    async with while_connected(request.receive):
        await resuming.done.wait()
    return await _as_json(resuming.reply)


async def _as_json(reply: Reply) -> Response:
    ending = {"text": reply.text, "reason": reply.reason, "detail": reply.detail, "steps": reply.steps}
    spent = {"usage": msgspec.structs.asdict(reply.usage), "cost": await in_thread(lambda: reply.cost)}
    return json(ending | spent | {"pending": [msgspec.structs.asdict(call) for call in reply.pending]})


async def unqueue(site: Site, request: Request) -> Response:
    """Take back a message that is still waiting."""
    log, id = await site.log(request), request.path_params["id"]
    for seq in [seq for seq in log.queued if str(seq) == id]:
        if (unsent := await site.conversations.unqueue(log.id, seq)) is not None:
            return json(handed_back([unsent]))
    raise HTTPException(404, "This message is no longer in the queue.")


async def stop(site: Site, request: Request) -> Response:
    """Stop the running turn, and hand back the queue."""
    if (session := request.path_params["session"]) not in site.conversations.open:
        await site.log(request)  # A mistyped id must not pass for a turn that has been stopped.
    return json(handed_back(await site.conversations.stop(session)))


async def stop_job(site: Site, request: Request) -> Response:
    """Stop a background job."""
    await site.jobs.stop(request.path_params["session"], request.path_params["id"])
    return json({})


async def events(site: Site, request: Request) -> Response:
    """Give a session's events."""
    return json((await site.log(request)).events[number(request.query_params.get("after"), "after") :])


async def sent(site: Site, request: Request) -> Response:
    """Give the body that the model was sent at a step."""
    rebuilt = request_at((await site.log(request)).events, number(request.path_params["step"], "The step"))
    body = site.kernel.get(Llm).provider(rebuilt.model).adapter.body(rebuilt)
    return Response(body, media_type="application/json")


async def approvals(site: Site, request: Request) -> Response:
    """List the approvals and questions that wait for an answer."""
    return json([pending.as_json() for pending in site.approvals.pending.values()])


async def answer(site: Site, request: Request) -> Response:
    """Answer an approval, or put off an approval or a question."""
    site.approvals.answer(request.path_params["id"], (await read(request, Choice)).answer())
    return json({})


async def reply(site: Site, request: Request) -> Response:
    """Answer a question."""
    site.approvals.answer(request.path_params["id"], (await read(request, Words)).text)
    return json({})


ROUTES: Routes = {
    "GET /api/sessions": list_sessions,
    "POST /api/sessions": create,
    "GET /api/sessions/{session}": describe,
    "PATCH /api/sessions/{session}": rename,
    "DELETE /api/sessions/{session}": delete,
    "POST /api/sessions/{session}/fork": fork,
    "GET /api/sessions/{session}/export": export,
    "POST /api/sessions/{session}/turns": turn,
    "POST /api/sessions/{session}/commands": command,
    "PUT /api/sessions/{session}/budget": set_budget,
    "GET /api/sessions/{session}/pending": pending,
    "POST /api/sessions/{session}/resume": resume,
    "DELETE /api/sessions/{session}/queue/{id}": unqueue,
    "POST /api/sessions/{session}/stop": stop,
    "DELETE /api/sessions/{session}/jobs/{id}": stop_job,
    "GET /api/sessions/{session}/events": events,
    "GET /api/sessions/{session}/steps/{step}/request": sent,
    "GET /api/approvals": approvals,
    "POST /api/approvals/{id}": answer,
    "POST /api/questions/{id}": reply,
}
