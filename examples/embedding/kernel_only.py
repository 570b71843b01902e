"""A program with no model in it: swap a service, and its user restarts on the new one."""

import attrs
import trio

from snaffle import Context, Emit, open_kernel


@attrs.frozen
class Reading(Emit, name="sensor/reading"):
    celsius: float


@attrs.frozen
class Limit:
    celsius: float


def limit(ctx: Context, config: Limit) -> None:
    ctx.provide(Limit, config)


def alarm(ctx: Context, limit: Limit) -> None:
    def check(reading: Reading) -> None:
        if reading.celsius > limit.celsius:
            print(f"{reading.celsius:g} is over {limit.celsius:g}")

    print(f"armed at {limit.celsius:g}")
    ctx.on(Reading, check)
    ctx.defer(lambda: print("disarmed"))


async def main() -> None:
    async with open_kernel() as kernel:
        await kernel.load(alarm)  # It waits for a Limit.
        setting = await kernel.load(limit, Limit(30))
        kernel.emit(Reading(25))
        await setting.reload(config=Limit(20))
        kernel.emit(Reading(25))


trio.run(main)
