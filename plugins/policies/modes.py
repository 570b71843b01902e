"""Provides `modes`, with `/mode` and `/plan`. In plan mode, a call runs only if it is known just to read."""

from collections.abc import Sequence

from msgspec.structs import replace

from snaffle.kernel import Context, Service, SnaffleError, suggest
from snaffle.services.agents import Agent
from snaffle.services.cards import GenericCard
from snaffle.services.commands import Commands
from snaffle.services.log import ModeChosen
from snaffle.services.modes import PLAN, Mode, ModeChanged, Modes, is_planning
from snaffle.services.prompt import Prompt
from snaffle.services.sandbox import Sandbox
from snaffle.services.tools import Ask, Call, Deny, Guard, PreExecute, Tools, tool

_PLAN = Mode(PLAN, "Only read, until you accept a plan.")
_SANDBOX = (
    Mode("read-only", "Read, and change no file."),
    Mode("workspace-write", "Change files in the workspace, and ask for more."),
    Mode("full", "No sandbox."),
)
_NO_SANDBOX = Mode("default", "Use every tool that the policies allow.")
_PROPOSE = "propose_plan"


class LoggedModes(Service):
    """Implements `Modes`. The mode is in the session's log, where the sandbox reads it too."""

    gate_methods = ()

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._own = ctx

    def list(self, agent: Agent) -> Sequence[Mode]:
        """Return plan mode, and the sandbox's modes if there is a sandbox."""
        return (_PLAN, *(_SANDBOX if self._own.find(Sandbox) else [_NO_SANDBOX]))

    def current(self, agent: Agent) -> str:
        """Return the name of the mode in force."""
        if is_planning(agent):
            return PLAN
        return sandbox.mode(agent) if (sandbox := self._own.find(Sandbox)) else _NO_SANDBOX.name

    async def set(self, agent: Agent, name: str) -> None:
        """Change the mode. Choosing any other ends plan mode."""
        if name not in (names := [mode.name for mode in self.list(agent)]):
            raise SnaffleError(f'There is no mode "{name}".{suggest(name, names)} Use {", ".join(names)}.')
        if agent.parent:
            raise SnaffleError("A subagent has the mode of its parent. Change that one.")
        if name != PLAN and (sandbox := self._own.find(Sandbox)):
            await self._log(agent, ModeChosen(sandbox=name, configured=sandbox.mode(None)))
        else:
            await self.plan(agent, name == PLAN)

    async def plan(self, agent: Agent, planning: bool) -> None:
        """Start or end plan mode, and keep the sandbox's mode for afterwards."""
        await self._log(agent, replace(agent.session.history.mode, planning=planning))

    async def _log(self, agent: Agent, chosen: ModeChosen) -> None:
        agent.session.append(chosen, "user")
        await agent.session.flush(sync=True)
        self._own.emit(ModeChanged(agent, self.current(agent)))


def apply(ctx: Context, tools: Tools, commands: Commands, prompt: Prompt) -> None:
    """Provide `Modes`, enforce plan mode, and register the tool and the commands."""
    ctx.provide(Modes, modes := LoggedModes(ctx))

    @tool(
        name=_PROPOSE,
        read_only=True,
        pinned=True,
        present_call=lambda arguments: GenericCard("Proposed plan", arguments["plan"]),
    )
    async def propose(call: Call, plan: str) -> str:
        """Show the user your finished plan, in Markdown. If they accept it, plan mode ends."""
        assert call.agent
        await modes.plan(call.agent, False)
        return "The user accepted the plan. Carry it out."

    async def objection(event: PreExecute | Guard) -> str | None:
        call = event.call
        if call.tool is propose:
            return _cannot_propose(call.agent)
        if not is_planning(call.agent) or (call.tool and call.tool.read_only):
            return None
        if (sandbox := ctx.find(Sandbox)) and await sandbox.runs_read_only(call):
            return None
        return f"In plan mode you may only read, and this call of {call.name} could change something."

    async def judge(event: PreExecute) -> Ask | Deny | None:
        if reason := await objection(event):
            return Deny(reason)
        if event.call.tool is propose:
            return Ask("Allowing this accepts the plan, and ends plan mode.", otherwise="Plan mode goes on.")
        return None

    async def mode(agent: Agent, argument: str) -> str:
        if argument:
            await modes.set(agent, argument)
            return f"The mode is now {modes.current(agent)}."
        lines = "\n".join(f"{each.name:15}  {each.description}" for each in modes.list(agent))
        return f"The mode is {modes.current(agent)}. To change it: /mode NAME\n\n{lines}"

    async def plan(agent: Agent, argument: str) -> str:
        if argument not in ("", "accept", "off"):
            raise SnaffleError("Type /plan alone, and then your task. /plan accept or /plan off ends it.")
        await modes.plan(agent, not argument)
        if argument:
            return f"The mode is now {modes.current(agent)}."
        return "Plan mode is on: the agent may only read until you accept its plan. /plan off ends it."

    ctx.on(PreExecute, judge)
    ctx.on(Guard, objection)  # The mode may have changed while the call waited for an approval.
    tools.register(propose, unneeded=_cannot_propose, fallback=True)
    prompt.section("plan", _instructions)
    commands.register("mode", "Show this session's mode, or change it: /mode NAME", mode, fallback=True)
    commands.register(
        "plan", "Let the agent only read until you accept its plan: /plan [accept|off]", plan, fallback=True
    )


def _cannot_propose(agent: Agent | None) -> str | None:
    planning = agent and not agent.parent and is_planning(agent)
    return None if planning else "Only the main agent proposes a plan, and only in plan mode."


def _instructions(agent: Agent) -> str | None:
    if not is_planning(agent):
        return None
    then = "Report what you find." if agent.parent else f"Study the task, then call {_PROPOSE}."
    return f"You are in plan mode, and may only read until the user accepts a plan. {then}"
