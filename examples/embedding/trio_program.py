"""A trio program: several conversations at once on one harness, each under a deadline."""

import trio

from snaffle import Harness, open_harness


async def describe(harness: Harness, city: str) -> None:
    agent = await harness.agent()
    with trio.move_on_after(300) as deadline:
        reply = await agent.run(f"Describe {city} in one sentence.")
    print(f"{city}: {'no answer in time' if deadline.cancelled_caught else reply.text}")
    await agent.aclose()


async def main() -> None:
    async with open_harness(profile="minimal") as harness, trio.open_nursery() as nursery:
        for city in ["Lisbon", "Nairobi", "北京"]:
            nursery.start_soon(describe, harness, city)


trio.run(main)
