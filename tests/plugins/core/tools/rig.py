"""A real harness on the minimal profile, with a scripted model."""

from contextlib import asynccontextmanager

from snaffle import Context, Tools, open_harness, tool
from snaffle.services.content import text_of
from snaffle.services.log import ToolResult
from snaffle.testing import ScriptedModel


class Rig:
    def __init__(self, harness, model, agent, notices):
        self.harness, self.model, self.agent, self.notices = harness, model, agent, notices
        self.kernel, self.tools = harness.kernel, harness.tools

    async def call(self, tool_name, /, **arguments):
        return await self.tools.call(tool_name, arguments, self.agent)

    async def says(self, tool_name, /, **arguments):
        return text(await self.call(tool_name, **arguments))

    async def turn(self, *replies, agent=None):
        """Run a turn in which the model gives these replies and then an answer. Return its results."""
        agent = agent or self.agent
        first = len(agent.session.events)
        self.model.script[:] = [*replies, "Done."]
        self.reply = await agent.run("Go.")
        return [event for event in agent.session.events[first:] if isinstance(event, ToolResult)]

    def offered(self, agent=None):
        return [schema.name for schema in self.tools.schemas(agent or self.agent)]

    async def listen(self, event, listener, name="policy"):
        def apply(ctx: Context):
            ctx.on(event, listener)

        return await self.kernel.load(apply, name=name)

    async def offer(self, *definitions, name="kit"):
        def apply(tools: Tools):
            for definition in definitions:
                tools.register(definition)

        return await self.kernel.load(apply, name=name)


@asynccontextmanager
async def open_rig(*definitions, approve=None, **configs):
    """Each keyword is a row's id, with _ for -, and its config."""
    model, notices = ScriptedModel(), []
    overrides = [{"id": "session-store", "name": "snaffle.plugins.memory_store"}]
    overrides += [{"id": "watchdog", "disabled": True}]
    overrides += [{"id": row.replace("_", "-"), "config": config} for row, config in configs.items()]
    async with open_harness(
        profile="minimal",
        plugins=[model],
        model=model.name,
        overrides=overrides,
        approve=approve,
        on_notice=lambda notice: notices.append(notice.text),
    ) as harness:
        rig = Rig(harness, model, await harness.agent(), notices)
        rig.kit = await rig.offer(*definitions)
        yield rig


def text(result):
    return text_of(result.content)


def decisions(result):
    return [(each.stage, each.by, each.verdict) for each in result.decisions]


def recorder(**options):
    """Return a tool named `act`, and the list of what it has been run with."""
    runs = []

    @tool(**options)
    async def act(what: str = "") -> str:
        runs.append(what)
        return f"did {what}".strip()

    return act, runs
