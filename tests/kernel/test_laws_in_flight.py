"""Laws 13 to 15, and the gate behind law 21: unloading while something is going on."""

import contextlib

import attrs
import pytest
import trio
import trio.testing

from snaffle.kernel import Context, NotReady, Serial, State, Unloaded, open_kernel
from tests.kernel.rig import Boom, Cache, Db, Find, Flush, Send, db, echo, errors, listening, shielded


async def undo_after(seconds, handle):
    await trio.sleep(seconds)
    handle.undo()


@pytest.mark.parametrize("event, mode", [(Find, "serial"), (Flush, "parallel")])
async def test_law_13_unloading_cancels_the_listener_and_tells_its_caller(kernel, event, mode):
    plugin = await kernel.load(listening(event, lambda event: trio.sleep_forever()), name="slow")
    kernel.spawn(undo_after, 1, plugin)
    with pytest.raises(Unloaded, match="slow was unloaded during"):
        await getattr(kernel, mode)(event())
    await trio.sleep(1)


async def test_law_13_a_marked_call_is_cancelled_too(kernel):
    plugin = await kernel.load(db)
    kernel.spawn(undo_after, 1, plugin)
    with pytest.raises(Unloaded, match="db was unloaded during its query"), plugin.ctx.call("query"):
        await trio.sleep_forever()


@pytest.mark.parametrize("lost_at", [0.5, 1.5, 2.5], ids=["before its turn", "in its turn", "around next"])
async def test_law_13_a_waterfall_that_loses_a_middleware_fails_and_is_not_retried(kernel, lost_at):
    sent = []

    async def retry(event, next):
        await trio.sleep(1)
        try:
            return await next(event)
        except Exception:
            return await next(event)

    async def redact(event, next):
        await trio.sleep(1)
        return await next(Send("***"))

    async def send(event):
        sent.append(event.text)
        await trio.sleep(1)

    await kernel.load(listening(Send, retry))
    kernel.spawn(undo_after, lost_at, await kernel.load(listening(Send, redact), name="redactor"))
    with pytest.raises(Unloaded, match="redactor was unloaded during doc/send"):
        await kernel.waterfall(Send("secret"), send)
    assert sent == (["***"] if lost_at > 2 else [])


async def test_law_13_a_lost_middleware_that_ignores_cancellation_cannot_go_on(kernel):
    async def deaf(event, next):
        await shielded(2)
        return await next(event)

    kernel.spawn(undo_after, 1, await kernel.load(listening(Send, deaf)))
    with pytest.raises(Unloaded):
        await kernel.waterfall(Send(), pytest.fail)


async def test_law_13_the_callers_own_cancellation_is_not_taken_for_an_unload(kernel):
    plugin = await kernel.load(listening(Find, lambda event: trio.sleep_forever()))
    with trio.move_on_after(1) as scope:
        await kernel.serial(Find())
    assert (scope.cancelled_caught, plugin.holdings()) == (True, [("listener", "doc/find")])


async def test_law_14_unloads_share_one_teardown_that_a_cancelled_waiter_does_not_stop(kernel):
    log = []

    async def clean():
        await trio.sleep(3)
        log.append("cleaned")

    def plugin(ctx: Context):
        ctx.defer(clean)

    async def wait():
        await handle.unload()
        log.append(trio.current_time())

    handle = await kernel.load(plugin)
    with trio.move_on_after(1):
        await handle.unload()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        nursery.start_soon(wait)
    assert log == ["cleaned", 3, 3]


@pytest.mark.parametrize("whom", ["itself", "its provider"])
@pytest.mark.parametrize("where", ["setup", "handler", "middleware", "task", "nested task", "cleanup"])
async def test_law_15_a_plugin_may_unload_itself_or_its_provider(kernel, where, whom):
    async def act(*_):
        await (handle if whom == "itself" else provider).unload()

    async def nested():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(act)

    async def plugin(ctx: Context, db: Db):
        ctx.on(Find, act)
        ctx.on(Send, act)
        if where == "cleanup":
            ctx.defer(act)
        elif where == "setup":
            await act()

    provider, handle = await kernel.load(db), kernel.plugin(plugin)
    await kernel.settle()
    match where:
        case "handler":
            await kernel.serial(Find())
        case "middleware":
            with pytest.raises(Unloaded):
                await kernel.waterfall(Send(), echo)
        case "task" | "nested task":
            handle.ctx.spawn(act if where == "task" else nested)
            await trio.testing.wait_all_tasks_blocked()
        case "cleanup":
            await handle.reload()
    await kernel.settle()
    assert (handle if whom == "itself" else provider).state is State.REMOVED
    assert (trio.current_time(), errors(kernel)) == (0, [])


async def test_law_15_a_plugin_may_unload_itself_from_its_thread():
    async with open_kernel(timeout=60) as kernel:
        plugin = await kernel.load(db)
        await plugin.ctx.submit_blocking("tool", trio.from_thread.run, plugin.unload).result()
        await kernel.settle()
        assert (plugin.state, errors(kernel)) == (State.REMOVED, [])


async def test_law_15_a_cleanup_may_wait_for_the_kernel_to_settle(kernel):
    def user(ctx: Context, db: Db):
        ctx.defer(kernel.settle)

    provider, _ = await kernel.load(db), await kernel.load(user)
    await provider.unload()
    assert (trio.current_time(), errors(kernel)) == (0, [])


@attrs.frozen
class MayRun(Serial[str], gate="policy"):
    pass


async def policy(ctx: Context):
    await trio.sleep(1)
    ctx.on(MayRun, lambda event: "denied")
    ctx.defer(lambda: trio.sleep(1))


def with_policy(ctx: Context):
    ctx.plugin(policy)


async def test_law_21_a_gated_event_waits_for_a_policy_that_is_starting(kernel):
    kernel.plugin(policy)
    assert await kernel.serial(MayRun()) == "denied"


@pytest.mark.parametrize("after", [0, 0.5, 1.5])
@pytest.mark.parametrize("plugin", [policy, with_policy])
async def test_law_21_a_gated_event_waits_for_a_policy_that_is_reloading(kernel, plugin, after):
    kernel.spawn((await kernel.load(plugin)).reload)
    await trio.sleep(after)
    assert await kernel.serial(MayRun()) == "denied"


@pytest.mark.parametrize("plugin", [policy, with_policy])
async def test_law_21_a_crashed_policy_shuts_the_gate_until_it_is_reloaded_or_removed(kernel, plugin):
    handle = await kernel.load(plugin, name="rules")
    for mend, answer in ((handle.reload, "denied"), (handle.unload, None)):
        handle.ctx.fail(Boom("bad rule"), "task")
        with pytest.raises(NotReady, match=r"rules has failed \(bad rule\)"):
            await kernel.serial(MayRun())
        assert await kernel.serial(Find()) is None
        await mend()
        assert await kernel.serial(MayRun()) == answer


async def test_law_21_a_policy_that_has_lost_a_service_shuts_the_gate(kernel):
    async def rules(ctx: Context, db: Db):
        await policy(ctx)

    provider, _ = await kernel.load(db), await kernel.load(rules)
    await provider.unload()
    with pytest.raises(NotReady, match="rules is waiting"):
        await kernel.serial(MayRun())


async def test_law_21_a_policy_that_reloads_during_the_dispatch_is_not_skipped(kernel):
    await kernel.load(listening(MayRun, lambda event: trio.sleep(10)))
    handle = await kernel.load(policy)
    asking = kernel.submit("ask", kernel.serial, MayRun())
    await trio.sleep(1)
    await handle.reload()
    with pytest.raises(Unloaded):
        await asking.result()


async def test_law_21_a_hold_covers_the_gap_between_two_policies(kernel):
    old = await kernel.load(policy)
    with kernel.hold():
        await old.unload()
        asking = kernel.submit("ask", kernel.serial, MayRun())
        await trio.sleep(1)
        await kernel.load(policy)
    assert await asking.result() == "denied"


@pytest.mark.parametrize("in_a_change", [False, True])
@pytest.mark.parametrize("callers", [1, 3])
async def test_law_21_a_gate_does_not_wait_for_a_reload_that_waits_for_it(kernel, callers, in_a_change):
    refused = []

    def rules(ctx: Context, db: Db):
        ctx.on(MayRun, lambda event: "denied")

    async def last_words(ctx):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True), pytest.raises(NotReady):
                await ctx.serial(MayRun())
            refused.append(ctx.name)

    def caller(ctx: Context, db: Db):
        ctx.spawn(last_words, ctx)

    provider = await kernel.load(db)
    for plugin in [rules, *[caller] * callers]:
        await kernel.load(plugin)
    await trio.sleep(1)
    with kernel.hold(only_lost=True) if in_a_change else contextlib.nullcontext():
        await provider.reload()
    assert (len(refused), trio.current_time(), kernel.errors) == (callers, 1, ())


async def test_law_21_a_setup_that_never_ends_is_named(kernel):
    async def stuck(ctx: Context):
        await trio.sleep_forever()
        await policy(ctx)

    kernel.plugin(stuck)
    with pytest.raises(NotReady, match="after 60 s for stuck"):
        await kernel.serial(MayRun())


async def test_law_21_a_setup_is_refused_at_once_while_a_config_change_waits_for_it(kernel):
    async def eager(ctx: Context):
        await ctx.serial(MayRun())

    with kernel.hold(), pytest.raises(NotReady, match=r"ctx\.spawn"):
        await kernel.load(eager)
    assert trio.current_time() == 0


async def test_an_unrelated_plugin_that_is_down_does_not_shut_the_gate(kernel):
    def waiting(cache: Cache):
        pass

    await kernel.load(waiting)
    (await kernel.load(db)).ctx.fail(Boom(), "task")
    assert await kernel.serial(MayRun()) is None
