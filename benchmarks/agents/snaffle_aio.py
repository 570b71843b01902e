import asyncio
import contextlib

from benchmarks.agents import OnText, base_url, measure, plugin
from benchmarks.workloads import MAX_STEPS
from snaffle.aio import open_harness
from snaffle.services.llm import TextDelta


async def main() -> None:
    async with open_harness(
        profile="minimal", plugins=[plugin], model="compatible/x", base_url=base_url()
    ) as harness:

        async def turn(prompt: str, on_text: OnText) -> str:
            def on_event(event: object) -> None:
                if isinstance(event, TextDelta):
                    on_text(event.text)

            async with contextlib.aclosing(await harness.agent(max_steps=MAX_STEPS)) as agent:
                return (await agent.run(prompt, on_event=on_event)).text

        await measure(turn)


asyncio.run(main())
