import asyncio

from pyee import EventEmitter

from benchmarks.kernels import Meter, listener, measure


async def emit(count: int, width: int, meter: Meter) -> None:
    emitter = EventEmitter()
    for _ in range(width):
        emitter.on("ping", listener())
    with meter:
        for index in range(count):
            emitter.emit("ping", index)


asyncio.run(measure(emit))
