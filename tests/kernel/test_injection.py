"""A plugin's parameters say what it is given. These annotations are strings, as in many plugins."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import types
from typing import Optional

import attrs
import pytest
import trio

from snaffle import aio
from snaffle.kernel import (
    ConfigError,
    Context,
    NotReady,
    PluginError,
    Service,
    SnaffleError,
    Unloaded,
    open_kernel,
)
from tests.kernel.rig import Boom, Cache, Db, boom, db

MODULE = """
import attrs
name = "greeter"
@attrs.frozen
class Config:
    greeting: str
def apply(config: Config):
    seen.append(config)
"""


def module(seen):
    made = types.ModuleType("some.module")
    made.seen = seen
    exec(compile(MODULE, "module.py", "exec", dont_inherit=True), vars(made))
    return made


@attrs.frozen
class Config:
    size: int = 1


async def test_each_parameter_gets_what_its_name_or_type_asks_for(kernel):
    got = []

    async def plugin(anything: Context, config: Config, store: Db, *, cache: Cache | None):
        got.extend([anything, config, store, cache])

    await kernel.load(db)
    handle = await kernel.load(plugin, {"size": 3})
    assert got == [handle.ctx, Config(3), kernel.get(Db), None]


async def test_names_in_quotes_are_resolved_at_any_depth(kernel):
    def plugin(first: "Db", second: Optional["Cache"]):  # noqa: UP037, UP045
        pass

    needs = (await kernel.load(plugin)).needs
    assert [(need.key, need.optional) for need in needs] == [(Db, False), (Cache, True)]


async def test_a_partial_keeps_its_own_arguments_and_its_functions_name(kernel):
    def sized(ctx: Context, size: int):
        assert size == 3

    plugin = await kernel.load(functools.partial(sized, size=3))
    assert (plugin.name, plugin.active) == ("sized", True)


async def test_a_module_is_a_plugin_and_new_code_gets_the_config_as_its_own_class(kernel):
    seen = []
    plugin = await kernel.load(module(seen), {"greeting": "Hi"})
    await plugin.reload(second := module(seen))
    assert (plugin.name, seen[1]) == ("greeter", second.Config("Hi"))


async def test_law_18_a_reload_is_checked_before_anything_is_unloaded(kernel):
    plugin = await kernel.load(module([]), {"greeting": "Hi"})
    ctx = plugin.ctx
    with pytest.raises(ConfigError, match="greting"):
        await plugin.reload(config={"greting": "Hi"})
    assert (plugin.ctx, plugin.active) == (ctx, True)


def untyped(ctx): ...
def starred(*services: Db): ...
def either(service: Db | Cache): ...
def unknown(service: Missing): ...  # noqa: F821
def yielding():
    yield


@pytest.mark.parametrize(
    "target, says",
    [
        (untyped, 'untyped: .*"ctx" has no type'),
        (starred, "starred: .* takes a keyword"),
        (either, "either: .* one service"),
        (unknown, "unknown: .*Missing"),
        (yielding, "yielding: apply cannot yield"),
        (types, "types.py is not a plugin"),
    ],
)
async def test_a_malformed_plugin_is_refused_by_name(kernel, target, says):
    with pytest.raises(PluginError, match=says):
        await kernel.load(target)
    assert kernel.plugins() == []


async def test_calling_what_should_be_passed_is_explained(kernel):
    with pytest.raises(PluginError, match=r"not ctx\.spawn\(fn\(\*args\)\)"):
        kernel.spawn(trio.sleep(1))
    with pytest.raises(PluginError, match=r"not ctx\.defer\(fn\(\)\)"):
        kernel.defer(None)
    with pytest.raises(PluginError, match="takes a context manager"):
        await kernel.effect(Db())


class Routes(Service):
    def __init__(self, ctx):
        super().__init__(ctx)
        self.paths, self.added = {}, 0

    def add(self, path):
        handle = self.owner.register(lambda: self.paths.pop(path), "route", path)
        self.paths[path] = self.owner.name
        self.added += 1
        return handle


def router(ctx: Context):
    ctx.provide(Routes, Routes(ctx))


async def test_an_entry_belongs_to_the_plugin_that_was_handed_the_service_whichever_task_adds_it(kernel):
    views = {}

    def user(ctx: Context, routes: Routes):
        views[ctx.name] = routes

    await kernel.load(router)
    first, _ = await kernel.load(user, name="a"), await kernel.load(user, name="b")
    views["a"].add("/a")
    views["b"].add("/b")
    routes = kernel.get(Routes)
    assert (routes.paths, routes.added, first.holdings()) == ({"/a": "a", "/b": "b"}, 2, [("route", "/a")])
    await first.unload()
    with pytest.raises(Unloaded):
        views["a"].add("/late")
    assert routes.paths == {"/b": "b"}


def test_a_service_with_slots_is_refused_as_its_views_could_not_share_them():
    with pytest.raises(PluginError, match="cannot have slots"):
        type("Slotted", (Service,), {"__slots__": ("count",)})


async def test_a_submitted_task_gives_its_outcome_to_every_waiter_and_does_not_fail_the_plugin(kernel):
    async def run(fn):
        return fn()

    plugin = await kernel.load(db)
    good, bad = plugin.ctx.submit("good", run, int), plugin.ctx.submit("bad", run, boom)
    for _ in range(2):
        assert await good.result() == 0
        with pytest.raises(Boom):
            await bad.result()
    assert plugin.active


def returns_cleanup():
    return lambda: None


async def returns_cleanup_later():
    return functools.partial(print)


def forgets_await(ctx: Context):
    ctx.effect(contextlib.nullcontext())


async def forgets_one_await(ctx: Context):
    ctx.effect(contextlib.nullcontext())
    await ctx.effect(contextlib.nullcontext())


def names_its_service(ctx: Context):
    ctx.provide("db", Db())


async def sleeps_on_asyncio():
    await asyncio.sleep(1)


@pytest.mark.parametrize(
    "target, says",
    [
        (returns_cleanup, r"returned a function.*ctx\.defer"),
        (returns_cleanup_later, r"returned a function.*ctx\.defer"),
        (forgets_await, "does nothing until it is awaited"),
        (forgets_one_await, "does nothing until it is awaited"),
        (names_its_service, "key is its class"),
        (sleeps_on_asyncio, 'runtime = "asyncio"'),
        ("./greet.py", "goes in a patch's row"),
    ],
)
async def test_a_setup_that_would_not_do_what_it_seems_to_fails_and_says_why(kernel, target, says):
    with pytest.raises(Exception, match=says):
        await kernel.load(target)
    assert kernel.plugins() == []


async def test_a_config_under_another_name_is_explained(kernel):
    def plugin(cfg: Config): ...

    with pytest.raises(NotReady, match='unless it is called "config"'):
        await (await kernel.load(plugin)).ready()


class Undecorated:
    greeting: str = "Hi"


async def test_a_config_class_without_a_decorator_is_explained(kernel):
    def plugin(config: Undecorated): ...

    with pytest.raises(ConfigError, match="Undecorated needs @attrs"):
        await kernel.load(plugin)


@pytest.mark.parametrize(
    "run, opener, says", [(asyncio.run, open_kernel, "snaffle.aio"), (None, aio.open_kernel, "trio program")]
)
def test_the_front_door_of_the_other_event_loop_points_to_the_right_one(run, opener, says):
    async def main():
        async with opener():
            pass

    with pytest.raises(SnaffleError, match=says):
        run(main()) if run else trio.run(main)
