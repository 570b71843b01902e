"""The contract for the system prompt and the tools on offer. `snaffle.testing.PromptContract` tests it."""

from collections.abc import Callable
from typing import Protocol

from snaffle.kernel import Handle
from snaffle.services.agents import Agent
from snaffle.services.log import Section, ToolSchema

SectionText = str | Callable[[Agent], str | None]
"""Fixed text, or a function that is called at each step and may return None to say nothing."""


class Prompt(Protocol):
    """Puts together what the model is told before the conversation. Plugins add sections to it:

    def apply(prompt: Prompt) -> None:
        prompt.section("place", lambda agent: f"You work in {agent.workspace}.")
    """

    def section(self, name: str, text: SectionText, *, order: int = 0) -> Handle:
        """Add to the system prompt, until the handle is undone or the calling plugin is unloaded.

        An implementation learns who is calling from `for_plugin`, as `snaffle.Service` describes.
        """

    def sections(self, agent: Agent) -> tuple[Section, ...]:
        """Return the system prompt for the agent's next step, leaving out sections that have no text.

        They are sorted by `order` and then by name, so that a reload does not spoil a provider's cache.
        """

    def tools(self, agent: Agent) -> tuple[ToolSchema, ...]:
        """Return the tools to offer at the agent's next step: those of `Tools.schemas(agent)`, or fewer."""
