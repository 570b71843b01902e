"""The same calls with no kernel: a loop over a list, closures around a coroutine, and a trio nursery."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from benchmarks.kernels import Meter, hit, innermost, listener, measure, started, work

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


async def task(count: int, width: int, meter: Meter) -> None:
    with meter:
        for _ in range(count):
            started.append((running := trio.Event()).set)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work, trio.sleep_forever)
                await running.wait()
                nursery.cancel_scope.cancel()


trio.run(measure, emit, waterfall, task)
