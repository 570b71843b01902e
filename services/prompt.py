"""The `prompt` service: the system prompt's sections and the tools on offer, resolved at each step."""

from collections.abc import Callable

import attrs

from snaffle.kernel import Context, Handle, Service
from snaffle.services.agents import Agent
from snaffle.services.content import well_formed
from snaffle.services.log import Section, ToolSchema
from snaffle.services.tools import Tools


@attrs.frozen
class Config:
    system: str = "You are a helpful assistant. Use the tools when they help."


@attrs.frozen(eq=False)
class _Entry:
    name: str
    text: str | Callable[[Agent], str | None]
    order: int
    owner: Context


class Prompt(Service):
    def __init__(self, ctx: Context, tools: Tools) -> None:
        super().__init__(ctx)
        self._tools = tools
        self._entries: list[_Entry] = []

    def section(self, name: str, text: str | Callable[[Agent], str | None], *, order: int = 0) -> Handle:
        """Add to the system prompt. A function is called at each step, and may return None.

        Sections are sorted by `order` and then by name, so that a reload does not spoil a provider's cache.
        """
        entry = _Entry(name, text, order, self.owner)
        handle = self.owner.register(lambda: self._entries.remove(entry), "prompt section", name)
        self._entries.append(entry)
        self._entries.sort(key=lambda entry: (entry.order, entry.name))
        return handle

    def sections(self, agent: Agent) -> tuple[Section, ...]:
        return tuple(
            Section(entry.name, well_formed(text), entry.owner.name)
            for entry in self._entries
            if (text := entry.text if isinstance(entry.text, str) else entry.text(agent))
        )

    def tools(self, agent: Agent) -> tuple[ToolSchema, ...]:
        return self._tools.schemas(agent)


def apply(ctx: Context, tools: Tools, config: Config) -> None:
    prompt = Prompt(ctx, tools)
    prompt.section("system", config.system, order=-100)
    ctx.provide(Prompt, prompt)
