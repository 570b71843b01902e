"""The `run_code` tool, in which the model calls its other tools from Python. No profile loads it.

`signatures` tells the model what it can call, `script` makes the calls of one run, and `worker` holds the
process in which the code runs.
"""

import math
import weakref
from typing import Any

import attrs
from msgspec.structs import replace

from snaffle.plugins.code_mode.signatures import python_names, signature
from snaffle.services.agents import Agent
from snaffle.services.cards import GenericCard
from snaffle.services.log import ToolSchema
from snaffle.services.tools import Call, ToolEntry, ToolRegistry, Tools, tool
from snaffle.support.extras import require

NAME = "run_code"
_AFTER_SEARCH = 100

Schemas = tuple[ToolSchema, ...]


@attrs.frozen
class Config:
    """How the tools are offered, and the limits of one run."""

    direct: bool = True
    """Whether the tools are also offered in the usual way."""
    seconds: float = attrs.field(default=30, validator=[attrs.validators.gt(0), attrs.validators.le(86_400)])
    """That the code may compute, and again that it may sleep. Waiting for a tool or a user is free."""
    memory_mb: int = attrs.field(default=256, validator=attrs.validators.ge(1))
    max_calls: int = attrs.field(default=1000, validator=attrs.validators.ge(1))


class CodeMode:
    """Describes an agent's tools as functions, and runs the code that calls them."""

    def __init__(self, tools: Tools, registry: ToolRegistry, config: Config) -> None:
        self._tools, self._registry, self._config = tools, registry, config
        self._offers: weakref.WeakKeyDictionary[Agent, tuple[Schemas, Schemas]] = weakref.WeakKeyDictionary()
        """What each agent would last have been offered, and what it was offered instead."""

    async def run_code(self, call: Call, code: str) -> Any:
        """Run Python that calls your tools. Use it for many calls, loops, or to filter large results.

        You get only what it prints and its last expression. Use `await` at the top level, and
        `asyncio.gather(*calls)` to overlap calls. A failed call raises RuntimeError, and a denied one
        PermissionError. There are no files, network or packages, but json, re, math, datetime and collections
        can be imported. No variable outlasts a run.
        """
        from snaffle.plugins.code_mode.script import Script
        from snaffle.plugins.code_mode.worker import Limits

        limits = Limits(self._config.seconds, self._config.memory_mb, self._config.max_calls)
        return await Script(self._tools, call, self._functions(call.agent), limits).run(code)

    def choose(self, agent: Agent, offered: Schemas) -> Schemas:
        """Return the tools to offer, with the others' signatures in the description of `run_code`."""
        last = self._offers.get(agent)
        if not last or last[0] is not offered:
            last = self._offers[agent] = offered, self._rewritten(agent, offered)
        return last[1]

    def _rewritten(self, agent: Agent, offered: Schemas) -> Schemas:
        names = {each.name for each in offered}
        if NAME not in names:
            return offered
        lines, in_code_only = ["The functions:"], set()
        for function, entry in self._functions(agent).items():
            if entry.tool.name in names:
                direct = self._config.direct or entry.tool.pinned or bool(entry.unneeded)
                lines.append(signature(function, entry.schema, entry.tool.output.schema, docs=not direct))
                if not direct:
                    in_code_only.add(entry.tool.name)
        listing = "\n".join(lines)
        return tuple(
            replace(each, description=f"{each.description}\n\n{listing}") if each.name == NAME else each
            for each in offered
            if each.name not in in_code_only
        )

    def _functions(self, agent: Agent | None) -> dict[str, ToolEntry]:
        """Return every tool that the agent can see, by its name in Python."""
        names = python_names([each.name for each in self._tools.schemas(agent) if each.name != NAME])
        return {
            function: entry for name, function in names.items() if (entry := self._registry.find(name, agent))
        }


def apply(tools: Tools, registry: ToolRegistry, config: Config) -> None:
    """Offer `run_code`."""
    require("code", "pydantic_monty")
    mode = CodeMode(tools, registry, config)
    define = tool(
        timeout=math.inf,  # The code and each call have their own limits, and an approval must have none.
        read_only=True,  # Each of its calls is judged by itself.
        present_call=lambda arguments: GenericCard("Python", arguments["code"]),
    )
    tools.register(define(mode.run_code))
    tools.narrow(mode.choose, order=_AFTER_SEARCH)
