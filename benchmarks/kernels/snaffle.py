import attrs
import trio

from benchmarks.kernels import Meter, hit, innermost, listener, measure, started, work
from snaffle.kernel import Context, Emit, Next, Waterfall, open_kernel


@attrs.frozen
class Ping(Emit, name="ping"):
    index: int


@attrs.frozen
class Ask(Waterfall[None], name="ask"):
    index: int


class Store:
    pass


def observer(ctx: Context) -> None:
    hit()
    ctx.on(Ping, listener())
    ctx.defer(hit)


def wrapper(ctx: Context) -> None:
    async def middleware(event: Ask, next: Next[Ask, None]) -> None:
        hit()
        return await next(event)

    ctx.on(Ask, middleware)


def worker(ctx: Context) -> None:
    ctx.spawn(work, trio.sleep_forever)


def provider(ctx: Context) -> None:
    ctx.provide(Store, Store())


def dependent(ctx: Context, store: Store) -> None:
    hit()
    ctx.defer(hit)


async def emit(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        for _ in range(width):
            await kernel.load(observer)
        with meter:
            for index in range(count):
                kernel.emit(Ping(index))


async def waterfall(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        for _ in range(width):
            await kernel.load(wrapper)
        with meter:
            for index in range(count):
                await kernel.waterfall(Ask(index), innermost)


async def load(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        with meter:
            for _ in range(count):
                plugin = await kernel.load(observer)
                await plugin.unload()
            kernel.emit(Ping(0))


async def task(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        with meter:
            for _ in range(count):
                started.append((running := trio.Event()).set)
                plugin = await kernel.load(worker)
                await running.wait()
                await plugin.unload()


async def swap(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        plugin = await kernel.load(provider)
        for _ in range(width):
            await kernel.load(dependent)
        with meter:
            for _ in range(count):
                await plugin.unload()
                plugin = await kernel.load(provider)
                await kernel.settle()


async def memory(count: int, width: int, meter: Meter) -> None:
    async with open_kernel() as kernel:
        with meter:
            for _ in range(count):
                await kernel.load(observer)
            kernel.emit(Ping(0))


trio.run(measure, emit, waterfall, load, task, swap, memory)
