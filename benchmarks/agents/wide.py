"""The plugins and hosts of `benchmarks.wide`. Run a host with the arguments DOOR PATCH URL SCRIPT."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from benchmarks.agents import calls, make_tool, on_asyncio, on_trio
from benchmarks.workloads import MAX_STEPS, SCRIPTS, TOOL_RESULT, TOOLS, prompt
from snaffle import Context, Tools, tool
from snaffle.services.agents import PreStep

_heard = 0


def apply(ctx: Context, tools: Tools, config: dict[str, str]) -> None:
    """Offer the script's tools. On unload, write down what was seen of the work."""
    script = SCRIPTS[config["script"]]
    filler = f"{script.word} is a line of a file that the tool has read.\n"
    result = TOOL_RESULT + filler * (script.result // len(filler))
    for table in range(script.tools):
        # The script calls the first few, so tool search must leave those on offer.
        tools.register(tool(pinned=table < TOOLS)(make_tool(table, result)))
    for _ in range(script.plugins):
        ctx.plugin(bystander)

    def tally() -> None:
        padding = sum(key.count("text") * 4 for _, key, _ in calls)
        Path(config["tally"]).write_text(f"{len(calls)} {padding} {_heard}")

    ctx.defer(tally)


def bystander(ctx: Context) -> None:
    def hear(event: PreStep) -> None:
        global _heard
        _heard += 1

    ctx.on(PreStep, hear)
    ctx.defer(lambda: None)


async def host(open_harness: Any, together: Any, patch: str, url: str, name: str) -> None:
    answers = set()
    async with open_harness(patches=[patch], model="compatible/x", base_url=url) as harness:

        async def session() -> None:
            async with contextlib.aclosing(await harness.agent(max_steps=MAX_STEPS)) as agent:
                answers.add((await agent.run(prompt(name), on_event=lambda event: None)).text)

        await together(session, SCRIPTS[name].sessions)
        print(*answers)


if __name__ == "__main__":
    if sys.argv[1] == "trio":
        import trio

        from snaffle import open_harness

        trio.run(host, open_harness, on_trio, *sys.argv[2:])
    else:
        import asyncio

        from snaffle import aio

        asyncio.run(host(aio.open_harness, on_asyncio, *sys.argv[2:]))
