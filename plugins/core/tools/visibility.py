"""Narrows what the registry offers an agent, by its restrictions and by which helper tools it needs."""

from collections.abc import Sequence

import msgspec

from snaffle.services.agents import Agent
from snaffle.services.log import ToolSchema
from snaffle.services.tools import ToolEntry, ToolRegistry


class Restriction(msgspec.Struct, frozen=True, eq=False):
    """The only tools that an agent and its descendants may see, and the plugin that says so."""

    agent: Agent
    names: frozenset[str]
    by: str


class _View:
    """What is left of an offer under some restrictions. It is kept until either changes."""

    def __init__(self, offered: Sequence[ToolEntry], restrictions: Sequence[Restriction]) -> None:
        self._offered, self._restrictions = offered, restrictions
        self._entries = [
            entry
            for entry in offered
            if entry.unneeded or all(entry.tool.name in each.names for each in restrictions)
        ]
        self._tests = list(dict.fromkeys(entry.unneeded for entry in self._entries if entry.unneeded))
        """What says that a helper is not needed. Several may share one."""
        self._schemas: dict[tuple[object, ...], tuple[ToolSchema, ...]] = {}
        self.has_background = any(entry.tool.background and not entry.unneeded for entry in self._entries)

    def is_of(self, offered: Sequence[ToolEntry], restrictions: Sequence[Restriction]) -> bool:
        return (offered is self._offered or offered == self._offered) and restrictions == self._restrictions

    def schemas(self, agent: Agent | None) -> tuple[ToolSchema, ...]:
        met = tuple([unneeded for unneeded in self._tests if unneeded(agent)])
        if met not in self._schemas:
            self._schemas[met] = tuple(entry.schema for entry in self._entries if entry.unneeded not in met)
        return self._schemas[met]


class Visibility:
    """Decides which of the registry's tools an agent is offered and may call."""

    def __init__(self, registry: ToolRegistry) -> None:
        self._registry = registry
        self._restrictions: dict[Agent, list[Restriction]] = {}
        self._views: dict[Agent | None, _View] = {}
        """Only agents whose view differs from the shared one, which is under None, have their own."""

    def restrict(self, restriction: Restriction) -> None:
        """Put a restriction in force."""
        self._restrictions.setdefault(restriction.agent, []).append(restriction)

    def lift(self, restriction: Restriction) -> None:
        """End a restriction."""
        (others := self._restrictions[restriction.agent]).remove(restriction)
        if not others:
            del self._restrictions[restriction.agent]

    def hidden(self, entry: ToolEntry, agent: Agent | None) -> str | None:
        """Say why `agent` may not call this tool, or return None if it may."""
        if entry.agent and entry.agent is not agent:
            return f"It is registered only for the agent {entry.agent.id}."
        if entry.unneeded:
            return entry.unneeded(agent)
        for restriction in self._binding(agent):
            if entry.tool.name not in restriction.names:
                return f"{restriction.by} has restricted the agent {restriction.agent.id} to other tools."
        return None

    def schemas(self, agent: Agent | None) -> tuple[ToolSchema, ...]:
        """Return what the agent's model is offered."""
        return self._view(agent).schemas(agent)

    def has_background(self, agent: Agent | None) -> bool:
        """Say whether the agent is offered a tool that can run as a job."""
        return self._view(agent).has_background

    def forget(self, agent: Agent | None) -> None:
        """Drop what is cached for an agent, or for all, so that no cache holds on to what is gone."""
        if agent:
            self._views.pop(agent, None)
        else:
            self._views.clear()

    def _view(self, agent: Agent | None) -> _View:
        offered, restrictions = self._registry.offered(agent), self._binding(agent)
        if (view := self._views.get(agent)) and view.is_of(offered, restrictions):
            return view
        if agent and (shared := self._view(None)).is_of(offered, restrictions):
            return shared
        view = self._views[agent] = _View(offered, restrictions)
        return view

    def _binding(self, agent: Agent | None) -> list[Restriction]:
        found: list[Restriction] = []
        while agent and self._restrictions:
            found += self._restrictions.get(agent, ())
            agent = agent.parent
        return found
