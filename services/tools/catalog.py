"""Which tools there are, and which of them an agent can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from snaffle.kernel import Context
from snaffle.services.log import ToolSchema
from snaffle.services.tools.definition import Tool

if TYPE_CHECKING:
    from snaffle.services.agents import Agent


@attrs.frozen(eq=False)
class Entry:
    tool: Tool
    owner: Context
    schema: ToolSchema
    agent: Agent | None
    unneeded: Callable[[Agent | None], str | None] | None


@attrs.frozen(eq=False)
class Restriction:
    names: frozenset[str]
    by: str


@attrs.define
class _View:
    """The tools that some agents see, sorted by name so that a provider's prompt cache survives a reload."""

    schemas: list[ToolSchema]
    background: bool
    with_helpers: dict[tuple[Entry, ...], tuple[ToolSchema, ...]] = attrs.Factory(dict)


class Catalog:
    def __init__(self) -> None:
        self._entries: dict[str, dict[Agent | None, Entry]] = {}
        self._helpers: list[Entry] = []
        self._restrictions: dict[Agent, list[Restriction]] = {}
        self._special: dict[Agent, int] = {}
        """How many tools and restrictions each agent has of its own."""
        self._views: dict[Agent | None, _View] = {}

    def __iter__(self) -> Iterator[Entry]:
        return (entry for name in sorted(self._entries) for entry in self._entries[name].values())

    def rival(self, name: str, agent: Agent | None) -> Entry | None:
        """Return a tool that one of this name would clash with. Two agents may each have their own."""
        namesakes = self._entries.get(name, {})
        return namesakes.get(None) or (
            namesakes.get(agent) if agent else next(iter(namesakes.values()), None)
        )

    def add(self, entry: Entry) -> None:
        self._entries.setdefault(entry.tool.name, {})[entry.agent] = entry
        if entry.unneeded:
            self._helpers.append(entry)
        self._changed(entry.agent, +1)

    def remove(self, entry: Entry) -> None:
        del (namesakes := self._entries[entry.tool.name])[entry.agent]
        if not namesakes:
            del self._entries[entry.tool.name]
        if entry.unneeded:
            self._helpers.remove(entry)
        self._changed(entry.agent, -1)

    def restrict(self, agent: Agent, restriction: Restriction) -> None:
        self._restrictions.setdefault(agent, []).append(restriction)
        self._changed(agent, +1)

    def lift(self, agent: Agent, restriction: Restriction) -> None:
        self._restrictions[agent].remove(restriction)
        if not self._restrictions[agent]:
            del self._restrictions[agent]
        self._changed(agent, -1)

    def find(self, name: str, agent: Agent | None) -> Entry | None:
        """Return the tool of this name for `agent`, which may yet be hidden from it."""
        namesakes = self._entries.get(name, {})
        return namesakes.get(agent) or namesakes.get(None)

    def hidden(self, entry: Entry, agent: Agent | None) -> str | None:
        if entry.agent and entry.agent is not agent:
            return f"It is registered only for the agent {entry.agent.id}."
        if entry.unneeded:
            return entry.unneeded(agent)
        for bound in _lineage(agent) if self._restrictions else ():
            for restriction in self._restrictions.get(bound, ()):
                if entry.tool.name not in restriction.names:
                    return f"{restriction.by} has restricted the agent {bound.id} to other tools."
        return None

    def schemas(self, agent: Agent | None) -> tuple[ToolSchema, ...]:
        view = self._view(agent)
        helpers = tuple([entry for entry in self._helpers if not self.hidden(entry, agent)])
        if helpers not in view.with_helpers:
            schemas = [*view.schemas, *(entry.schema for entry in helpers)]
            view.with_helpers[helpers] = tuple(sorted(schemas, key=lambda schema: schema.name))
        return view.with_helpers[helpers]

    def has_background(self, agent: Agent | None) -> bool:
        return self._view(agent).background

    def _view(self, agent: Agent | None) -> _View:
        """Agents with nothing of their own share a view. One is made only after a change."""
        key = agent if self._special and any(each in self._special for each in _lineage(agent)) else None
        if key not in self._views:
            found = (self.find(name, key) for name in self._entries)
            seen = [entry for entry in found if entry and not entry.unneeded and not self.hidden(entry, key)]
            self._views[key] = _View([e.schema for e in seen], any(e.tool.background for e in seen))
        return self._views[key]

    def forget(self, agent: Agent) -> None:
        self._views.pop(agent, None)

    def _changed(self, agent: Agent | None, count: int) -> None:
        if agent is None:
            self._views.clear()
            return
        self._special[agent] = self._special.get(agent, 0) + count
        if not self._special[agent]:
            del self._special[agent]
        for key in [key for key in self._views if agent in _lineage(key)]:
            del self._views[key]


def _lineage(agent: Agent | None) -> Iterator[Agent]:
    while agent:
        yield agent
        agent = agent.parent
