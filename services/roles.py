"""Who an agent is: its instructions, tools and settings. The `roles` service gives an agent its role."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import attrs

from snaffle.kernel import ConfigError
from snaffle.services.budget import Budget
from snaffle.services.model_settings import NO_SETTINGS, ModelSettings

if TYPE_CHECKING:
    from snaffle.services.agents import Agent

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,52}")
"""With `transfer_to_` in front, it must still be a tool's name."""


@attrs.frozen(eq=False)
class Role:
    """A named part that an agent can play.

        billing = Role("billing", "Handles refunds.", instructions="Be exact.", tools=[refund])
        agent = await harness.agent(instructions="Greet the customer.", handoffs=[billing])

    Among `handoffs` it can take the conversation over. Among `tools` it does one task as a subagent.
    """

    name: str = attrs.field()
    description: str = ""
    """Tells another agent's model when to turn to this one."""
    instructions: str | None = attrs.field(default=None, kw_only=True)
    """None keeps the harness's system prompt."""
    tools: Sequence[ToolLike] | None = attrs.field(default=(), kw_only=True)
    """Exactly these, and by default none. None stands for all the shared tools."""
    handoffs: Sequence[Role | str] = attrs.field(default=(), kw_only=True)
    """The roles that it may hand over to. To hand back, or in a circle, give a name."""
    settings: ModelSettings = attrs.field(default=NO_SETTINGS, kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True)
    """By default, the agent's."""

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ConfigError(f"A role's name is 1 to 52 of a-z, A-Z, 0-9, _ and -, not {self.name!r}.")
        check_type("instructions", self.instructions, str | None, "a string")
        check_type("settings", self.settings, ModelSettings, "a ModelSettings")
        check_type("tools", self.tools, list | tuple | None, "a list")
        check_type("handoffs", self.handoffs, list | tuple, "a list")
        for each in self.tools or ():
            check_type("tools", each, str | Role | Callable, "functions, tools, roles and names")
        for each in self.handoffs:
            check_type("handoffs", each, str | Role, "roles and their names")


ToolLike = Callable[..., Any] | str | Role
"""A function, a `Tool`, the name of a shared tool, or a role to run as a subagent."""


class RoleOptions(TypedDict, total=False):
    """The options of an agent that its session keeps. One that is left out stays as the session had it."""

    role: Role | None
    """The role to start in. `instructions`, `tools` and `handoffs` take the place of its own."""
    instructions: str | None
    """This agent's own system prompt."""
    tools: Sequence[ToolLike] | None
    """If given, exactly these. Functions cannot be stored, so give them again when you resume."""
    handoffs: Sequence[Role | str] | None
    """The roles that it may hand the conversation over to."""
    settings: ModelSettings | None
    """For every role. A role's own go over these."""
    budget: Budget | None
    """For the whole session."""


class Roles(Protocol):
    """Gives agents their roles, and carries out hand-offs. `Agents` calls it for each agent that it opens."""

    async def assign(self, agent: Agent, options: RoleOptions) -> None:
        """Give the agent its tools for as long as it is open, and log its `agent/setup` if that is new."""


def check_type(option: str, value: object, kind: Any, wanted: str) -> None:
    """Raise `ConfigError` unless an option's value is of this kind."""
    if not isinstance(value, kind):
        raise ConfigError(f"{option} takes {wanted}, not a value of type {type(value).__name__}.")
