"""Laws 6 to 12: what is undone, and in what order."""

import contextlib
import sys
import threading
from functools import partial

import pytest
import trio
import trio.testing

from snaffle.kernel import Context, Failure, PluginError, State, Stuck, Unloaded, open_kernel
from tests.kernel.rig import Boom, Db, Find, Saved, boom, db, errors, listening, shielded


@contextlib.asynccontextmanager
async def resource(log, name, entering=0):
    await shielded(entering)
    try:
        yield name
    finally:
        await trio.sleep(1)
        log.append(name)


async def test_law_6_dependents_and_children_finish_first_and_may_use_their_provider(kernel):
    log = []

    def user(ctx: Context):
        async def save():
            await trio.sleep(1)
            log.append(f"{ctx.name} got {await ctx.serial(Find())}")

        ctx.defer(save)

    def dependent(ctx: Context, db: Db):
        user(ctx)

    def provider(ctx: Context):
        send, receive = trio.open_memory_channel(0)

        async def serve():
            while True:
                await send.send("an answer")

        ctx.spawn(serve)
        ctx.on(Find, lambda event: receive.receive())
        ctx.provide(Db, Db())
        ctx.plugin(user, name="child")
        ctx.defer(lambda: log.append("provider"))

    plugin, waiting = await kernel.load(provider), await kernel.load(dependent)
    await plugin.unload()
    assert (sorted(log[:2]), log[2:]) == (["child got an answer", "dependent got an answer"], ["provider"])
    assert waiting.state is State.WAITING


async def test_law_7_cleanups_run_once_last_first_and_one_at_a_time(kernel):
    log = []

    async def plugin(ctx: Context):
        ctx.defer(lambda: log.append("first"))
        assert await ctx.effect(resource(log, "second")) == "second"
        (await ctx.effect(contextlib.ExitStack())).callback(log.append, "third")
        await ctx.effect(resource(log, "fourth"))

    handle = await kernel.load(plugin)
    await handle.unload()
    await handle.unload()
    assert (log, trio.current_time()) == (["fourth", "third", "second", "first"], 2)


async def test_law_7_what_is_undone_early_is_not_undone_again(kernel):
    log = []

    async def plugin(ctx: Context):
        effect = ctx.effect(resource(log, "effect"))
        await effect
        for handle in (effect, ctx.defer(lambda: log.append("cleanup")), ctx.on(Saved, log.append)):
            await handle.aclose()
            handle.undo()

    handle = await kernel.load(plugin)
    kernel.emit(Saved())
    assert log == ["effect", "cleanup"]
    await handle.unload()
    assert log == ["effect", "cleanup"]


async def test_law_7_each_cleanup_has_its_own_deadline(kernel):
    times = []

    @contextlib.asynccontextmanager
    async def hanging():
        yield
        await trio.sleep_forever()

    async def plugin(ctx: Context):
        ctx.defer(lambda: times.append(trio.current_time()))
        ctx.defer(trio.sleep_forever)
        await ctx.effect(hanging())

    await (await kernel.load(plugin)).unload()
    assert (times, errors(kernel)) == ([10], [("plugin", Stuck)] * 2)
    assert "hanging was cancelled after 5 s" in str(kernel.errors[0].error)


@pytest.mark.parametrize("waits", [False, True])
async def test_law_8_a_failed_setup_is_rolled_back(kernel, waits):
    log, before = [], kernel.statistics()

    def failing(ctx: Context):
        ctx.provide(Db, Db())
        ctx.plugin(listening(Saved, print))
        ctx.defer(lambda: log.append("undone"))
        return in_a_nursery() if waits else boom()

    async def in_a_nursery():
        async with trio.open_nursery():
            raise Boom

    with pytest.raises(Boom):
        await kernel.load(failing)
    assert (log, kernel.statistics()) == (["undone"], before)


@pytest.mark.parametrize("die, kind", [(boom, Boom), (sys.exit, PluginError)])
async def test_law_8_a_crashed_task_fails_its_own_plugin_only(kernel, die, kind):
    async def crash():
        await trio.sleep(1)
        die()

    def crashing(ctx: Context):
        ctx.provide(Db, Db())
        ctx.spawn(crash)

    def user(db: Db):
        pass

    plugins = [await kernel.load(plugin) for plugin in (crashing, user, listening(Saved, print))]
    await trio.sleep(2)
    assert [plugin.state for plugin in plugins] == ["failed", "waiting", "active"]
    assert errors(kernel) == [("crashing", kind)]
    await plugins[0].reload()
    assert plugins[1].active


async def test_law_8_a_crash_inside_an_effect_fails_its_plugin(kernel):
    async def crash():
        await trio.sleep(1)
        raise Boom

    async def plugin(ctx: Context):
        (await ctx.effect(trio.open_nursery())).start_soon(crash)

    handle = await kernel.load(plugin)
    await trio.sleep(2)
    assert (handle.state, type(handle.error)) == (State.FAILED, Boom)


async def test_law_8_a_task_of_the_hosts_own_raises_from_the_block(autojump_clock):
    async def crash():
        raise Boom

    with pytest.raises(Boom):
        async with open_kernel() as kernel:
            kernel.spawn(crash)
            await trio.sleep_forever()


@pytest.mark.parametrize("die, kind", [(boom, Boom), (sys.exit, PluginError)])
async def test_law_9_a_cleanup_or_observer_that_raises_skips_no_other(kernel, die, kind):
    log = []

    async def die_later():
        die()

    def plugin(ctx: Context):
        ctx.on(Saved, die)
        ctx.on(Saved, lambda event: log.append("observer"))
        ctx.defer(lambda: log.append("cleanup"))
        ctx.register(die, "entry", "x")
        ctx.defer(die)
        ctx.defer(die_later)

    handle = await kernel.load(plugin)
    kernel.emit(Saved())
    await handle.unload()
    assert (log, errors(kernel)) == (["observer", "cleanup"], [("plugin", kind)] * 4)


async def test_law_9_an_observer_of_failures_may_itself_raise(kernel):
    kernel.on(Failure, boom)
    kernel.on(Saved, boom)
    kernel.emit(Saved())
    assert [failure.during for failure in kernel.errors] == [
        "listener for doc/saved",
        "listener for kernel/error",
    ]


async def test_law_10_unloading_cancels_the_setup_and_undoes_it(kernel):
    log = []

    async def plugin(ctx: Context):
        await ctx.effect(resource(log, "undone"))
        await trio.sleep(100)
        log.append("went on")

    handle = kernel.plugin(plugin)
    await trio.sleep(1)
    await handle.unload()
    assert (log, errors(kernel), trio.current_time()) == (["undone"], [], 2)


@pytest.mark.parametrize("how", ["defer", "effect", "entering"])
async def test_law_10_what_the_setup_acquires_as_it_is_cancelled_is_undone(kernel, how):
    log = []

    async def plugin(ctx: Context):
        if how == "entering":
            await ctx.effect(resource(log, "undone", entering=2))
        await shielded(2)  # As a worker thread does.
        if how == "defer":
            ctx.defer(lambda: log.append("undone"))
        await ctx.effect(resource(log, "undone"))
        log.append("went on")

    handle = kernel.plugin(plugin)
    await trio.sleep(1)
    await handle.unload()
    assert (log, errors(kernel)) == (["undone"], [])


async def test_law_10_cancelling_a_load_removes_the_plugin(kernel):
    async def endless(ctx: Context):
        ctx.on(Saved, print)
        await trio.sleep_forever()

    with trio.move_on_after(1):
        await kernel.load(endless)
    await kernel.settle()
    assert not any(kernel.statistics().values())


async def test_law_11_an_unloading_plugin_registers_nothing_and_takes_no_call(kernel, nursery):
    heard = []

    def plugin(ctx: Context):
        ctx.on(Saved, heard.append)
        ctx.on(Find, lambda event: "found")
        ctx.register(lambda: ctx.emit(Saved()), "entry", "that announces its end")
        ctx.defer(partial(trio.sleep, 2))

    handle = await kernel.load(plugin)
    ctx = handle.ctx
    nursery.start_soon(handle.unload)
    for state in (State.STOPPING, State.REMOVED):
        await trio.sleep(1.5)
        kernel.emit(Saved())
        assert (handle.state, heard, await kernel.serial(Find())) == (state, [], None)
        for attempt in (
            partial(ctx.on, Saved, print),
            partial(ctx.provide, Db, Db()),
            partial(ctx.spawn, trio.sleep_forever),
            partial(ctx.submit_blocking, "thread", print),
            partial(ctx.defer, print),
            partial(ctx.plugin, db),
            partial(ctx.register, print, "entry", "x"),
            ctx.call("call").__enter__,
        ):
            with pytest.raises(Unloaded):
                attempt()
        with pytest.raises(Unloaded):
            await ctx.effect(contextlib.nullcontext())


async def test_law_12_tasks_and_calls_end_before_cleanups_run(kernel, nursery):
    log = []

    async def slow_to_end(name, seconds):
        try:
            await trio.sleep_forever()
        finally:
            await shielded(seconds)
            log.append(name)

    def plugin(ctx: Context):
        ctx.spawn(slow_to_end, "task", 1)
        ctx.on(Find, lambda event: slow_to_end("call", 2))
        ctx.defer(lambda: log.append("cleanup"))

    handle = await kernel.load(plugin)
    kernel.submit("caller", kernel.serial, Find())
    await trio.sleep(1)
    await handle.unload()
    assert log == ["task", "call", "cleanup"]


async def test_law_12_what_outstays_the_deadline_is_named_and_cleanups_still_run(kernel):
    log = []

    def child(ctx: Context):
        ctx.spawn(shielded, 60)
        ctx.defer(lambda: log.append(trio.current_time()))

    def parent(ctx: Context):
        ctx.plugin(child)

    handle = await kernel.load(parent)
    with pytest.raises(Stuck, match=r"child left behind .*: task shielded"):
        await handle.unload()
    assert (log, handle.state) == ([5], State.REMOVED)


async def test_law_12_an_unload_waits_for_a_thread():
    log, release = [], threading.Event()

    def plugin(ctx: Context):
        ctx.submit_blocking("thread", lambda: (release.wait(), log.append("thread")))
        ctx.defer(lambda: log.append("cleanup"))

    async with open_kernel(timeout=100) as kernel, trio.open_nursery() as nursery:
        nursery.start_soon((await kernel.load(plugin)).unload)
        await trio.testing.wait_all_tasks_blocked()
        release.set()
    assert log == ["thread", "cleanup"]
