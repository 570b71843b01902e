"""The default `prompt` service: the `system` setting, and then the sections that plugins add."""

import attrs
import msgspec

from snaffle.kernel import Context, Handle, PluginError, Service
from snaffle.services.agents import Agent
from snaffle.services.log import Section, ToolSchema
from snaffle.services.prompt import Prompt, SectionText
from snaffle.services.tools import Tools


@attrs.frozen
class Config:
    """The settings of the row `prompt`."""

    system: str = "You are a helpful assistant. Use the tools when they help."


class _Entry(msgspec.Struct, frozen=True, eq=False):
    name: str
    text: SectionText
    order: int
    owner: str


class SectionedPrompt(Service):
    """The default `Prompt`."""

    gate_methods = ()

    def __init__(self, ctx: Context, tools: Tools) -> None:
        super().__init__(ctx)
        self._tools = tools
        self._entries: list[_Entry] = []

    def section(self, name: str, text: SectionText, *, order: int = 0) -> Handle:
        """Add a section that belongs to the calling plugin."""
        if not (isinstance(name, str) and (isinstance(text, str) or callable(text)) and type(order) is int):
            raise PluginError(
                f"{self.owner.name}: section() takes a name, a string or a function of the agent,"
                " and a whole number for order."
            )
        entry = _Entry(name, text, order, self.owner.name)
        handle = self.owner.register(lambda: self._entries.remove(entry), "prompt section", name)
        self._entries.append(entry)
        self._entries.sort(key=lambda entry: (entry.order, entry.name))
        return handle

    def sections(self, agent: Agent) -> tuple[Section, ...]:
        """Return the sections that have text for this agent."""
        return tuple(
            Section(entry.name, text, entry.owner)
            for entry in self._entries
            if (text := entry.text if isinstance(entry.text, str) else entry.text(agent))
        )

    def tools(self, agent: Agent) -> tuple[ToolSchema, ...]:
        """Offer every tool that the agent can see."""
        return self._tools.schemas(agent)


def apply(ctx: Context, tools: Tools, config: Config) -> None:
    """Provide `Prompt`."""
    prompt = SectionedPrompt(ctx, tools)
    prompt.section("system", config.system, order=-100)
    ctx.provide(Prompt, prompt)
