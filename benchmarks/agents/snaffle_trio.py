"""Snaffle in a trio program."""

import trio

from benchmarks.agents import FUNCTIONS, OnText, base_url, measure, on_trio
from benchmarks.workloads import INSTRUCTIONS, MAX_STEPS
from snaffle import open_harness, tool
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

        await measure(turn, on_trio)


trio.run(main)
