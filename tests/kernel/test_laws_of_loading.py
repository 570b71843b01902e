"""Laws 1 to 5 and 17: what is set up, and when."""

import contextlib
import contextvars

import attrs
import pytest
import trio

from snaffle.kernel import Context, NotReady, PluginError, State, StateChanged, Unloaded
from tests.kernel.rig import Boom, Cache, Db, Saved, Send, db, echo, listening


async def everything(ctx: Context, db: Db):
    ctx.provide(Cache, Cache())
    ctx.on(Saved, print)
    ctx.spawn(trio.sleep_forever)
    ctx.plugin(listening(Saved, print))
    await ctx.effect(trio.open_nursery())


async def test_law_1_load_then_unload_leaves_every_registry_as_it_was(kernel):
    await kernel.load(db)
    before = kernel.statistics()
    plugin = await kernel.load(everything)
    assert all(count > before[name] for name, count in kernel.statistics().items())
    await plugin.unload()
    assert kernel.statistics() == before


async def test_law_1_a_reload_equals_a_first_load(kernel):
    await kernel.load(db)
    plugin = await kernel.load(everything)
    first = plugin.holdings(), kernel.statistics()
    await plugin.reload()
    assert (plugin.holdings(), kernel.statistics()) == first


async def test_law_1_a_reloaded_listener_keeps_its_place(kernel):
    def adding(letter):
        return listening(Send, lambda event, next: next(Send(event.text + letter)))

    first, _ = await kernel.load(adding("a")), await kernel.load(adding("b"))
    await first.reload()
    assert await kernel.waterfall(Send(), echo) == "ab"


async def test_law_1_a_restart_sees_the_context_variables_of_the_first_load(kernel):
    tenant, seen = contextvars.ContextVar("tenant"), []

    def user(db: Db):
        seen.append(tenant.get())
        tenant.set("the plugin's own")

    tenant.set("first")
    await kernel.load(user)
    tenant.set("second")
    await (await kernel.load(db)).reload()
    assert (seen, tenant.get()) == (["first", "first"], "second")


async def test_law_2_a_service_is_invisible_until_its_providers_setup_ends(kernel):
    began = []

    async def slow(ctx: Context):
        ctx.provide(Db, Db())
        await trio.sleep(2)

    def user(db: Db):
        began.append(trio.current_time())

    kernel.plugin(slow)
    await trio.sleep(1)
    plugin = await kernel.load(user)
    assert (plugin.state, kernel.find(Db)) == (State.WAITING, None)
    await plugin.ready()
    assert began == [2]


async def test_law_2_nothing_starts_on_a_provider_that_has_been_asked_to_go(kernel):
    def user(db: Db):
        raise Boom

    (await kernel.load(db)).undo()
    assert (await kernel.load(user)).state is State.WAITING


async def test_law_3_two_providers_is_an_error_that_names_both(kernel):
    first = await kernel.load(db, name="sqlite")
    with pytest.raises(PluginError, match="sqlite and postgres both provide Db"):
        await kernel.load(db, name="postgres")
    assert kernel.plugins() == [first]


async def test_law_3_isolated_scopes_do_not_see_each_others(kernel):
    got = {}

    def user(ctx: Context, db: Db, cache: Cache):
        got[ctx.name] = db, cache

    def group(ctx: Context):
        ctx.plugin(db)
        ctx.plugin(user, name=f"in {ctx.name}")

    kernel.provide(Cache, shared := Cache())
    for name in ("a", "b"):
        await kernel.load(group, name=name, isolate=[Db])
    outside = await kernel.load(user)
    assert got["in a"][0] is not got["in b"][0]
    assert got["in a"][1] is got["in b"][1] is shared
    assert outside.missing() == [Db]


@attrs.frozen
class Version:
    number: int


async def test_law_4_the_latest_request_wins_also_during_setup(kernel, nursery):
    log = []

    async def plugin(ctx: Context, config: Version):
        log.append(f"start {config.number}")
        ctx.defer(lambda: log.append(f"stop {config.number}"))
        ctx.defer(lambda: trio.sleep(10 / 3))
        await trio.sleep(2)

    handle = kernel.plugin(plugin, Version(1))
    for request in (handle.unload, lambda: handle.reload(config=Version(2))):
        await trio.sleep(1)
        nursery.start_soon(request)
    await trio.sleep(1)
    await handle.reload(config=Version(3))
    assert (log, handle.state) == (["start 1", "stop 1", "start 3"], State.ACTIVE)


async def test_law_4_each_transition_is_announced_in_order(kernel):
    states = []
    kernel.on(StateChanged, lambda event: states.append(event.state))
    await (await kernel.load(db)).unload()
    assert states == ["waiting", "starting", "active", "draining", "stopping", "removed"]


async def test_law_5_replacing_a_service_restarts_its_dependents_and_nothing_else(kernel):
    starts, handles = [], []

    def provider(ctx: Context):
        starts.append("provider")
        handles.append(ctx.provide(Db, Db()))
        ctx.provide(Cache, Cache())

    def db_user(db: Db):
        starts.append(db)

    def cache_user(cache: Cache):
        starts.append("cache user")

    source, _, _ = [await kernel.load(plugin) for plugin in (provider, db_user, cache_user)]
    starts.clear()
    await handles[0].aclose()
    source.ctx.provide(Db, new := Db())
    await kernel.settle()
    assert starts == [new]


async def test_law_5_an_optional_service_restarts_its_user_when_it_comes_and_goes(kernel):
    seen = []

    def user(db: Db | None):
        seen.append(db is not None)

    await kernel.load(user)
    provider = await kernel.load(db)
    await provider.reload()
    await provider.unload()
    assert seen == [False, True, True, False]


async def test_law_5_plugins_that_optionally_use_each_other_come_to_rest(kernel):
    def first(ctx: Context, cache: Cache | None):
        ctx.provide(Db, Db())

    def second(ctx: Context, db: Db | None):
        ctx.provide(Cache, Cache())

    assert all(plugin.active for plugin in [await kernel.load(first), await kernel.load(second)])


def needs_cache(ctx: Context, cache: Cache):
    ctx.provide(Db, Db())


def needs_db(ctx: Context, db: Db):
    ctx.provide(Cache, Cache())


async def test_law_17_readiness_names_the_missing_service(kernel):
    with pytest.raises(NotReady, match="needs_db waits for Db, which no active plugin provides"):
        await (await kernel.load(needs_db)).ready()


async def test_law_17_readiness_names_the_cycle(kernel):
    await kernel.load(needs_cache)
    with pytest.raises(NotReady, match="cycle: needs_db -> needs_cache -> needs_db"):
        await (await kernel.load(needs_db)).ready()


async def test_law_17_readiness_ends_when_the_provider_fails(kernel):
    async def failing(ctx: Context):
        ctx.provide(Db, Db())
        await trio.sleep(3)
        raise Boom("no disk")

    provider = kernel.plugin(failing)
    with pytest.raises(NotReady, match="failing has failed: no disk"):
        await kernel.plugin(needs_db).ready()
    assert trio.current_time() == 3
    with pytest.raises(Boom):
        await provider.ready()


async def test_law_17_a_setup_that_waits_for_its_own_dependent_is_told(kernel):
    async def parent(ctx: Context):
        ctx.provide(Db, Db())
        await ctx.plugin(needs_db).ready()

    with pytest.raises(NotReady, match="parent is waiting in its setup"):
        await kernel.load(parent)


async def test_law_17_readiness_outlasts_a_setup_that_gives_up_a_wait_of_its_own(kernel):
    async def provider(ctx: Context):
        ctx.provide(Db, Db())
        await trio.sleep(1)
        with contextlib.suppress(NotReady):
            await user.ready()

    user, _ = kernel.plugin(needs_db), kernel.plugin(provider)
    await user.ready()
    assert trio.current_time() == 1


async def test_law_17_two_setups_that_wait_for_each_other_are_told(kernel):
    async def waiter(ctx: Context):
        with contextlib.suppress(Unloaded):
            await next(other for other in pair if other.ctx is not ctx).ready()

    pair = [kernel.plugin(waiter), kernel.plugin(waiter)]
    await kernel.settle()
    assert all(isinstance(plugin.error, NotReady) for plugin in pair)


async def test_law_17_readiness_ends_when_the_plugin_is_unloaded(kernel):
    async def endless(ctx: Context):
        await trio.sleep(1)
        plugin.undo()
        await trio.sleep_forever()

    plugin = kernel.plugin(endless)
    with pytest.raises(Unloaded, match="before it was ready"):
        await plugin.ready()
