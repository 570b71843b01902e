"""The `subagent` tool: hands a task to a child agent, which has a log of its own and no more rights."""

import math
from typing import Any

import attrs

from snaffle.kernel import suggest
from snaffle.services.agents import Agent, Agents
from snaffle.services.cards import GenericCard
from snaffle.services.delegation import Report, delegate
from snaffle.services.modes import lineage
from snaffle.services.tools import Call, ToolError, Tools, tool


@attrs.frozen
class Config:
    """The settings of the row `subagent`."""

    max_depth: int = attrs.field(default=2, validator=attrs.validators.ge(1))
    """With 2, a subagent can start subagents, and those cannot."""
    max_steps: int = attrs.field(default=100, validator=attrs.validators.ge(1))
    model: str | None = None
    """By default, the parent's."""


def apply(registry: Tools, agents: Agents, config: Config) -> None:
    """Offer the `subagent` tool."""

    @tool(
        timeout=math.inf,  # The step limit bounds it, as each of its own calls' timeouts do.
        parallel=True,
        read_only=True,
        render=lambda _, report: report["text"] or "The subagent ended without a message.",
        present_call=_card,
    )
    async def subagent(call: Call, prompt: str, tools: list[str] | None = None) -> Report:
        """Give a self-contained task to a new agent, and get its report. Several can run at once.

        Args:
            prompt: The whole task. It sees none of this conversation.
            tools: Limit it to these tools.
        """
        if not (parent := call.agent):
            raise ToolError("Only an agent can start a subagent.")
        if len([*lineage(parent)]) > config.max_depth:
            raise ToolError(f"Subagents nest at most {config.max_depth} deep. Do this task yourself.")
        offered = [schema.name for schema in registry.schemas(parent)]
        for name in set(tools or ()).difference(offered):
            raise ToolError(f'There is no tool named "{name}".{suggest(name, offered)}')

        def restrict(child: Agent) -> None:
            if tools is not None:
                registry.restrict(child, tools)

        return await delegate(agents, call, prompt, restrict, model=config.model, max_steps=config.max_steps)

    registry.register(subagent)


def _card(arguments: dict[str, Any]) -> GenericCard:
    prompt = arguments["prompt"].strip()
    title = prompt[:80].partition("\n")[0]
    return GenericCard(title) if title == prompt else GenericCard(f"{title}…", prompt)
