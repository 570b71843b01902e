import asyncio
from collections.abc import Awaitable, Callable

from cordispy import Context, plugin
from cordispy.plugins import events_plugin

from benchmarks.kernels import Meter, hit, listener, measure, start_on_asyncio, started


@plugin(inject=["bus"])
def observer(ctx: Context, config: None) -> Callable[[], None]:
    hit()
    ctx.bus.on(ctx, "ping", listener())
    return hit


@plugin(provide=["store"])
def provider(ctx: Context, config: None) -> None:
    ctx.set("store", object())


@plugin(inject=["store"])
def dependent(ctx: Context, config: None) -> Callable[[], None]:
    hit()
    return hit


@plugin()
def worker(ctx: Context, config: None) -> Callable[[], Awaitable[None]]:
    return start_on_asyncio()


async def with_bus() -> Context:
    root = Context()
    await root.use(events_plugin).wait()
    return root


async def emit(count: int, width: int, meter: Meter) -> None:
    root = await with_bus()
    for _ in range(width):
        await root.use(observer).wait()
    bus = root.get("bus")
    with meter:
        for index in range(count):
            bus.emit("ping", index)


async def load(count: int, width: int, meter: Meter) -> None:
    root = await with_bus()
    with meter:
        for _ in range(count):
            fiber = await root.use(observer).wait()
            await fiber.retire()
        root.get("bus").emit("ping", 0)


async def task(count: int, width: int, meter: Meter) -> None:
    root = Context()
    with meter:
        for _ in range(count):
            started.append((running := asyncio.Event()).set)
            fiber = await root.use(worker).wait()
            await running.wait()
            await fiber.retire()


async def swap(count: int, width: int, meter: Meter) -> None:
    root = Context()
    fiber = root.use(provider)
    for _ in range(width):
        root.use(dependent)
    await root.registry.settle()
    with meter:
        for _ in range(count):
            await fiber.retire()
            fiber = root.use(provider)
            await root.registry.settle()


async def memory(count: int, width: int, meter: Meter) -> None:
    root = await with_bus()
    with meter:
        for _ in range(count):
            await root.use(observer).wait()
        root.get("bus").emit("ping", 0)


asyncio.run(measure(emit, load, task, swap, memory))
