"""The Tools view: try any tool from a form, and see what the model would get."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web import forms
from snaffle.plugins.web.activity import Tail
from snaffle.plugins.web.approvals import from_browser
from snaffle.plugins.web.markup import compact
from snaffle.plugins.web.messages import Body, EventStream, Write, frame, json, number, read
from snaffle.plugins.web.sidebar import TOOL_FORM
from snaffle.plugins.web.site import Routes, Site
from snaffle.services import llm
from snaffle.services.agents import Agent, Agents
from snaffle.services.host import Host
from snaffle.services.llm import Llm, NoModel, Provider
from snaffle.services.log import ToolSchema
from snaffle.services.sessions import Sessions
from snaffle.services.tools import Progress, Tools
from snaffle.support.tracebacks import describe

PROGRESS_SECONDS = 0.1
SCRATCH = TOOL_FORM + secrets.token_hex(4)
"""The session in which a form's call runs. Its id stays, so that `edit` knows what `read` has shown."""


class Filled(Body, frozen=True):
    """What a form holds."""

    arguments: str
    """As JSON text, in which a browser cannot round a number."""


@attrs.frozen
class Source:
    """Where a form's call runs, and the logged call that it starts from, if any."""

    workspace: Path
    arguments: str | None = None


class _NoModel:
    """An agent must name a model, although a form's asks none. This stands in until one is set up."""

    async def stream(self, request: llm.Request, on_chunk: llm.OnChunk) -> llm.Completion:
        raise NoModel("This tool needs a model. Set one up under Models.")

    def body(self, request: llm.Request) -> bytes:
        return b"{}"


def shared(site: Site) -> dict[str, ToolSchema]:
    """Return the tools that have a form, by name. Those that belong to one session have none."""
    tools = site.kernel.find(Tools)
    return {schema.name: schema for schema in tools.schemas()} if tools else {}


def _find(site: Site, name: str) -> ToolSchema:
    for schema in site.kernel.get(Tools).schemas():
        if schema.name == name:
            return schema
    raise HTTPException(404, f'There is no tool "{name}".')


async def _source(site: Site, request: Request) -> Source:
    """`?session=ID&event=SEQ` names a call that was made."""
    if not (session := request.query_params.get("session")):
        return Source(site.kernel.get(Host).workspace)
    log, seq = await site.logs.get(session), number(request.query_params.get("event"), "The event")
    if not (use := log.uses.get(seq)):
        raise HTTPException(404, f"Event {seq} of that session is not a tool call.")
    return Source(Path(log.header.workspace), compact(use.call.arguments))


def _decoded(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise SnaffleError(f"The arguments are not a JSON object: {error}.") from None


def _control(tool: ToolSchema, arguments: str | None) -> forms.Control:
    if arguments is None:
        return forms.control_of(tool.parameters)
    try:
        return forms.control_of(tool.parameters, _decoded(arguments))
    except SnaffleError:
        return forms.unreadable(arguments)


def regions(site: Site, selected: str) -> dict[str, str]:
    """Render the parts of the view that change, by their ids."""
    schemas = shared(site)
    waiting = [
        attrs.evolve(pending, sessions=())  # The session is over with the call, so nothing can last for it.
        for pending in site.approvals.pending.values()
        if not pending.sessions or pending.sessions[-1].startswith(SCRATCH)
    ]
    return {
        "tools": site.part("tools.index", schemas.values(), selected),
        "about": site.part("tools.about", schemas.get(selected), selected),
        "schema": site.part("tools.schema", schemas.get(selected)),
        "approvals": site.part("cards.approvals", waiting),
    }


async def page(site: Site, request: Request) -> Response:
    """Show the list of tools, and the form of the chosen one."""
    name, source = request.path_params.get("name", ""), await _source(site, request)
    control = _control(_find(site, name), source.arguments) if name else None
    values: dict[str, Any] = {"regions": regions(site, name), "control": control, "source": source}
    return site.page("tools.html", item=name, any_tools=bool(shared(site)), **values)


async def refill(site: Site, request: Request) -> Response:
    """Render the controls for a tool's schema as it is now, with what the form held."""
    control = _control(_find(site, request.path_params["name"]), (await read(request, Filled)).arguments)
    return json({"html": site.part("tools.controls", control)})


async def run(site: Site, request: Request) -> Response:
    """Call a tool past all the policies, and stream its output and then its result. Leaving stops it."""
    name, source = _find(site, request.path_params["name"]).name, await _source(site, request)
    arguments = _decoded((await read(request, Filled)).arguments)

    async def produce(write: Write) -> None:
        from_browser.set(True)
        try:
            async with _scratch_agent(site, source.workspace) as agent, _progress(site, agent, write):
                result = await site.kernel.get(Tools).call(name, arguments, agent)
                html = site.part(
                    "inspector.tool_call", arguments, result, site.raised(agent.id, result.call_id)
                )
                await write(frame({"html": html}))
                while any(job.state == "running" for job in site.jobs.of(agent.id)):
                    await trio.sleep(PROGRESS_SECONDS)
        except Exception as error:
            await write(frame({"error": site.mask(describe(error))}))

    return EventStream(produce)


@contextlib.asynccontextmanager
async def _scratch_agent(site: Site, workspace: Path) -> AsyncIterator[Agent]:
    """Policies treat an agent's call as the model's, and tools work in its workspace. It leaves no log."""
    agents, sessions = site.kernel.get(Agents), site.kernel.get(Sessions)
    id = f"{SCRATCH}-{secrets.token_hex(4)}" if agents.find(SCRATCH) else SCRATCH
    with trio.CancelScope(shield=True), _some_model(site.kernel.get(Llm), id) as model:
        agent = await agents.open(session=id, create=True, workspace=workspace, model=model)
    try:
        yield agent
    finally:
        with trio.CancelScope(shield=True):
            await agent.aclose()
            await sessions.delete(id)


@contextlib.contextmanager
def _some_model(service: Llm, name: str) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        try:
            model = service.resolve()
        except NoModel:
            stack.callback(service.register(Provider(name, _NoModel())).undo)
            model = f"{name}/none"
        yield model


@contextlib.asynccontextmanager
async def _progress(site: Site, agent: Agent, write: Write) -> AsyncIterator[None]:
    """Send the end of the call's output as it grows, for as long as the block lasts."""
    output = sent = Tail()

    def heard(event: Progress) -> None:
        nonlocal output
        if event.call.agent is agent:
            output = output.extended(event.text)

    async def send() -> None:
        nonlocal sent
        if output is not sent:
            sent = output
            await write(frame({"output": site.part("tools.output", sent)}))

    async def keep_sending() -> None:
        while True:
            await trio.sleep(PROGRESS_SECONDS)
            await send()

    agent.ctx.on(Progress, heard)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_sending)
        yield
        nursery.cancel_scope.cancel()
    await send()


ROUTES: Routes = {
    "GET /tools": page,
    "GET /tools/{name}": page,
    "POST /ui/tools/{name}": run,
    "POST /ui/tools/{name}/form": refill,
}
