"""A plain script: ask once, print the answer."""

import trio

from snaffle import Tools, open_harness, tool


@tool
def greet(name: str) -> str:
    """Greet someone by name."""
    return f"Hello, {name}!"


def apply(tools: Tools) -> None:
    tools.register(greet)


async def ask(prompt: str) -> str:
    async with open_harness(profile="minimal", plugins=[apply]) as harness:
        agent = await harness.agent()
        return (await agent.run(prompt)).text


print(trio.run(ask, "Use the greet tool to greet Ada."))
