"""Snaffle as the peers are run: in an asyncio program, with the tools and the events on its loop."""

import asyncio

from benchmarks.agents import FUNCTIONS, OnText, base_url, measure
from benchmarks.workloads import INSTRUCTIONS, MAX_STEPS
from snaffle import tool
from snaffle.aio import open_harness
from snaffle.services.llm import TextDelta


async def main() -> None:
    async with open_harness(profile="minimal", model="compatible/x", base_url=base_url()) as harness:
        for function in FUNCTIONS:
            harness.tools.register(tool(function))

        async def turn(prompt: str, on_text: OnText) -> str:
            def on_event(event: object) -> None:
                if isinstance(event, TextDelta):
                    on_text(event.text)

            async with harness.agent(instructions=INSTRUCTIONS, max_steps=MAX_STEPS) as agent:
                return (await agent.run(prompt, on_event=on_event)).text

        await measure(turn)


asyncio.run(main())
