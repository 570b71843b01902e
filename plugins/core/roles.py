"""The default `roles` service: an agent's own tools, hand-offs between roles, and roles as tools.

The log's latest `agent/setup` says which role an agent is in, so a hand-off outlives the process.
"""

import math
from collections.abc import Collection, Iterator

import attrs
import msgspec
from msgspec.structs import replace

from snaffle.kernel import ConfigError, Context, Handle, suggest
from snaffle.services.agents import Agent, AgentClosed, Agents, PreStep, TurnEnded
from snaffle.services.budget import Budget
from snaffle.services.content import well_formed
from snaffle.services.delegation import delegate
from snaffle.services.host import Notice
from snaffle.services.llm import Llm
from snaffle.services.log import AgentSetup, AssistantMessage, ToolResult
from snaffle.services.model_settings import ModelSettings
from snaffle.services.roles import Role, RoleOptions, Roles, check_type
from snaffle.services.tools import Call, Tool, ToolError, ToolExpected, Tools, as_tool, tool

MAIN = AgentSetup().role
TRANSFER = "transfer_to_"


@attrs.frozen
class _Part:
    """A role, with its tools made and checked."""

    setup: AgentSetup
    model: str | None
    own: list[Tool]
    below: frozenset[str]
    """The names of its subagents' own tools. A restriction binds subagents too, so it must allow these."""


class _Cast(msgspec.Struct):
    """The roles that one agent can come to play."""

    parts: dict[str, _Part]
    settings: ModelSettings
    budget: Budget | None
    """With `settings`, the agent's in every role."""
    handles: list[Handle] = []
    """The present role's tools and restriction."""


class CastRoles:
    """The default `Roles`."""

    def __init__(self, ctx: Context, tools: Tools, llm: Llm) -> None:
        self._ctx = ctx
        self._tools = tools
        self._llm = llm
        self._casts: dict[Agent, _Cast] = {}
        self._functions: dict[Agent, list[Tool]] = {}
        """Each agent's own tools, less its hand-offs. A subagent that has no role of its own gets these."""
        self._seen: set[str] = set()
        """The names of roles' own tools. A permission rule may name one before its role has come up."""
        ctx.on(PreStep, lambda event: self._hand_over(event.agent))
        ctx.on(TurnEnded, self._after_turn)
        ctx.on(AgentClosed, self._forget)
        ctx.on(ToolExpected, lambda event: event.name in self._seen or None)

    async def assign(self, agent: Agent, options: RoleOptions) -> None:
        """Put the agent in the role that its session was in, or else in the one that `options` describe."""
        stored = agent.session.history.setup
        if not (options or stored.seq):
            self._inherit(agent)
            return
        check_type("budget", options.get("budget"), Budget | None, "a Budget")
        check_type("settings", options.get("settings"), ModelSettings | None, "a ModelSettings")
        first = _first_role(options)
        parts = {role.name: await self._part(role) for role in _reachable(first)}
        if not options.get("role"):
            # The options describe the role that the session is in, unless it has gone on to a hand-off's.
            earlier = _latest(agent, MAIN) if stored.role in parts else stored
            parts[earlier.role] = self._kept(agent, parts.pop(MAIN), earlier)
        settings, budget = options.get("settings") or stored.settings, options.get("budget") or stored.budget
        handles = self._casts[agent].handles if agent in self._casts else []
        cast = self._casts[agent] = _Cast(parts, settings, budget, handles)
        self._play(agent, cast, parts.get(stored.role) or parts[first.name])

    def _gives_way(self, name: str) -> bool:
        return any(each.fallback and each.tool.name == name for each in self._tools.list())

    def _forget(self, event: AgentClosed) -> None:
        self._casts.pop(event.agent, None)
        self._functions.pop(event.agent, None)

    def _inherit(self, agent: Agent) -> None:
        """Give a subagent its parent's functions. Every restriction of the parent binds it as well."""
        if agent.parent and (functions := self._functions.get(agent.parent)):
            self._functions[agent] = functions
            for each in functions:
                self._tools.register(each, agent=agent)

    def _after_turn(self, event: TurnEnded) -> None:
        """Carry out a hand-off that no step followed. Paused calls keep their role until they run."""
        if not (event.agent.session.history.paused or event.agent.ctx.closed):
            self._hand_over(event.agent)

    def _kept(self, agent: Agent, part: _Part, earlier: AgentSetup) -> _Part:
        """Fill in what the options left out from an earlier setup."""
        given = part.setup
        tools = earlier if given.tools is None else given
        if missing := sorted(set(tools.own_tools).difference(given.own_tools)):
            text = f"Session {agent.id} goes on without {', '.join(missing)}."
            self._ctx.emit(Notice(f"{text} Give its tools and handoffs again when you open it.", "warning"))
        own = tuple(dict.fromkeys((*tools.own_tools, *given.own_tools)))
        instructions = earlier.instructions if given.instructions is None else given.instructions
        setup = AgentSetup(
            earlier.role, instructions, tools=tools.tools, own_tools=own, role_settings=earlier.role_settings
        )
        return attrs.evolve(part, setup=setup, model=agent.model if earlier.own_model else None)

    def _play(self, agent: Agent, cast: _Cast, part: _Part) -> None:
        stored = agent.session.history.setup
        own_model = stored.own_model or agent.model
        agent.model = self._llm.resolve(part.model) if part.model else own_model
        for handle in cast.handles:
            handle.undo()
        cast.handles.clear()
        if part.setup.tools is not None:
            names = {*part.setup.tools, *(each.name for each in part.own), *part.below}
            cast.handles.append(self._tools.restrict(agent, names))
        for each in part.own:
            cast.handles.append(self._tools.register(each, agent=agent))
        self._functions[agent] = [each for each in part.own if not each.name.startswith(TRANSFER)]
        setup = replace(
            part.setup,
            settings=cast.settings,
            budget=cast.budget,
            own_model=own_model if part.model else None,
        )
        if setup != replace(stored, session="", seq=0, time=0.0, source=""):
            agent.session.append(setup, "agent")

    def _hand_over(self, agent: Agent) -> None:
        """Change roles between steps, so that all the calls of one reply run in the role that made them."""
        cast = self._casts.get(agent)
        if cast and (part := cast.parts.get(_handed_to(agent))) and part.setup.role != agent.role:
            self._play(agent, cast, part)

    async def _part(self, role: Role, limit: Collection[str] | None = None) -> _Part:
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
            _subagent(each) if isinstance(each, Role) else as_tool(each)
            for each in given
            if not isinstance(each, str)
        ]
        own += [_transfer(each) for each in role.handoffs]
        names = [each.name for each in own]
        for each in own:
            if each.fault:
                raise ConfigError(f'The tool "{each.name}" cannot be used: {each.fault}')
            if names.count(each.name) > 1 or (each.name in known and not self._gives_way(each.name)):
                raise ConfigError(f'Two tools are named "{each.name}". Rename yours with @tool(name=...).')
        self._seen.update(names)
        below: set[str] = set()
        for helper in (each for first in given if isinstance(first, Role) for each in _reachable(first)):
            part = await self._part(helper, limit if shared is None else shared)
            below.update(part.below, (each.name for each in part.own))
        instructions = role.instructions and well_formed(role.instructions)
        setup = AgentSetup(
            role.name, instructions, tools=shared, own_tools=tuple(names), role_settings=role.settings
        )
        return _Part(setup, role.model, own, frozenset(below))


def _first_role(options: RoleOptions) -> Role:
    role = options.get("role") or Role(MAIN, tools=None)
    check_type("role", role, Role, "a Role")
    given = {name: options.get(name) for name in ("instructions", "tools", "handoffs")}
    return attrs.evolve(role, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]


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


def _latest(agent: Agent, role: str) -> AgentSetup:
    """Return the setup that the session last had in this role."""
    setups = agent.session.events.select(AgentSetup, reverse=True)
    return next((setup for setup in setups if setup.role == role), AgentSetup(role))


def _handed_to(agent: Agent) -> str:
    """Return the role that the model's latest reply handed over to, if any, going by the log's results."""
    for event in reversed(agent.session.events):
        if type(event) is AssistantMessage and event.source != "agent":  # That one only repeats calls.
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
        read_only=True,
    )
    async def transfer(call: Call) -> str:
        if call.agent and (taken := _handed_to(call.agent)):
            raise ToolError(f"You have already handed over to {taken}.")
        return f"The conversation is handed over. You are now {name}."

    return transfer


def _subagent(role: Role) -> Tool:
    description = role.description or f"Give a task to the agent {role.name}, and get its report."

    @tool(name=role.name, description=description, timeout=math.inf, parallel=True, read_only=True)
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
