"""A system prompt that puts each plugin's section in tags of its name, so the model can tell them apart.

snaffle run --patch examples/tagged_prompt/patch.yml "Hello."
"""

from dataclasses import dataclass, field, replace

from snaffle import Context, Prompt, Tools
from snaffle.kernel import Handle
from snaffle.services.agents import Agent
from snaffle.services.log import Section, ToolSchema
from snaffle.services.prompt import SectionText


@dataclass
class Config:
    system: str = "You are a helpful assistant. Use the tools when they help."


@dataclass(eq=False)
class Part:
    order: int
    name: str
    text: SectionText
    owner: str


@dataclass
class TaggedPrompt:
    """Implements `Prompt`."""

    caller: Context
    offered: Tools
    parts: list[Part] = field(default_factory=list)

    gate_methods = ()  # No method here makes its caller a policy, so tool calls need not wait for one.

    def for_plugin(self, ctx: Context) -> "TaggedPrompt":
        """The kernel hands each plugin this copy. It shares the parts, and knows who is calling."""
        return replace(self, caller=ctx)

    def section(self, name: str, text: SectionText, *, order: int = 0) -> Handle:
        part = Part(order, name, text, self.caller.name)
        handle = self.caller.register(lambda: self.parts.remove(part), "prompt section", name)
        self.parts.append(part)
        return handle

    def sections(self, agent: Agent) -> tuple[Section, ...]:
        return tuple(
            Section(part.name, f"<{tag(part.name)}>\n{text}\n</{tag(part.name)}>", part.owner)
            for part in sorted(self.parts, key=lambda part: (part.order, part.name))
            if (text := part.text if isinstance(part.text, str) else part.text(agent))
        )

    def tools(self, agent: Agent) -> tuple[ToolSchema, ...]:
        return self.offered.schemas(agent)


def tag(name: str) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in name)


def apply(ctx: Context, tools: Tools, config: Config) -> None:
    prompt = TaggedPrompt(ctx, tools)
    prompt.section("system", config.system, order=-100)
    ctx.provide(Prompt, prompt)
