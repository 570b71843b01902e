"""The contract for the `modes` service: how much one session's agent may do."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import attrs

from snaffle.kernel import Emit
from snaffle.services.agents import Agent

PLAN = "plan"


@attrs.frozen
class Mode:
    """A mode as a picker shows it."""

    name: str
    description: str


class Modes(Protocol):
    """Shows and changes a session's mode: `plan`, or one of the sandbox's. Subagents follow their parent.

    await modes.set(agent, "plan")
    """

    def list(self, agent: Agent) -> Sequence[Mode]:
        """Return the modes that can be chosen, the strictest first."""

    def current(self, agent: Agent) -> str:
        """Return the name of the mode in force."""

    async def set(self, agent: Agent, name: str) -> None:
        """Change the mode from the next call on, and store that. Raises `SnaffleError` for an unknown one."""


@attrs.frozen
class ModeChanged(Emit, name="agent/mode"):
    """A session is in another mode, because the user chose it or accepted a plan."""

    agent: Agent
    mode: str


def lineage(agent: Agent | None) -> Iterator[Agent]:
    """Yield an agent, then its parent, and so on up."""
    while agent:
        yield agent
        agent = agent.parent


def is_planning(agent: Agent | None) -> bool:
    """Say whether this agent, or one that it works for, is in plan mode."""
    return any(each.session.history.mode.planning for each in lineage(agent))
