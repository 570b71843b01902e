"""The default `tool-registry` service: offers each agent the shared tools and its own."""

from collections.abc import Sequence

from snaffle.kernel import Context
from snaffle.services.agents import Agent
from snaffle.services.tools import ToolEntry, ToolRegistry


class Registry:
    """A `ToolRegistry` whose work at each step does not grow with the number of tools or agents."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[Agent | None, ToolEntry]] = {}
        self._by_agent: dict[Agent | None, dict[str, ToolEntry]] = {}
        self._offered: dict[Agent | None, Sequence[ToolEntry]] = {}
        """A cache. Agents that have no tools of their own share the sequence under None."""

    def add(self, entry: ToolEntry) -> ToolEntry | None:
        name, agent = entry.tool.name, entry.agent
        namesakes = [self.find(name, agent)] if agent else self._by_name.get(name, {}).values()
        rival = next((other for other in namesakes if other and entry.clashes(other)), None)
        if not rival:
            self._by_name.setdefault(name, {})[agent] = entry
            self._by_agent.setdefault(agent, {})[name] = entry
            self._changed(agent)
        return rival

    def remove(self, entry: ToolEntry) -> None:
        name, agent = entry.tool.name, entry.agent
        del self._by_name[name][agent], self._by_agent[agent][name]
        if not self._by_name[name]:
            del self._by_name[name]
        if not self._by_agent[agent]:
            del self._by_agent[agent]
        self._changed(agent)

    def entries(self) -> Sequence[ToolEntry]:
        return [entry for name in sorted(self._by_name) for entry in self._by_name[name].values()]

    def find(self, name: str, agent: Agent | None) -> ToolEntry | None:
        namesakes = self._by_name.get(name, {})
        return namesakes.get(agent) or namesakes.get(None)

    def offered(self, agent: Agent | None) -> Sequence[ToolEntry]:
        key = agent if agent in self._by_agent else None
        if key not in self._offered:
            entries = self._by_agent.get(None, {}) | self._by_agent.get(key, {})
            self._offered[key] = tuple(entries[name] for name in sorted(entries))
        return self._offered[key]

    def _changed(self, agent: Agent | None) -> None:
        if agent:
            self._offered.pop(agent, None)
        else:
            self._offered.clear()


def apply(ctx: Context) -> None:
    """Provide an empty registry."""
    ctx.provide(ToolRegistry, Registry())
