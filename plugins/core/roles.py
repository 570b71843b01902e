"""The default `roles` service: an agent's own tools, hand-offs between roles, and roles as tools.

The log's latest `agent/setup` says which role an agent is in, so a hand-off outlives the process.
"""

import math
from collections.abc import Collection, Iterator

import attrs
import msgspec

from snaffle.kernel import ConfigError, Context, Handle, suggest
from snaffle.services.agents import Agent, AgentClosed, Agents, PreStep
from snaffle.services.budget import Budget
from snaffle.services.content import well_formed
from snaffle.services.delegation import delegate
from snaffle.services.host import Notice
from snaffle.services.llm import Llm
from snaffle.services.log import AgentSetup, AssistantMessage, ToolResult
from snaffle.services.model_settings import NO_SETTINGS, ModelSettings
from snaffle.services.roles import Role, RoleOptions, Roles, check_type
from snaffle.services.tools import Call, Tool, ToolError, ToolExpected, Tools, tool

MAIN = AgentSetup().role
TRANSFER = "transfer_to_"


@attrs.frozen
class _Part:
    """A role, with its tools made and checked."""

    role: Role
    shared: tuple[str, ...] | None
    own: list[Tool]
    below: frozenset[str]
    """The names of its subagents' own tools. A restriction binds subagents too, so it must allow these."""


@attrs.define
class _Cast:
    """The roles that one agent can come to play."""

    parts: dict[str, _Part]
    settings: ModelSettings
    """What holds where a role does not say otherwise."""
    handles: list[Handle] = attrs.Factory(list)
    """The present role's tools and restriction."""


class CastRoles:
    """The default `Roles`."""

    def __init__(self, ctx: Context, tools: Tools, llm: Llm) -> None:
        self._ctx = ctx
        self._tools = tools
        self._llm = llm
        self._casts: dict[Agent, _Cast] = {}
        self._seen: set[str] = set()
        """The names of roles' own tools. A permission rule may name one before its role has come up."""
        ctx.on(PreStep, lambda event: self._hand_over(event.agent))
        ctx.on(AgentClosed, self._forget)
        ctx.on(ToolExpected, lambda event: event.name in self._seen or None)

    async def assign(self, agent: Agent, options: RoleOptions) -> None:
        """Put the agent in the role that its session was in, or else in the one that `options` describe."""
        stored = agent.session.history.setup
        if not (options or stored.seq):
            return
        check_type("budget", options.get("budget"), Budget | None, "a Budget")
        first = _first_role(options)
        parts = {role.name: await self._part(role, agent) for role in _reachable(first)}
        cast = self._casts[agent] = _Cast(parts, options.get("settings") or NO_SETTINGS)
        part = parts.get(stored.role) or parts[first.name]
        setup = _setup(part, cast)
        if part.role is first and not options.get("role"):
            setup = self._kept(agent, setup, stored, options)
        elif setup.role == stored.role:
            setup = msgspec.structs.replace(setup, settings=setup.settings.over(stored.settings))
        self._play(agent, part, setup, options.get("budget") or stored.budget)

    def _forget(self, event: AgentClosed) -> None:
        self._casts.pop(event.agent, None)

    def _kept(self, agent: Agent, setup: AgentSetup, stored: AgentSetup, options: RoleOptions) -> AgentSetup:
        """Return `stored` with what the options change."""
        if missing := set(stored.own_tools).difference(setup.own_tools) if setup.tools is None else ():
            text = f"Session {agent.id} goes on without {', '.join(sorted(missing))}."
            self._ctx.emit(Notice(f"{text} Give its tools and handoffs again when you open it.", "warning"))
        tools = stored if setup.tools is None else setup
        return AgentSetup(
            stored.role,
            stored.instructions if setup.instructions is None else setup.instructions,
            options.get("settings") or stored.settings,
            tools.tools,
            tuple(dict.fromkeys((*tools.own_tools, *setup.own_tools))),
        )

    def _play(self, agent: Agent, part: _Part, setup: AgentSetup, budget: Budget | None) -> None:
        cast, stored = self._casts[agent], agent.session.history.setup
        own_model = stored.own_model
        if part.role.name == setup.role:  # It is not, if the session is in a role that was not given again.
            own_model = own_model or agent.model
            agent.model = self._llm.resolve(part.role.model) if part.role.model else own_model
            own_model = own_model if part.role.model else None
        before, cast.handles = cast.handles, []
        for handle in before:
            handle.undo()
        if setup.tools is not None:
            names = {*setup.tools, *(each.name for each in part.own), *part.below}
            cast.handles.append(self._tools.restrict(agent, names))
        cast.handles += [self._tools.register(each, agent=agent) for each in part.own]
        setup = msgspec.structs.replace(setup, budget=budget, own_model=own_model)
        if setup != msgspec.structs.replace(stored, session="", seq=0, time=0.0, source=""):
            agent.session.append(setup, "agent")

    def _hand_over(self, agent: Agent) -> None:
        """Change roles between steps, so that all the calls of one reply run in the role that made them."""
        setup, cast = agent.session.history.setup, self._casts.get(agent)
        if cast and (part := cast.parts.get(_handed_to(agent))) and part.role.name != setup.role:
            self._play(agent, part, _setup(part, cast), setup.budget)

    async def _part(self, role: Role, agent: Agent, limit: Collection[str] | None = None) -> _Part:
        """`limit` has the shared tools of the role that calls this one as a subagent."""
        given = role.tools or ()
        shared = None if role.tools is None else tuple(each for each in given if isinstance(each, str))
        known = [schema.name for schema in self._tools.schemas()]
        for name in shared or ():
            if limit is not None and name not in limit:
                raise ConfigError(
                    f'The role "{role.name}" has the tool "{name}", which the agent that calls it lacks.'
                    " A subagent has no more shared tools than its parent, so give it to both."
                )
            if name not in known and (name in self._seen or not await self._ctx.serial(ToolExpected(name))):
                raise ConfigError(f'There is no shared tool named "{name}".{suggest(name, known)}')
        own = [
            _as_tool(each) if isinstance(each, Role) else tool(each)
            for each in given
            if not isinstance(each, str)
        ]
        own += [_transfer(each) for each in role.handoffs]
        names = [each.name for each in own]
        for each in own:
            if each.fault:
                raise ConfigError(f'The tool "{each.name}" cannot be used: {each.fault}')
            if each.name in known or names.count(each.name) > 1:
                raise ConfigError(f'Two tools are named "{each.name}". Rename yours with @tool(name=...).')
        self._seen.update(names)
        below: set[str] = set()
        for helper in (each for first in given if isinstance(first, Role) for each in _reachable(first)):
            part = await self._part(helper, agent, limit if shared is None else shared)
            below.update(part.below, (each.name for each in part.own))
        return _Part(role, shared, own, frozenset(below))


def _first_role(options: RoleOptions) -> Role:
    role = options.get("role") or Role(MAIN, tools=None)
    check_type("role", role, Role, "a Role")
    given = {name: options.get(name) for name in ("instructions", "tools", "handoffs", "settings")}
    first = attrs.evolve(role, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    return attrs.evolve(first, settings=first.settings.over(role.settings))


def _reachable(first: Role) -> Iterator[Role]:
    """Yield a role and all that it can lead to by hand-offs."""
    found = {first.name: first}
    queue = [first]
    for role in queue:
        for other in role.handoffs:
            if isinstance(other, Role) and other.name not in found:
                found[other.name] = other
                queue.append(other)
            elif isinstance(other, Role) and found[other.name] not in (other, first):
                raise ConfigError(f'Two different roles are named "{other.name}".')
    for role in queue:
        for name in role.handoffs:
            if isinstance(name, str) and name not in found:
                raise ConfigError(
                    f'"{role.name}" hands over to "{name}", which is no role.{suggest(name, found)}'
                )
        yield role


def _setup(part: _Part, cast: _Cast) -> AgentSetup:
    role, names = part.role, tuple(each.name for each in part.own)
    instructions = role.instructions and well_formed(role.instructions)
    return AgentSetup(role.name, instructions, role.settings.over(cast.settings), part.shared, names)


def _handed_to(agent: Agent) -> str:
    """Return the role that the model's latest reply handed over to, if any, going by the log's results."""
    for event in reversed(agent.session.events):
        if type(event) is AssistantMessage:
            break
        ran = event.name if type(event) is ToolResult and not event.is_error else ""
        if (
            ran.startswith(TRANSFER)
            and ran in agent.session.history.setup.own_tools
            and event.source != "history"
        ):
            return ran.removeprefix(TRANSFER)
    return ""


def _transfer(target: Role | str) -> Tool:
    name, about = (target, "") if isinstance(target, str) else (target.name, target.description)

    @tool(
        name=TRANSFER + name,
        description=f"Hand the conversation over to {name}. {about}".strip(),
        pinned=True,
    )
    async def transfer(call: Call) -> str:
        if call.agent and (taken := _handed_to(call.agent)):
            raise ToolError(f"You have already handed over to {taken}.")
        return f"The conversation is handed over. You are now {name}."

    return transfer


def _as_tool(role: Role) -> Tool:
    description = role.description or f"Give a task to the agent {role.name}, and get its report."

    @tool(name=role.name, description=description, timeout=math.inf, parallel=True)
    async def ask(call: Call, prompt: str) -> str:
        """Run the role as a subagent.

        Args:
            prompt: The whole task. It sees none of this conversation.
        """
        if not (call.agent and (agents := call.agent.ctx.find(Agents))):
            raise ToolError("Only an agent can start a subagent.")
        return (await delegate(agents, call, prompt, role=role))["text"]

    return ask


def apply(ctx: Context, tools: Tools, llm: Llm) -> None:
    """Provide `Roles`."""
    ctx.provide(Roles, CastRoles(ctx, tools, llm))
