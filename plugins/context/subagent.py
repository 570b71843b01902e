"""The `subagent` tool: hands a task to a child agent, which has a log of its own and no more rights."""

import math
from typing import Any, TypedDict

import attrs
import trio

from snaffle.kernel import suggest
from snaffle.services.agents import Agent, Agents
from snaffle.services.cards import GenericCard
from snaffle.services.log import ToolCalled
from snaffle.services.tools import Call, ToolError, Tools, tool

BRIEFING = "Another agent gave you this task. It sees only your last message, so put all it needs in that."


@attrs.frozen
class Config:
    """The settings of the row `subagent`."""

    max_depth: int = attrs.field(default=2, validator=attrs.validators.ge(1))
    """With 2, a subagent can start subagents, and those cannot."""
    max_steps: int = attrs.field(default=100, validator=attrs.validators.ge(1))
    model: str | None = None
    """By default, the parent's."""


class Report(TypedDict):
    """What a subagent hands back: its session's id and its last message."""

    session: str
    text: str


def apply(registry: Tools, agents: Agents, config: Config) -> None:
    """Offer the `subagent` tool."""

    @tool(
        timeout=math.inf,  # The step limit bounds it, as each of its own calls' timeouts do.
        parallel=True,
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
        if _depth(parent) >= config.max_depth:
            raise ToolError(f"Subagents nest at most {config.max_depth} deep. Do this task yourself.")
        offered = [schema.name for schema in registry.schemas(parent)]
        for name in set(tools or ()).difference(offered):
            raise ToolError(f'There is no tool named "{name}".{suggest(name, offered)}')

        def relay(event: object) -> None:
            if isinstance(event, ToolCalled):
                call.progress(f"{event.name}\n")

        child = await agents.open(parent=parent, model=config.model, max_steps=config.max_steps)
        try:
            if tools is not None:
                registry.restrict(child, tools)
            child.inject(BRIEFING, "subagent")
            reply = await child.run(prompt, on_event=relay)
        finally:
            with trio.CancelScope(shield=True):
                await child.aclose()
        if reply.reason != "completed":
            why = reply.detail or reply.reason
            raise ToolError(f"The subagent (session {child.id}) did not finish: {why}\n{reply.text}".strip())
        return Report(session=child.id, text=reply.text)

    registry.register(subagent)


def _card(arguments: dict[str, Any]) -> GenericCard:
    prompt = arguments["prompt"].strip()
    title = prompt[:80].partition("\n")[0]
    return GenericCard(title) if title == prompt else GenericCard(f"{title}…", prompt)


def _depth(agent: Agent) -> int:
    return 1 + _depth(agent.parent) if agent.parent else 0
