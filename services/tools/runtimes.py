"""How a tool and its call cross between trio and asyncio."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs

from snaffle.kernel.runtimes.crossing import RULES, Crossing, carried
from snaffle.services.tools.call import Call, running
from snaffle.services.tools.definition import Tool, as_tool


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
def _carry_tool(given: Tool, crossing: Crossing) -> Tool:
    """Only what is awaited has to run at home. A plain `def` keeps its worker thread."""

    async def execute(arguments: Any) -> Any:
        return await run_at_home(crossing, lambda: given.execute(arguments))

    def execute_blocking(arguments: Any) -> Any:
        value = given.execute(arguments)
        return run_at_home(crossing, lambda: value) if inspect.isawaitable(value) else value

    if not callable(given.execute):
        return given  # Registering it says what is wrong.
    return attrs.evolve(given, execute=execute_blocking if given.blocking else execute)


def _carry_tools(tools: Any, crossing: Crossing) -> Any:
    """A function in `tools=` stands for a tool, and crosses as one."""
    if isinstance(tools, list | tuple) and any(map(callable, tools)):
        tools = [as_tool(each) if callable(each) else each for each in tools]
    return crossing.carry(tools)


def _as_it_is(value: Any, crossing: Crossing) -> Any:
    return value


# `deps` is the user's own, and the two methods of `Call` work from any thread.
RULES.update(tools=_carry_tools, deps=_as_it_is, progress=_as_it_is, within=_as_it_is)
