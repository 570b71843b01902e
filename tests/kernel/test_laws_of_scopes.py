"""Laws 22 and 23, what belongs to a plugin, and which setups a gate waits for."""

import contextlib
import contextvars
import sqlite3
import sys
from typing import Protocol

import attrs
import pytest
import trio

from snaffle.kernel import Context, PluginError, Serial, Service, State, Stuck, open_kernel
from tests.kernel.rig import Boom, Db, Saved, errors, shielded


async def test_law_22_the_nursery_parameter_is_the_one_that_spawn_uses_and_unloading_cancels(kernel):
    async def serve(task_status):
        task_status.started()
        await trio.sleep_forever()

    async def plugin(ctx: Context, nursery: trio.Nursery):
        nurseries.append(nursery)
        ctx.spawn(trio.sleep_forever)
        await nursery.start(serve)

    nurseries = []
    handle = await kernel.load(plugin)
    assert [kernel.plugin_of(task) for task in nurseries[0].child_tasks] == [handle, handle]
    await handle.unload()
    assert (nurseries[0].cancel_scope.cancel_called, nurseries[0].child_tasks) == (True, frozenset())


class Unprintable:
    def __repr__(self):
        raise Boom


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
@pytest.mark.parametrize("how", ["spawn", "start_soon", "start"])
async def test_law_22_whatever_a_task_raises_fails_its_plugin_and_not_the_host(kernel, how, kind):
    error = kind("failed", Unprintable())

    async def crash(task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        await trio.sleep(1)
        raise error

    async def plugin(ctx: Context, nursery: trio.Nursery):
        if how == "start":
            await nursery.start(crash)
        else:
            (ctx.spawn if how == "spawn" else nursery.start_soon)(crash)

    handle = await kernel.load(plugin)
    await trio.sleep(2)
    assert (handle.state, len(kernel.errors)) == (State.FAILED, 1)
    assert error in (handle.error, handle.error.__cause__)


async def test_law_22_a_child_of_the_nursery_that_will_not_end_is_named(kernel):
    def plugin(nursery: trio.Nursery):
        nursery.start_soon(shielded, 60)

    with pytest.raises(Stuck, match="shielded"):
        await (await kernel.load(plugin)).unload()


@pytest.mark.parametrize("ending, rows", [("unload", 1), ("setup", 0), ("task", 0), ("cancel", 0)])
async def test_law_23_a_transaction_commits_only_if_all_went_well(kernel, ending, rows):
    async def crash():
        raise Boom

    async def migrate(ctx: Context):
        await ctx.effect(db)
        db.execute("insert into t values (1)")
        if ending == "task":
            ctx.spawn(crash)
        elif ending != "unload":
            await (crash() if ending == "setup" else trio.sleep_forever())

    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table t(x)")
        handle = kernel.plugin(migrate)
        await trio.sleep(1)
        await handle.unload()
        assert (db.in_transaction, len(db.execute("select * from t").fetchall())) == (False, rows)
    assert errors(kernel) == [("migrate", Boom)] * (ending in ("setup", "task"))


async def test_law_23_an_effect_is_left_in_the_task_and_context_that_entered_it(kernel):
    variable = contextvars.ContextVar("variable")

    @contextlib.contextmanager
    def bound():
        token = variable.set(1)
        with trio.CancelScope():
            yield
        variable.reset(token)

    async def plugin(ctx: Context):
        await ctx.effect(bound())
        assert variable.get() == 1

    await (await kernel.load(plugin)).unload()
    assert errors(kernel) == []


class Store(Protocol):
    path: str

    def read(self): ...


async def test_provide_names_the_plugin_and_what_its_value_lacks(kernel):
    def mine(ctx: Context):
        ctx.provide(Store, 42)

    with pytest.raises(PluginError, match=r"mine: the int .* Store lacks path, read\(\)"):
        await kernel.load(mine)


@attrs.frozen
class MayRun(Serial[str], gate="policy"):
    pass


class Rules(Service):
    gate_methods = ("deny",)

    def add(self):
        self.owner.on(Saved, print)

    def deny(self):
        self.owner.on(MayRun, lambda event: "denied")


async def test_law_1_what_a_plugin_registers_through_a_lookup_goes_with_it(kernel):
    def plugin(ctx: Context):
        ctx.find(Rules).add()
        ctx.kernel.get(Rules).add()
        ctx.kernel.on(Saved, print)

    kernel.provide(Rules, Rules(kernel))
    handle = await kernel.load(plugin)
    assert len(handle.holdings()) == 3
    await handle.unload()
    assert not kernel.listening(Saved)


async def harmless(ctx: Context, rules: Rules):
    await trio.sleep(9)
    ctx.on(Saved, lambda event: ctx.name)
    ctx.provide(Db, Db())
    rules.add()


async def by_service(rules: Rules):
    await trio.sleep(9)
    rules.deny()


async def by_closure(ctx: Context):
    await trio.sleep(9)
    (lambda: ctx.on(MayRun, lambda event: "denied"))()


async def by_helper(ctx: Context):
    await by_closure(ctx)


@pytest.mark.parametrize("plugin", [lambda: trio.sleep(9), harmless, by_service, by_closure, by_helper])
async def test_law_21_a_gate_waits_for_a_slow_setup_only_if_it_may_be_a_policy(kernel, plugin):
    kernel.provide(Rules, Rules(kernel))
    kernel.plugin(plugin)
    expected = ("denied", 9) if plugin.__name__.startswith("by_") else (None, 0)
    assert (await kernel.serial(MayRun()), trio.current_time()) == expected


SETUPS = {
    "ctx.on(events.Saved, print)": False,
    "ctx.on(\n        Saved,\n        print,\n    )": False,
    "ctx.provide(Db, Db()); ctx.defer(rules.add)": False,
    "[ctx.on(Saved, print) for _ in 'ab']": False,
    "ctx.on(events.MayRun, deny)": True,
    "event = MayRun; ctx.on(event, deny)": True,
    "ctx.on(Saved and MayRun, deny)": True,
    "ctx.on(Saved if not ctx.name else MayRun, deny)": True,
    "ctx.on(listener=deny, event=MayRun)": True,
    "[ctx.on(event, deny) for event in [MayRun]]": True,
    "on = ctx.on; on(MayRun, deny)": True,
    "other = ctx; other.on(MayRun, deny)": True,
    "getattr(ctx, 'on')(MayRun, deny)": True,
    "locals()['ctx'].on(MayRun, deny)": True,
    "ctx.kernel.on(MayRun, deny)": True,
    "ctx.find(Rules).deny()": True,
    "rules.owner.on(MayRun, deny)": True,
    "rules.ctx.on(MayRun, deny)": True,
    "type(rules).deny(rules)": True,
    "class Inner:\n        ctx.on(MayRun, deny)": True,
    "ctx.provide(Box[int], Box())": True,
    "ctx.provide(value=Box(), key=Box[int])": True,
}


@pytest.mark.parametrize("line", SETUPS)
async def test_law_21_no_way_of_writing_a_policy_goes_unforeseen(kernel, line):
    class Box(list):
        pass

    def policy(box: Box[int], rules: Rules):
        rules.deny()

    names = globals() | {"events": sys.modules[__name__], "Box": Box, "deny": lambda event: "denied"}
    exec(f"async def apply(ctx: Context, rules: Rules):\n    await trio.sleep(9)\n    {line}", names)
    kernel.provide(Rules, Rules(kernel))
    kernel.plugin(policy)
    kernel.plugin(names["apply"])
    expected = ("denied", 9) if SETUPS[line] else (None, 0)
    assert (await kernel.serial(MayRun()), trio.current_time()) == expected


async def test_a_setup_can_say_that_it_is_no_policy(kernel):
    async def slow(ctx: Context):
        await harmless(ctx, Rules(ctx))

    slow.keeps_no_gate = True
    kernel.plugin(slow)
    assert (await kernel.serial(MayRun()), trio.current_time()) == (None, 0)


async def test_law_21_a_gate_waits_for_the_slow_provider_of_a_new_policy(kernel):
    def policy(db: Db, rules: Rules):
        rules.deny()

    kernel.provide(Rules, Rules(kernel))
    kernel.plugin(policy)
    kernel.plugin(harmless)
    assert await kernel.serial(MayRun()) == "denied"


async def test_a_runner_takes_over_how_a_plugin_is_run():
    log = []

    async def runner(setup):
        setup.ctx.defer(lambda: log.append(f"after {setup.manifest.name}"))
        setup.run()

    def plugin(config: dict[str, int]):
        log.append(config)

    async with open_kernel(runner=runner) as kernel:
        await kernel.load(plugin, {"n": 1})
    assert log == [{"n": 1}, "after plugin"]
