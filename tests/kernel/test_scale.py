"""Many plugins, deep chains, and many loads. Cost is counted in lines run, which no busy machine changes."""

import gc
import sys
import types
import weakref

import pytest
import trio
import trio.testing

import snaffle.kernel
from snaffle.kernel import Context, NotReady, open_kernel
from tests.kernel.rig import Db, Find, Saved, db


def link(needs, provides):
    def plugin(ctx: Context, below):
        ctx.provide(provides, object())

    plugin.__annotations__["below"] = needs
    return plugin


async def wide(kernel, size):
    def user(ctx: Context, db: Db):
        ctx.on(Saved, id)

    provider = await kernel.load(db)
    users = [await kernel.load(user) for _ in range(size)]
    await provider.reload()
    kernel.emit(Saved())
    assert all(plugin.active for plugin in users)
    for plugin in users[::2]:
        await plugin.unload()


async def chain(kernel, size):
    keys = [Db, *(type("Key", (), {}) for _ in range(size))]
    top, *_ = [kernel.plugin(link(keys[index], keys[index + 1])) for index in reversed(range(size))]
    with pytest.raises(NotReady):
        await top.ready()
    await (await kernel.load(db)).reload()
    assert top.active


async def nested(kernel, size):
    levels = iter(range(size))

    def level(ctx: Context):
        ctx.on(Saved, id)
        if next(levels, None) is not None:
            ctx.plugin(level)

    await kernel.load(level)
    kernel.emit(Saved())
    assert len(kernel.plugins()) == size + 1


async def staggered(kernel, size):
    """No two setups, calls or cleanups end at the same moment."""
    delays = (index / size for index in range(size))

    async def plugin(ctx: Context):
        await trio.sleep(delay := next(delays))
        ctx.defer(lambda: trio.sleep(delay))
        kernel.submit("caller", call, ctx, delay)

    async def call(ctx, delay):
        with ctx.call("call"):
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(delay)

    for handle in [kernel.plugin(plugin) for _ in range(size)]:
        await handle.ready()
    await trio.sleep(1)


async def awaited(kernel, size):
    delays = iter(range(size))
    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(kernel.plugin(lambda: trio.sleep(next(delays))).ready)


def run(shape, size):
    async def main():
        async with open_kernel() as kernel:
            await shape(kernel, size)
        assert not any(kernel.statistics().values())
        assert not kernel.errors

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def lines_run(shape, size):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(snaffle.kernel.__path__[0]) else None

    sys.settrace(trace)
    try:
        run(shape, size)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", [wide, chain, nested, staggered, awaited])
def test_the_work_grows_in_step_with_the_plugins(shape):
    assert lines_run(shape, 400) < 4.4 * lines_run(shape, 100)


@pytest.mark.parametrize("shape", [wide, chain, nested])
def test_ten_thousand_plugins_meet_no_recursion_limit(shape):
    run(shape, 10_000)


async def test_many_loads_leave_nothing_behind(kernel):
    async def plugin(ctx: Context, db: Db):
        ctx.on(Find, lambda event: trio.sleep(0))
        ctx.spawn(trio.sleep_forever)
        ctx.plugin(lambda: None)
        await ctx.effect(trio.open_nursery())

    async def objects_after(loads):
        for _ in range(loads):
            handle = await kernel.load(plugin)
            await kernel.serial(Find())
            await handle.unload()
        await trio.sleep(60)  # trio forgets a cancelled deadline only when it passes.
        gc.collect()
        return len(gc.get_objects())

    await kernel.load(db)
    warm = await objects_after(10)
    assert await objects_after(1000) < warm + 200


async def test_the_code_of_an_unloaded_plugin_can_be_collected(kernel):
    module = types.ModuleType("reloaded")
    exec("class Own:\n    def method(self): ...\ndef apply(own: Own | None): ...", vars(module))
    await (await kernel.load(module.apply)).unload()
    code = weakref.ref(module.apply)
    del module
    gc.collect()
    assert code() is None
