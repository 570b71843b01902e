"""A tool registry that saves tokens: it offers each tool with only the first sentence of its description.

    snaffle tools list --patch examples/tool_registry/patch.yml

Permissions, approvals, timeouts and the log work as before, since they belong to the row `tools`.
"""

import re
from collections.abc import Sequence

import attrs
import msgspec

from snaffle import Context
from snaffle.services.agents import Agent
from snaffle.services.tools import ToolEntry, ToolRegistry


class BriefRegistry:
    """Implements `ToolRegistry`, whose docstrings say what each method has to do."""

    def __init__(self) -> None:
        self._brief: dict[ToolEntry, ToolEntry] = {}
        """For each entry, the copy of it that models are offered."""

    def add(self, entry: ToolEntry) -> ToolEntry | None:
        for other in self._brief:
            if entry.clashes(other):
                return other
        sentence = re.split(r"(?<=[.!?])\s|\n\n", entry.schema.description, maxsplit=1)[0]
        schema = msgspec.structs.replace(entry.schema, description=sentence)
        self._brief[entry] = attrs.evolve(entry, schema=schema)
        return None

    def remove(self, entry: ToolEntry) -> None:
        del self._brief[entry]

    def entries(self) -> Sequence[ToolEntry]:
        return sorted(self._brief.values(), key=lambda entry: entry.tool.name)

    def find(self, name: str, agent: Agent | None) -> ToolEntry | None:
        return next((entry for entry in self.offered(agent) if entry.tool.name == name), None)

    def offered(self, agent: Agent | None) -> Sequence[ToolEntry]:
        shared_then_own = [entry for whose in (None, agent) for entry in self._brief if entry.agent is whose]
        by_name = {entry.tool.name: self._brief[entry] for entry in shared_then_own}
        return [by_name[name] for name in sorted(by_name)]


def apply(ctx: Context) -> None:
    ctx.provide(ToolRegistry, BriefRegistry())
