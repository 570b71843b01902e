"""Plugins that run on asyncio, under a trio host."""

import asyncio
import contextlib
import contextvars
import threading
from typing import Protocol

import attrs
import pytest
import trio

from snaffle.kernel import (
    Context,
    Emit,
    PluginError,
    Serial,
    Service,
    Stuck,
    Unloaded,
    Waterfall,
    open_kernel,
)


def on_asyncio(apply):
    apply.runtime = "asyncio"
    return apply


async def until(condition):
    with trio.fail_after(10):
        while not condition():
            await trio.sleep(0.002)


async def linger(log, name):
    try:
        log.append(f"{name} started")
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.005)
        log.append(f"{name} ended")


@attrs.frozen
class Saved(Emit):
    title: str


@attrs.frozen
class Lookup(Serial[str]):
    key: str


@attrs.frozen
class Send(Waterfall[str]):
    text: str


class Store(Protocol):
    async def get(self, key: str) -> str: ...


async def test_law_12_unloading_ends_every_task_and_then_unwinds_the_effects_in_order():
    log, kept = [], []

    @contextlib.asynccontextmanager
    async def resource(name):
        task = asyncio.current_task()
        kept.append(helper := asyncio.create_task(linger(log, f"{name}'s helper")))
        yield name
        assert asyncio.current_task() is task and not helper.done()
        log.append(f"{name} closed")

    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(linger(log, "child"))

    @on_asyncio
    async def plugin(ctx: Context):
        assert await ctx.effect(resource("first")) == "first"
        ctx.defer(lambda: log.append(f"deferred {asyncio.get_running_loop().is_running()}"))
        await ctx.effect(resource("second"))
        ctx.spawn(linger, log, "spawned")
        kept.extend([asyncio.create_task(linger(log, "made")), asyncio.create_task(group())])

    async with open_kernel() as kernel:
        before = kernel.statistics()
        loaded = await kernel.load(plugin)
        await until(lambda: len(log) == 5)
        log.clear()
        await loaded.unload()
        assert sorted(log[:3]) == ["child ended", "made ended", "spawned ended"]
        assert log[3:6] == ["second closed", "deferred True", "first closed"]
        assert len(log) == 8 and all(task.done() for task in kept)
        assert (kernel.statistics(), kernel.errors) == (before, ())
    assert "snaffle asyncio" not in [thread.name for thread in threading.enumerate()]


async def test_listeners_of_every_kind_run_on_the_loop():
    @on_asyncio
    def plugin(ctx: Context):
        saved = asyncio.Queue()

        async def lookup(event):
            return f"{event.key}={await saved.get()}"

        async def shout(event, next):
            await asyncio.sleep(0)
            return await next(Send(event.text.upper())) + "!"

        ctx.on(Saved, lambda event: asyncio.get_running_loop().call_soon(saved.put_nowait, event.title))
        ctx.on(Lookup, lookup)
        ctx.on(Send, shout)
        ctx.emit(Saved("own"))  # It comes back to this thread while this call is blocked.

    async def deliver(event):
        await trio.sleep(0)
        return event.text

    async with open_kernel() as kernel:
        await kernel.load(plugin)
        kernel.emit(Saved("Notes"))
        assert [await kernel.serial(Lookup(key)) for key in "ab"] == ["a=own", "b=Notes"]
        assert await kernel.waterfall(Send("hi"), deliver) == "HI!"
        assert not kernel.errors


async def test_each_side_awaits_the_services_of_the_other():
    class OnTrio:
        async def get(self, key):
            await trio.sleep(0.001)
            return f"trio {key}"

    class Cache:
        def __init__(self, store):
            self.store = store

        async def get(self, key):
            await asyncio.sleep(0.001)
            return f"asyncio {await self.store.get(key)}"

    seen = []

    @on_asyncio
    def cache(ctx: Context, store: Store):
        seen.append(made := Cache(store))
        ctx.provide(Cache, made)

    @on_asyncio
    def neighbour(cache: Cache):
        seen.append(cache)

    async with open_kernel() as kernel:
        kernel.provide(Store, OnTrio())
        await kernel.load(cache)
        await kernel.load(neighbour)
        assert await kernel.get(Cache).get("k") == "asyncio trio k"
        assert seen[0] is seen[1]


async def test_law_13_unloading_cancels_a_call_that_an_asyncio_service_marked():
    log = []

    class Routes(Service):
        def add(self, handler):
            self.route = handler, self.owner

        async def get(self):
            handler, owner = self.route
            with owner.call("request"):
                await handler()

    @on_asyncio
    def routes(ctx: Context):
        ctx.provide(Routes, Routes(ctx))

    @on_asyncio
    def page(routes: Routes):
        routes.add(lambda: linger(log, "request"))

    async with open_kernel() as kernel:
        await kernel.load(routes)
        loaded = await kernel.load(page)
        request = kernel.submit("get", kernel.get(Routes).get)
        await until(lambda: log)
        await loaded.unload()
        assert log[-1] == "request ended"
        with pytest.raises(Unloaded, match="page was unloaded during its request"):
            await request.result()


@pytest.mark.parametrize("error", [KeyError("setup"), SystemExit(3)])
async def test_laws_8_and_23_a_failed_setup_leaves_its_effects_with_the_error(error):
    seen, variable = [], contextvars.ContextVar("variable")

    @contextlib.contextmanager
    def resource():
        token = variable.set(1)
        try:
            yield
        except Exception as raised:
            variable.reset(token)
            seen.append(raised)
            raise

    @on_asyncio
    async def plugin(ctx: Context):
        await ctx.effect(resource())
        assert variable.get() == 1
        raise error

    async with open_kernel() as kernel:
        with pytest.raises((KeyError, PluginError), match=r"setup|SystemExit") as caught:
            await kernel.load(plugin)
        assert seen == [caught.value] and len(kernel.errors) == 1


@pytest.mark.parametrize("how", ["spawned", "in an effect"])
async def test_law_8_a_crashed_task_fails_its_plugin(how):
    go = threading.Event()

    async def crash():
        await asyncio.to_thread(go.wait)
        raise KeyError("task")

    @on_asyncio
    async def plugin(ctx: Context):
        ctx.spawn(crash) if how == "spawned" else (await ctx.effect(asyncio.TaskGroup())).create_task(crash())

    async with open_kernel() as kernel:
        loaded = await kernel.load(plugin)
        go.set()
        await until(lambda: loaded.state == "failed")
        assert "KeyError('task')" in repr(loaded.error) and len(kernel.errors) == 1


async def test_law_10_a_cancelled_setup_still_gets_its_cleanup():
    log = []

    @on_asyncio
    async def plugin(ctx: Context):
        with contextlib.suppress(asyncio.CancelledError):
            await linger(log, "setup")
        ctx.defer(lambda: log.append("cleaned"))

    async with open_kernel() as kernel:
        loaded = kernel.plugin(plugin)
        await until(lambda: log)
        await loaded.unload()
        assert log == ["setup started", "setup ended", "cleaned"]


async def test_law_15_a_listener_may_unload_its_own_plugin():
    @on_asyncio
    def plugin(ctx: Context):
        async def leave(event):
            await ctx.kernel.plugins()[0].unload()

        ctx.on(Lookup, leave)

    async with open_kernel() as kernel:
        loaded = await kernel.load(plugin)
        with contextlib.suppress(Unloaded):
            await kernel.serial(Lookup("k"))
        await until(lambda: loaded.state == "removed")
        assert not kernel.errors


async def test_a_task_that_ignores_cancellation_is_named():
    release, kept = threading.Event(), []

    async def stubborn():
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    @on_asyncio
    async def plugin():
        kept.append(asyncio.create_task(stubborn()))

    async with open_kernel(timeout=0.1) as kernel:
        try:
            with pytest.raises(Stuck, match="task stubborn"):
                await (await kernel.load(plugin)).unload()
        finally:
            release.set()


async def test_mistakes_are_explained():
    async def forgetful():
        await asyncio.sleep(0.01)

    @on_asyncio
    def unawaited(ctx: Context):
        ctx.effect(contextlib.nullcontext())

    @on_asyncio
    def mixed(nursery: trio.Nursery): ...

    async with open_kernel() as kernel:
        for plugin, says in {
            forgetful: 'runtime = "asyncio"',
            unawaited: "does nothing until it is awaited",
            mixed: "cannot take a trio.Nursery",
        }.items():
            with pytest.raises(Exception, match=says):
                await kernel.load(plugin)


async def test_an_effect_can_be_left_early_by_its_handle():
    log = []

    @on_asyncio
    async def plugin(ctx: Context):
        (await (effect := ctx.effect(contextlib.AsyncExitStack()))).push_async_callback(note, "left")
        await effect.aclose()
        log.append("went on")

    async def note(text):
        log.append(await asyncio.sleep(0.001, text))

    async with open_kernel() as kernel:
        await kernel.load(plugin)
    assert log == ["left", "went on"]
