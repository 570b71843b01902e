"""Keeps the registered tools in step with a server's list, and has each of them ask before it runs."""

from collections.abc import Callable

import attrs
from mcp import Client, types

from snaffle.kernel import Context, Handle, PluginError
from snaffle.plugins.mcp import translation
from snaffle.plugins.mcp.connection import Connection
from snaffle.plugins.mcp.entry import Names, Server
from snaffle.plugins.mcp.listing import Catalog
from snaffle.plugins.mcp.resources import RESOURCE_TOOLS
from snaffle.services.prompt import Prompt
from snaffle.services.tools import (
    Ask,
    PreExecute,
    Tool,
    ToolExpected,
    Tools,
    current_call,
    define_tool,
    map_text,
)
from snaffle.services.tools.definition import Arguments

MAX_INSTRUCTIONS = 4000
"""Characters."""
_NEEDS_TASKS = "The server runs it only as an MCP task, which Snaffle does not support."


@attrs.frozen
class _Offer:
    listed: types.Tool
    tool: Tool
    handle: Handle | None
    """None if it could not be registered."""


class Offering:
    """One server's tools and instructions, as they are registered here."""

    def __init__(
        self,
        ctx: Context,
        tools: Tools,
        prompt: Prompt,
        server: Server,
        connection: Connection,
        mask: Callable[[str], str],
    ) -> None:
        self._tools, self._server, self._connection = tools, server, connection
        self._offers: dict[str, _Offer] = {}
        self._mask = mask
        self._listed: set[str] | None = None
        """The names of all its tools, those that the config leaves out too. None until it has answered."""
        self._instructions = ""
        ctx.on(ToolExpected, self._expected)
        ctx.on(PreExecute, self._ask)
        prompt.section(f"mcp {connection.name}", lambda _: self._instructions, order=50)

    def update(self, catalog: Catalog) -> None:
        """A tool that has not changed keeps its registration, and so do the calls that await approval."""
        server, instructions = self._connection.name, catalog.instructions
        # A tool of the server's own comes later, and so takes the place of one of ours with its name.
        listed = [*(tool for tool, _ in RESOURCE_TOOLS if catalog.has_resources), *catalog.tools]
        names = [Names(each.name, translation.name(server, each.name)) for each in listed]
        for mistake in self._server.misspelt(names) if self._listed is None else ():
            self._connection.tell(mistake)
        self._listed = {name.shown for name in names}
        wanted = {name.shown: t for name, t in zip(names, listed, strict=True) if self._server.offers(name)}
        for name, offer in list(self._offers.items()):
            if wanted.get(name) != offer.listed:
                del self._offers[name]
                if offer.handle:
                    offer.handle.undo()
        faults = []
        for name, each in wanted.items():
            if name not in self._offers:
                tool, handle = self._define(name, each), None
                hidden = each.execution and each.execution.task_support == "required"
                try:
                    handle = self._tools.register(tool, unneeded=(lambda _: _NEEDS_TASKS) if hidden else None)
                except PluginError as error:
                    faults.append(self._shortened(str(error), 500))
                self._offers[name] = _Offer(each, tool, handle)
        if faults:
            self._connection.tell("\n".join([f"has tools that are left out ({len(faults)}).", *faults[:5]]))
        heading = f"From the MCP server of the {translation.prefix(server)}* tools:"
        self._instructions = (
            f"{heading}\n{self._shortened(instructions, MAX_INSTRUCTIONS)}" if instructions and wanted else ""
        )

    def _shortened(self, text: str, limit: int) -> str:
        text = self._mask(text)
        return (
            text
            if len(text) <= limit
            else f"{text[:limit]} [{len(text) - limit} more characters are left out.]"
        )

    def _expected(self, event: ToolExpected) -> bool | None:
        """While the server is down, any name under its prefix may be right."""
        if self._listed is None:
            return event.name.startswith(translation.prefix(self._connection.name)) or None
        return event.name in self._listed or None

    def _ask(self, event: PreExecute) -> Ask | None:
        """A server's claim that a tool only reads is no reason not to ask."""
        offer = self._offers.get(event.call.name)
        if not offer or offer.tool is not event.call.tool:
            return None
        if self._server.trusts(Names(offer.listed.name, event.call.name)):
            return None
        reason = f'It is a tool of the MCP server "{self._connection.name}", which is outside the sandbox.'
        return Ask(reason, unless_allowed=True, covers=f"every call of {event.call.name}")

    def _define(self, name: str, listed: types.Tool) -> Tool:
        own = next((run for tool, run in RESOURCE_TOOLS if tool is listed), None)

        async def execute(arguments: Arguments) -> object:
            call = current_call()

            async def report(progress: float, total: float | None, message: str | None) -> None:
                count = f"{progress:.10g}/{total:.10g}" if total else "" if message else f"{progress:.10g}"
                call.progress(f"{count} {message or ''}".strip() + "\n")

            async def send(client: Client) -> types.CallToolResult:
                if own:
                    return await own(client, arguments)
                return await client.call_tool(listed.name, arguments, progress_callback=report)

            with self._connection.asker.during(call):
                return translation.value(await self._connection.request(send))

        def define(output: Arguments | None) -> Tool:
            return define_tool(
                name=name,
                description=self._mask(listed.description or listed.title or ""),
                parameters=listed.input_schema,
                execute=execute,
                output=output,
                render=translation.render,
                parallel=bool(listed.annotations and listed.annotations.read_only_hint),
            )

        tool = define(translation.without_formats(listed.output_schema))
        if tool.fault:  # A tool is still of use without its output schema.
            tool = define(None)
        shown = (
            tool.input
            if tool.fault
            else attrs.evolve(tool.input, schema=map_text(tool.parameters, self._mask))
        )
        return attrs.evolve(tool, input=shown, timeout=self._server.timeout)
