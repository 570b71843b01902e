"""Runs approved texts: each in a sandboxed process, for one agent, and as a plugin that adds only tools."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import trio

from snaffle.kernel import Context, Parallel, Plugin, Stuck
from snaffle.kernel.tree import Process, Program
from snaffle.services.agents import Agent, AgentClosed, PreStep, Resuming
from snaffle.services.host import Notice
from snaffle.services.processes import Processes
from snaffle.support.tracebacks import describe

CHANGED = "plugin_tools/changed"
"""The name of the log's event. It has a plugin's `name`, and its `source`, which is None for an unload."""
MEMORY = "2GB"


def program_of(name: str, source: str) -> Program:
    """Its path is in no real folder, so that it cannot import a neighbour which the user has not seen."""
    path = Path("/approved", f"{name}.py")
    return Program(path, process=Process(memory=MEMORY, sandbox=True), texts={path: source.encode()})


class Loaded:
    """Reads from a session's log which plugins it has loaded. Each event is read once."""

    def __init__(self) -> None:
        self._read: weakref.WeakKeyDictionary[Agent, tuple[int, dict[str, str]]] = weakref.WeakKeyDictionary()

    def __call__(self, agent: Agent) -> dict[str, str]:
        """Return the source of each, by name."""
        seen, sources = self._read.get(agent, (0, {}))
        for event in agent.session.events.named(CHANGED, after=seen):
            sources[event.data["name"]] = event.data["source"]
        self._read[agent] = len(agent.session.events), sources
        return {name: source for name, source in sources.items() if source}


@attrs.frozen
class _MakeWay(Parallel, name="plugin_tools/make-way"):
    """A plugin of this name is about to start for the agent, so any other version has to stop."""

    agent: Agent
    name: str


class Running:
    """Before each step, makes the agent's processes those that `wanted` gives the sources of, by name."""

    def __init__(
        self,
        ctx: Context,
        processes: Processes,
        wanted: Callable[[Agent], Mapping[str, str]],
        timeout: float = 60.0,
    ) -> None:
        self._ctx, self._processes, self._wanted, self._timeout = ctx, processes, wanted, timeout
        self._started: dict[Agent, dict[str, tuple[str, Plugin]]] = {}
        """One that has failed stays here, so that it is not tried again at every step."""
        ctx.on(PreStep, lambda event: self.bring_up(event.agent))
        ctx.on(Resuming, lambda event: self.bring_up(event.agent))
        ctx.on(_MakeWay, lambda event: self.stop(event.agent, event.name))
        ctx.on(AgentClosed, self._forget)

    async def start(self, agent: Agent, name: str, source: str) -> None:
        """Start a plugin in place of any other of its name, or raise what its setup raised."""
        await self._ctx.parallel(_MakeWay(agent, name))
        program = program_of(name, source)
        target = self._processes.stand_in(program, kinds=["tool"], agent=agent, timeout=self._timeout)
        plugin, started = self._ctx.plugin(target, name=name), self._started.setdefault(agent, {})
        started[name] = source, plugin
        try:
            await plugin.ready()
            for inner in plugin.children:
                await inner.ready()
        except BaseException as error:
            plugin.undo()
            if not isinstance(error, Exception):
                started.pop(name, None)
            raise plugin.error or error from None

    async def stop(self, agent: Agent, name: str) -> None:
        """End a plugin's process, if it has one."""
        if found := self._started.get(agent, {}).pop(name, None):
            with contextlib.suppress(Stuck):  # It has been reported, and its process is gone all the same.
                await found[1].unload()

    def tools(self, agent: Agent, name: str) -> list[str]:
        """Return the names of a plugin's tools."""
        found = self._started.get(agent, {}).get(name)
        family = found[1].descendants() if found else []
        return sorted(label for each in family for kind, label in each.holdings() if kind == "tool")

    async def bring_up(self, agent: Agent) -> None:
        """Stop what is no longer wanted, and start what is. The user is told of one that fails."""
        wanted = self._wanted(agent)
        for name, (source, _) in [*self._started.get(agent, {}).items()]:
            if wanted.get(name) != source:
                await self.stop(agent, name)
        if missing := wanted.keys() - self._started.get(agent, {}).keys():
            async with trio.open_nursery() as nursery:
                for name in sorted(missing):
                    nursery.start_soon(self._start_or_tell, agent, name, wanted[name])

    async def _start_or_tell(self, agent: Agent, name: str, source: str) -> None:
        try:
            await self.start(agent, name, source)
        except Exception as error:
            text = f"The plugin {name} could not start, so its tools are not offered: {describe(error)}"
            self._ctx.emit(Notice(text, "warning"))

    def _forget(self, event: AgentClosed) -> None:
        for _, plugin in self._started.pop(event.agent, {}).values():
            plugin.undo()
