"""The contract for the `tool-registry` service, which holds the tools and chooses what a model is offered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import attrs

from snaffle.kernel import Context
from snaffle.services.log import ToolSchema
from snaffle.services.tools.definition import Tool

if TYPE_CHECKING:
    from snaffle.services.agents import Agent


@attrs.frozen(eq=False)
class ToolEntry:
    """One registration of a tool, which `Tools.register` has already checked."""

    tool: Tool
    owner: Context
    """The plugin that registered it, and in whose nursery it runs."""
    schema: ToolSchema
    """What the model is told about it."""
    agent: Agent | None = None
    """The one agent that has it. None if all agents share it."""
    unneeded: Callable[[Agent | None], str | None] | None = None
    """As given to `Tools.register`. `Tools` applies it, so a registry need not."""
    fallback: bool = False
    """Whether it is a shared tool that gives way to another of its name."""

    def clashes(self, other: ToolEntry) -> bool:
        """Say whether a registry must refuse to hold both entries.

        Two agents may each have a tool of one name, and an agent's own tool may hide a fallback.
        """
        return self.tool.name == other.tool.name and (
            self.agent is other.agent or any(not (each.agent or each.fallback) for each in (self, other))
        )


class ToolRegistry(Protocol):
    """Holds the registered tools. Only `Tools` calls it, and plugins go through that.

    A registry need know nothing of policy, restrictions, the log or plugins' lifetimes: `Tools` adds those
    to any registry. examples/tool_registry has one, and `snaffle.testing.ToolRegistryContract` tests it.
    """

    def add(self, entry: ToolEntry) -> ToolEntry | None:
        """Keep `entry` and return None. If it `clashes` with another, keep nothing and return that one."""

    def remove(self, entry: ToolEntry) -> None:
        """Forget an entry that was added."""

    def entries(self) -> Sequence[ToolEntry]:
        """Return every entry, of every agent, in order of name."""

    def find(self, name: str, agent: Agent | None) -> ToolEntry | None:
        """Return the entry that a call of `name` by `agent` goes to: the agent's own, else a shared one."""

    def offered(self, agent: Agent | None) -> Sequence[ToolEntry]:
        """Return the entries to tell this agent's model about, in order of name. It is asked at each step.

        They are those that `find` gives the agent, or some of them, and may be copies with another `schema`.
        Return the same entries until something changes, and never change a sequence that was returned.
        """
