"""The same calls with no kernel: an event and a loop over a list, and closures around a coroutine."""

import asyncio
from collections.abc import Awaitable, Callable

import attrs

from benchmarks.kernels import Meter, hit, innermost, listener, measure

Next = Callable[[int], Awaitable[None]]


@attrs.frozen
class Ping:
    index: int


async def emit(count: int, width: int, meter: Meter) -> None:
    listeners = [listener() for _ in range(width)]
    with meter:
        for index in range(count):
            event = Ping(index)
            for listen in listeners:
                listen(event)


async def waterfall(count: int, width: int, meter: Meter) -> None:
    def wrap(next: Next) -> Next:
        async def middleware(event: int) -> None:
            hit()
            return await next(event)

        return middleware

    chain: Next = innermost
    for _ in range(width):
        chain = wrap(chain)
    with meter:
        for index in range(count):
            await chain(index)


asyncio.run(measure(emit, waterfall))
