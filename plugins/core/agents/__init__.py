"""The default `agents` service. It keeps the log of every turn, and leaves the steps to the `Loop`.

`agent` is a conversation's life, `run` a turn's start and end, and `steps` what a loop can do in between.
`opening` reads an agent's options, `offer` adds them to each request, and `answers` gets typed answers.
"""

from functools import partial
from typing import Unpack

import trio

from snaffle.kernel import Context, Service
from snaffle.plugins.core.agents.agent import LiveAgent
from snaffle.plugins.core.agents.opening import Opening
from snaffle.plugins.core.agents.steps import Spine
from snaffle.services.agents import Agent, AgentClosed, AgentOpened, AgentOptions, Agents
from snaffle.services.credentials import ErrorMasker
from snaffle.services.host import Host
from snaffle.services.llm import Llm
from snaffle.services.loop import Loop
from snaffle.services.prompt import Prompt
from snaffle.services.roles import Roles
from snaffle.services.sessions import Session, Sessions
from snaffle.services.store import NoSession
from snaffle.services.tools import Tools


class LiveAgents(Service):
    """The default `Agents`."""

    gate_methods = ()

    def __init__(self, ctx: Context, spine: Spine, roles: Roles, sessions: Sessions, host: Host) -> None:
        super().__init__(ctx)
        self._spine = spine
        self._roles = roles
        self._sessions = sessions
        self._host = host
        self._open: dict[str, Agent] = {}

    def find(self, session: str) -> Agent | None:
        """Return the agent that has this session open here."""
        return self._open.get(session)

    async def open(self, *, parent: Agent | None = None, **options: Unpack[AgentOptions]) -> Agent:
        """Start or resume a session, with an agent that ends with its parent or with the caller."""
        opening = Opening(options, parent)
        session = options.get("session")
        log = await self._resume(session, options.get("create", False)) if session is not None else None
        try:
            last_used = log.history.snapshot.model if log and log.history.snapshot else None
            model = self._spine.llm.resolve(opening.model or last_used)
            if log is None:
                folder = opening.workspace or self._host.workspace.resolve()
                log = await self._sessions.create(
                    folder, id=session, parent=parent.id if parent else None, metadata=opening.metadata
                )
            opening.check(log)
            limit = options.get("max_steps") or self._spine.loop.max_steps
            return await self._mount(LiveAgent(self._spine, log, model, limit, parent, opening.deps), opening)
        except BaseException:
            if log:
                await log.aclose()
            raise

    async def _resume(self, session: str, create: bool) -> Session | None:
        try:
            return await self._sessions.open(session)
        except NoSession:
            if not create:
                raise
        return None

    async def _mount(self, agent: LiveAgent, opening: Opening) -> Agent:
        unclaimed = [agent]  # The plugin must not keep it, or a closed log would wait for the collector.

        def scope(ctx: Context, agents: Agents) -> None:
            """It needs `Agents` so that it ends before this service does, whoever opened it."""
            agent = unclaimed.pop()
            agent.ctx = ctx
            ctx.defer(partial(self._close, agent))
            self._open[agent.id] = agent

        agent.scope = (agent.parent.ctx if agent.parent else self.owner).plugin(
            scope, name=f"agent {agent.id}"
        )
        try:
            await agent.scope.ready()
            await self._roles.assign(agent, opening.role)
            opening.seed(agent.session)
            await agent.session.flush()
        except BaseException:
            with trio.CancelScope(shield=True):
                await agent.aclose()
            raise
        self.ctx.emit(AgentOpened(agent))
        return agent

    async def _close(self, agent: LiveAgent) -> None:
        agent.scope.undo()
        del self._open[agent.id]
        try:
            agent.inbox.close()
            await agent.session.aclose()
        finally:
            self.ctx.emit(AgentClosed(agent))


def apply(
    ctx: Context,
    llm: Llm,
    tools: Tools,
    prompt: Prompt,
    loop: Loop,
    roles: Roles,
    sessions: Sessions,
    host: Host,
) -> None:
    """Provide `Agents`."""
    spine = Spine(llm, tools, prompt, loop, ErrorMasker(ctx))
    ctx.provide(Agents, LiveAgents(ctx, spine, roles, sessions, host))
