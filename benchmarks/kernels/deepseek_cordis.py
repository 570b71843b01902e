import asyncio
from collections.abc import Awaitable, Callable

from deepseek_cordis import Context

from benchmarks.kernels import Meter, hit, innermost, listener, measure, start_on_asyncio, started


def observer(ctx: Context, config: None) -> Callable[[], None]:
    hit()
    ctx.on("ping", listener())
    return hit


def wrapper(ctx: Context, config: None) -> None:
    async def middleware(event: int, next: Callable[[], Awaitable[None]]) -> None:
        hit()
        return await next()

    ctx.on("ask", middleware)


def provider(ctx: Context, config: None) -> None:
    ctx.provide("store", object())


def dependent(ctx: Context, config: None) -> Callable[[], None]:
    hit()
    return hit


def worker(ctx: Context, config: None) -> Callable[[], Awaitable[None]]:
    return start_on_asyncio()


async def emit(count: int, width: int, meter: Meter) -> None:
    root = Context()
    for _ in range(width):
        await root.plugin(observer)
    with meter:
        for index in range(count):
            root.emit("ping", index)


async def waterfall(count: int, width: int, meter: Meter) -> None:
    root = Context()
    for _ in range(width):
        await root.plugin(wrapper)
    with meter:
        for index in range(count):
            await root.waterfall("ask", index, next_=innermost)


async def load(count: int, width: int, meter: Meter) -> None:
    root = Context()
    with meter:
        for _ in range(count):
            fiber = await root.plugin(observer)
            await fiber.dispose()
        root.emit("ping", 0)


async def task(count: int, width: int, meter: Meter) -> None:
    root = Context()
    with meter:
        for _ in range(count):
            started.append((running := asyncio.Event()).set)
            fiber = await root.plugin(worker)
            await running.wait()
            await fiber.dispose()


async def swap(count: int, width: int, meter: Meter) -> None:
    root = Context()
    fiber = await root.plugin(provider)
    dependents = [await root.inject(["store"], dependent) for _ in range(width)]
    with meter:
        for _ in range(count):
            await fiber.dispose()
            fiber = await root.plugin(provider)
            for each in dependents:
                await each


async def memory(count: int, width: int, meter: Meter) -> None:
    root = Context()
    with meter:
        for _ in range(count):
            await root.plugin(observer)
        root.emit("ping", 0)


asyncio.run(measure(emit, waterfall, load, task, swap, memory))
