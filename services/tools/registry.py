"""Which tools there are, and which of them an agent can see."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from snaffle.kernel import Context, Handle, PluginError, Service, suggest
from snaffle.services.approval import Approval
from snaffle.services.content import ToolCall
from snaffle.services.log import ToolResult, ToolSchema
from snaffle.services.tools.call import Call
from snaffle.services.tools.definition import Tool
from snaffle.services.tools.pipeline import Pipeline
from snaffle.services.tools.stages import Guard

if TYPE_CHECKING:
    from snaffle.services.agents import Agent

LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class Tools(Service):
    def __init__(self, ctx: Context, approval: Approval) -> None:
        super().__init__(ctx)
        self._pipeline = Pipeline(ctx, approval)
        self._tools: dict[str, tuple[Tool, Context]] = {}
        self._schemas: tuple[ToolSchema, ...] | None = None

    def register(self, definition: Tool) -> Handle:
        plugin = self.owner.name
        if not isinstance(definition, Tool):
            raise PluginError(
                f"{plugin}: {definition!r} is not a tool. Make one with @tool or define_tool()."
            )
        name = definition.name
        if not LEGAL_NAME.fullmatch(name):
            raise PluginError(f'{plugin}: the tool name "{name}" must be 1 to 64 of a-z, A-Z, 0-9, _ and -.')
        if name in self._tools:
            raise PluginError(
                f'{plugin}: a tool named "{name}" is already registered, by {self._tools[name][1].name}.'
            )

        def withdraw() -> None:
            del self._tools[name]
            self._schemas = None

        handle = self.owner.register(withdraw, "tool", name)
        self._tools[name] = definition, self.owner
        self._schemas = None
        return handle

    def guard(self, check: Callable[[Call], Any]) -> Handle:
        """`check(call)`, sync or async, returns a reason to deny the call, or None."""
        return self.owner.on(Guard, lambda event: check(event.call))

    def schemas(self, agent: Agent | None = None) -> tuple[ToolSchema, ...]:
        """Sorted by name, so that a provider's prompt cache survives a reload."""
        if self._schemas is None:
            self._schemas = tuple(
                ToolSchema(name, tool.description, tool.parameters, owner.name)
                for name, (tool, owner) in sorted(self._tools.items())
            )
        return self._schemas

    def batches(self, calls: Sequence[ToolCall], agent: Agent | None) -> Iterator[list[Call]]:
        """Group calls that may overlap. Each is looked up late, as an earlier one may change the tools."""
        batch: list[Call] = []
        for wanted in calls:
            call = self._prepare(wanted, agent)
            if batch and not (call.tool and call.tool.parallel):
                yield batch
                batch, call = [], self._prepare(wanted, agent)
            batch.append(call)
            if not (call.tool and call.tool.parallel):
                yield batch
                batch = []
        if batch:
            yield batch

    async def run_all(self, batch: Sequence[Call]) -> None:
        """Run a batch. Each call then has its `result()`, even if this is cancelled."""
        if len(batch) == 1:
            return await self._pipeline.run(batch[0])
        async with trio.open_nursery() as nursery:
            for call in batch:
                nursery.start_soon(self._pipeline.run, call)

    async def call(self, name: str, arguments: dict[str, Any], agent: Agent | None = None) -> ToolResult:
        """Run one tool through the whole pipeline, with no model and no log."""
        call = self._prepare(ToolCall("direct", name, msgspec.json.encode(arguments).decode()), agent)
        await self._pipeline.run(call)
        return call.result()

    def _prepare(self, wanted: ToolCall, agent: Agent | None) -> Call:
        tool, owner = self._tools.get(wanted.name, (None, None))
        fault = wanted.fault
        if tool is None:
            fault = f'There is no tool named "{wanted.name}".{suggest(wanted.name, self._tools)}'
        return Call(wanted.call_id, wanted.name, wanted.arguments, agent, tool, owner, fault)
