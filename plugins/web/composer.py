"""What the composer sends: a message with its files, or a slash command."""

from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from snaffle.kernel import SnaffleError
from snaffle.plugins.web.api import folder
from snaffle.plugins.web.attachments import File, content_of
from snaffle.plugins.web.conversations import Duplicate
from snaffle.plugins.web.messages import Body, json, read
from snaffle.plugins.web.site import Routes, Site
from snaffle.services.commands import is_command
from snaffle.services.content import well_formed
from snaffle.services.mentions import UNFINISHED, Mentions
from snaffle.services.modes import PLAN, Modes

MAX_OFFERS = 50


class Said(Body, frozen=True):
    """The body that the composer sends."""

    text: str
    files: tuple[File, ...] = ()
    model: str | None = None
    steer: bool = True
    workspace: str | None = None
    """Given by the page that starts a session. It chooses the id, so that sending twice starts one."""
    plan: bool = False
    """Start the session in plan mode."""
    unless_after: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Given when the first try got no answer."""


class Typing(Body, frozen=True):
    """The body that asks for completions: what comes just before the cursor."""

    text: Annotated[str, msgspec.Meta(max_length=1000)]
    workspace: str


async def say(site: Site, request: Request) -> Response:
    """Take a message or a command. A first message that is refused leaves no session behind."""
    said, session = await read(request, Said), request.path_params["session"]
    if is_command(said.text):
        return await _command(site, session, said)
    content = content_of(said.text, said.files, site.mask)
    start_in = None if said.workspace is None else folder(site, said.workspace)
    duplicate = False
    try:
        async with site.conversations.use(session, said.model, start_in) as conversation:
            agent = conversation.agent
            if said.text.strip() and (mentions := site.kernel.find(Mentions)):
                content[:1] = (await mentions.expand(agent, said.text)).content
            if said.plan and not agent.session.history.turn:
                await site.kernel.get(Modes).set(agent, PLAN)
            await site.conversations.send(
                session,
                content,
                said.model,
                steer=said.steer,
                can_be_held=True,
                unless_after=said.unless_after,
            )
    except Duplicate:
        duplicate = True
    except SnaffleError:
        if (
            start_in
            and (left := site.conversations.open.get(session))
            and not left.agent.session.history.turn
        ):
            await site.conversations.delete(session)
        raise
    model, seq = said.model or agent.model, len(agent.session.events)
    return json({"session": session, "model": model, "seq": seq, "duplicate": duplicate})


async def _command(site: Site, session: str, said: Said) -> Response:
    """Before there is a session, a command gets one that stays only if the command logs something."""
    if on_trial := said.workspace is not None:
        workspace = folder(site, said.workspace or "")
        session = (await site.conversations.start(workspace, said.model, kept=False)).id
    async with site.conversations.use(session, said.model) as conversation:
        agent, logged = conversation.agent, len(conversation.agent.session.events)
        try:
            output = await site.conversations.command(conversation, said.text)
        finally:
            if dropped := on_trial and len(agent.session.events) == logged:
                await agent.aclose()
                site.sidebar.remove(session)
    name = said.text.split()[0]
    html = site.part("chat.answer", output, name == "/diff")
    model = agent.model if name == "/model" else said.model or agent.model  # Else the box keeps its choice.
    return json({"session": None if dropped else session, "model": model, "output": html})


async def complete(site: Site, request: Request) -> Response:
    """Offer the files for the `@path` that a text ends in. `typed` is the part that an offer replaces."""
    asked, mentions = await read(request, Typing), site.kernel.find(Mentions)
    if not (mentions and (mention := UNFINISHED.search(asked.text))):
        return json({"typed": "", "offers": []})
    offers = await mentions.complete(folder(site, asked.workspace), mention[1])
    return json({"typed": mention[0], "offers": [well_formed(each) for each in offers[:MAX_OFFERS]]})


ROUTES: Routes = {"POST /ui/sessions/{session}/say": say, "POST /ui/mentions": complete}
