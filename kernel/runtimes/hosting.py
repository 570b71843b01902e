"""Runs a plugin on asyncio. The kernel sees an ordinary plugin, whose functions all cross to the loop."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Generator, Mapping
from typing import Any, cast

import trio
from typing_extensions import is_protocol

from snaffle.kernel.context import Context, Kernel
from snaffle.kernel.errors import PluginError, Unloaded, name_of
from snaffle.kernel.manifest import Manifest
from snaffle.kernel.runtimes.crossing import Crossing, Held, Proxy, carried
from snaffle.kernel.runtimes.loop import TaskTracker, cancel_all, to_loop
from snaffle.kernel.runtimes.sides import Job


async def run_on_asyncio(
    ctx: Context, apply: Callable[..., object], manifest: Manifest, arguments: Mapping[str, object]
) -> object:
    """Set a plugin up on the loop, and arrange that no asyncio task of its outlives it."""
    if manifest.nurseries:
        raise PluginError(f"{ctx.name}: an asyncio plugin cannot take a trio.Nursery. Use ctx.spawn().")
    shared = to_loop()
    tasks = _Tasks(ctx, shared)
    ctx.defer(tasks.end_the_rest)  # The first cleanup to be added is the last to run.
    tasks.watch()
    to_kernel = PluginCrossing(shared, tasks).back
    given = {name: to_kernel.carry(value) for name, value in arguments.items() if name != "config"}
    for need in manifest.needs:
        if is_protocol(cast(type, need.key)) and (service := arguments[need.parameter]) is not None:
            given[need.parameter] = to_kernel.lend(service)

    def set_up() -> object:
        tasks.untrack = TaskTracker.install()
        return apply(**{**arguments, **given})

    return await to_kernel.back.run(set_up)


class _Tasks:
    """The tasks that a plugin's code makes with `asyncio.create_task`, itself or through a library."""

    def __init__(self, ctx: Context, shared: Crossing) -> None:
        self._ctx, self._shared = ctx, shared
        self.own: dict[Any, None] = {}
        self.of_effects: dict[Any, None] = {}
        """An effect may need its tasks in order to close, so these are cancelled only after the cleanups."""
        self.untrack: Job = lambda: None

    def watch(self) -> None:
        """Stand for the plugin's own tasks in the kernel, which ends those before any cleanup (law 12)."""

        async def end_with_the_plugin() -> None:
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.lowlevel.checkpoint()  # The tasks that the kernel runs are cancelled first.
                    names = [f"task {name_of(task.get_coro())}" for task in list(self.own)]
                    watcher.label = ", ".join(names) or watcher.label
                    trio.lowlevel.current_task().name = f"{self._ctx.name}: {watcher.label}"
                    await self._shared.run(cancel_all, self.own)

        watcher = self._ctx.submit("asyncio tasks", end_with_the_plugin)

    async def end_the_rest(self) -> None:
        """End what effects and cleanups have left running."""

        async def end() -> None:
            try:
                await cancel_all(self.of_effects)
                await cancel_all(self.own)
            finally:
                self.untrack()

        await self._shared.run(end)


class PluginCrossing(Crossing):
    """The way to one plugin's asyncio code."""

    def __init__(self, shared: Crossing, tasks: _Tasks) -> None:
        super().__init__(shared.home, shared.away, tasks.own)
        self.for_effects = Crossing(shared.home, shared.away, tasks.of_effects)


class ContextProxy(Proxy):
    """A `Context` for asyncio code. These are the methods that need more than their arguments carried."""

    def provide(self, key: Any, value: object) -> Any:
        """Provide a service whose methods run on the loop, whoever calls them."""
        back = self.proxy_by.back
        service = back.lend(value) if is_protocol(key) else back.carry(value)
        return self._register(self.proxy_of.provide, key, service)

    def spawn(self, async_fn: Any, *args: object) -> Any:
        """Start an asyncio task. If it raises, the plugin fails."""
        return self._register(self.proxy_of.spawn, self._as_task(async_fn, args))

    def submit(self, label: str, async_fn: Any, *args: object) -> Any:
        """Start an asyncio task whose value or exception goes to `await task.result()`."""
        return self._register(self.proxy_of.submit, label, self._as_task(async_fn, args))

    def effect(self, manager: Any) -> Any:
        """Enter a context manager on the loop, and leave it there on unload."""
        ctx, back = self.proxy_of, self.proxy_by.back
        if isinstance(manager, Proxy) or not (
            hasattr(manager, "__aenter__") or hasattr(manager, "__enter__")
        ):
            return self._register(ctx.effect, manager.proxy_of if isinstance(manager, Proxy) else manager)
        named = getattr(manager, "func", type(manager))
        crossing = back.for_effects if isinstance(back, PluginCrossing) else back
        held = Held(crossing, lambda: manager, lambda error: ctx.fail(error, f"effect {name_of(named)}"))
        vars(held)["func"] = named  # The kernel names the effect after this.
        return _Effect(self.proxy_by.call(ctx.effect, held), self.proxy_by, held)

    def call(self, label: str) -> Any:
        """Mark a call into this plugin. Unloading cancels the block, which then raises `Unloaded`."""
        return _Visit(self.proxy_of, self.proxy_by, label)

    def _register(self, method: Callable[..., object], *args: object) -> Any:
        return self.proxy_by.carry(self.proxy_by.call(method, *args))

    def _as_task(self, async_fn: Any, args: tuple[object, ...]) -> object:
        if inspect.iscoroutine(async_fn):
            return async_fn  # The kernel says what is wrong with that.
        back = self.proxy_by.back

        async def task() -> object:
            return back.carry(await back.run(async_fn, *args))

        task.__qualname__ = name_of(async_fn)
        return task


@carried.register(Context)
@carried.register(Kernel)
def _carry_context(ctx: Context, crossing: Crossing) -> Any:
    return crossing.lend(ctx, ContextProxy)


class _Effect(Proxy):
    """An `Effect` that passes on the context variables which its manager sets, as one on trio does."""

    def __init__(self, effect: object, to_kernel: Crossing, manager: Held) -> None:
        super().__init__(effect, to_kernel)
        vars(self)["manager"] = manager

    def __await__(self) -> Generator[Any, None, Any]:
        value = yield from self.proxy_by.finish(self.proxy_of).__await__()
        for variable, setting in vars(self)["manager"].variables.items():
            variable.set(setting)
        return value


class _Visit:
    """A `with` block that an asyncio task spends inside a plugin. A trio task stands for it in the kernel."""

    def __init__(self, ctx: Context, to_kernel: Crossing, label: str) -> None:
        self._ctx, self._to_kernel, self._label = ctx, to_kernel, label
        self._left, self._task, self._interrupted = trio.Event(), asyncio.current_task(), False

    def __enter__(self) -> None:
        loop = self._to_kernel.away
        wait = functools.partial(
            self._to_kernel.home.see_through, self._left, lambda: loop.notify(self._stop)
        )
        self._to_kernel.call(self._ctx.submit, self._label, wait)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        task, self._task = self._task, None
        self._to_kernel.home.notify(self._left.set)
        if task and self._interrupted and not task.uncancel() and kind is asyncio.CancelledError:
            raise Unloaded(f"{self._ctx.name} was unloaded during its {self._label}.") from None

    def _stop(self) -> None:
        if self._task:
            self._interrupted = self._task.cancel()
