"""How a tool and its call cross between trio and asyncio."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs

from snaffle.kernel.runtimes.crossing import Crossing, carried
from snaffle.services.tools.call import Call, running
from snaffle.services.tools.definition import Tool


async def run_at_home(crossing: Crossing, fn: Callable[[], Any]) -> Any:
    """Run `fn` at the crossing's home, with the current call, if any, in a form that can be used there."""

    def begin() -> Any:
        if call := running.get(None):
            running.set(crossing.back.carry(call))
        return fn()

    return await (fn() if crossing.home.is_current() else crossing.run(begin))


@carried.register(Call)
def _carry_call(call: Call, crossing: Crossing) -> Any:
    return crossing.lend(call)


@carried.register(Tool)
def _carry_tool(tool: Tool, crossing: Crossing) -> Tool:
    """Only what is awaited has to run at home. A plain `def` keeps its worker thread."""

    async def execute(arguments: Any) -> Any:
        return await run_at_home(crossing, lambda: tool.execute(arguments))

    def execute_blocking(arguments: Any) -> Any:
        value = tool.execute(arguments)
        return run_at_home(crossing, lambda: value) if inspect.isawaitable(value) else value

    if not callable(tool.execute):
        return tool  # Registering it says what is wrong.
    return attrs.evolve(tool, execute=execute_blocking if tool.blocking else execute)
