"""Lets the agent load plugins that it has written: approved, checked, confined, and for its session alone.

source    reads the file for the approval's card. From then on the card's text is the plugin
running   runs such texts, and brings them back when a session is resumed
keeping   saves one for every session, as a row that names `kept`
"""

from pathlib import Path

import attrs
import trio

from snaffle.kernel import Context, suggest
from snaffle.kernel.tree import Tree
from snaffle.plugins.plugin_tools.keeping import keep
from snaffle.plugins.plugin_tools.keeping import kept as kept
from snaffle.plugins.plugin_tools.running import CHANGED, Loaded, Running, program_of
from snaffle.plugins.plugin_tools.source import read_source
from snaffle.services.agents import Agent
from snaffle.services.cards import GenericCard
from snaffle.services.commands import Commands
from snaffle.services.host import Host
from snaffle.services.log import PluginEvent
from snaffle.services.processes import Processes, Verdict
from snaffle.services.sandbox import Sandbox
from snaffle.services.shell import Shell
from snaffle.services.skills import SkillsWanted
from snaffle.services.tools import Ask, Call, Deny, PreExecute, ToolError, Tools, current_call, tool
from snaffle.support.extras import require
from snaffle.support.tracebacks import describe

_QUESTION = (
    "This source will run in the sandbox, with the rights of a command, and add tools to this session."
)


@attrs.frozen
class Config:
    """The settings of the row `plugin-tools`."""

    timeout: float = attrs.field(default=60, validator=attrs.validators.gt(0))
    """Seconds for a plugin's check, and again for each of its starts."""


def apply(
    ctx: Context,
    host: Host,
    tools: Tools,
    processes: Processes,
    shell: Shell | None,
    sandbox: Sandbox | None,
    commands: Commands | None,
    tree: Tree | None,
    config: Config,
) -> None:
    """Register `plugin_load`, `plugin_unload`, `/keep` and the skill."""
    require("testing", "hypothesis", "psutil")
    loaded = Loaded()
    running = Running(ctx, processes, loaded if sandbox else lambda _: {}, config.timeout)

    def show_source(arguments: dict[str, str]) -> GenericCard | None:
        try:
            path = arguments["path"]
            return GenericCard(path, read_source(sandbox, current_call(), path)) if sandbox else None
        except ToolError:
            return None  # `judge` says why.

    async def judge(event: PreExecute) -> Ask | Deny | None:
        if (call := event.call).tool is not plugin_load:
            return None
        why = await shell.cannot_confine() if shell else None
        if why or not (shell and sandbox):
            return Deny(f"A plugin needs the sandbox, and {why or 'this profile has none'}.")
        if not call.agent:
            return Deny("A plugin is loaded for a session, and this call has none.")
        if call.card:
            return Ask(_QUESTION)
        try:
            read_source(sandbox, call, call.arguments["path"])
        except ToolError as error:
            return Deny(str(error))
        return Deny("The file changed while it was read. Call this again.")

    @tool(present_call=show_source, timeout=2 * config.timeout + 30)
    async def plugin_load(call: Call, path: str) -> str:
        """Give yourself new tools, from a Python file that you have written in the workspace.

        First read the skill writing-plugins. Loading a file again replaces its earlier version.
        """
        assert call.agent and isinstance(call.card, GenericCard)
        agent, name, source = call.agent, Path(path).stem, call.card.body
        verdict = Verdict((f"The check took over {config.timeout:g} s. Importing and apply must be quick.",))
        with trio.move_on_after(config.timeout):
            verdict = await processes.check(ctx, program_of(name, source), agent=agent, sequences=5, grace=1)
        if verdict.problems:
            steps = [f"  {number}. {step}" for number, step in enumerate(verdict.steps, 1)]
            lines = [*verdict.problems, *(["after these steps:", *steps] if steps else [])]
            raise ToolError("\n".join([f"{name} failed its check, and was not loaded:", *lines]))
        try:
            await running.start(agent, name, source)
        except Exception as error:
            await running.stop(agent, name)
            raise ToolError(f"{name} was not loaded: {describe(error)}") from None
        record(agent, name, source)
        added = ", ".join(running.tools(agent, name)) or "none"
        return (
            f"Loaded {name}. Its tools: {added}. The user can keep it for later sessions with /keep {name}."
        )

    @tool
    async def plugin_unload(call: Call, name: str) -> str:
        """Remove a plugin that plugin_load has loaded. Its name is that of its file, without .py."""
        if not call.agent:
            raise ToolError("A plugin is loaded for a session, and this call has none.")
        source_of(call.agent, name)
        await unload(call.agent, name)
        return f"Unloaded {name}."

    async def keep_command(agent: Agent, name: str) -> str:
        if not name:
            return f"This session's plugins: {', '.join(loaded(agent)) or 'none'}. To keep one: /keep NAME"
        assert tree
        await running.bring_up(agent)  # A session that was just resumed has yet to learn their tools.
        file = await keep(tree, host, name, source_of(agent, name), running.tools(agent, name))
        await unload(agent, name)
        await agent.session.flush()
        return f"Every session now has {name}, in its own sandbox. It is in {file} and {tree.home_patch}."

    def source_of(agent: Agent, name: str) -> str:
        if name not in (sources := loaded(agent)):
            raise ToolError(
                f'This session has loaded no plugin "{name[:100]}".{suggest(name[:100], sources)}'
            )
        return sources[name]

    def record(agent: Agent, name: str, source: str | None) -> None:
        agent.session.append(PluginEvent(CHANGED, {"name": name, "source": source}), ctx.name)

    async def unload(agent: Agent, name: str) -> None:
        record(agent, name, None)
        await running.stop(agent, name)

    ctx.on(PreExecute, judge)
    ctx.on(SkillsWanted, lambda event: event.folders.append(Path(__file__).with_name("skills")))
    tools.register(plugin_load)
    tools.register(plugin_unload)
    if commands and tree:
        commands.register(
            "keep", "Keep a plugin that the agent has written: /keep NAME", keep_command, fallback=True
        )
