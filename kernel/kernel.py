"""The kernel as its host sees it: the root context, open for the length of an `async with`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar, cast

import trio

from snaffle.kernel.context import Context, Failure
from snaffle.kernel.errors import NotReady, SnaffleError
from snaffle.kernel.lifecycle import Lifecycle
from snaffle.kernel.manifest import Key, Manifest, Target, key_name
from snaffle.kernel.plugin import Plugin, State, Wish
from snaffle.kernel.readiness import moving_elsewhere

T = TypeVar("T")


class Kernel(Context):
    """The host can do all that a plugin can. If one of its tasks here raises, `open_kernel` raises that."""

    __slots__ = ()

    @property
    def errors(self) -> Sequence[Failure]:
        """The last hundred exceptions that had no caller to go to."""
        return tuple(self._life.errors)

    def plugins(self) -> list[Plugin]:
        """Return every mounted plugin, parents first."""
        return self._plugin.descendants()

    async def load(
        self, target: Target, config: object = None, *, name: str | None = None, isolate: Iterable[Key] = ()
    ) -> Plugin:
        """Mount a plugin, and return when it is active or is waiting for a service.

        If its setup raises, or this call is cancelled, the plugin is rolled back and removed.
        """
        plugin = Plugin(self._life, self, target, config, name, isolate)
        self._life.attach(plugin)
        try:
            self._life.advance(plugin)
            await plugin._settle()
        except BaseException:
            plugin._wish = Wish.REMOVE
            self._life.advance(plugin)
            raise
        return plugin

    def check(self, target: Target, config: object = None, *, name: str | None = None) -> Manifest:
        """Raise what loading would raise for a malformed plugin or a wrong config, and run nothing."""
        return self._life.prepare(target, config, name)[0]

    def get(self, key: Callable[..., T]) -> T:
        """Like `find`, but raises `NotReady`."""
        if not self._life.registry.visible(key):
            raise NotReady(f"No active plugin provides {key_name(key)}.")
        return cast(T, self.find(key))

    async def settle(self) -> None:
        """Wait until no plugin is starting or stopping, apart from any that the caller is part of."""
        await trio.lowlevel.checkpoint()
        while moving := moving_elsewhere(self._life):
            for plugin in moving:
                if plugin in self._life.moving:
                    await plugin._change()

    @contextmanager
    def hold(self, *, only_lost: bool = False) -> Iterator[None]:
        """Keep gated events waiting across several changes, so that none sees a policy half swapped."""
        token = object()
        self._life.holds[token] = set() if only_lost else None
        try:
            yield
        finally:
            del self._life.holds[token]
            self._life.notify()

    def reorder(self, siblings: Sequence[Plugin]) -> None:
        """Give these plugins' listeners the order that they would have, had they been mounted in this one."""
        for plugin, rank in zip(siblings, sorted(plugin._rank for plugin in siblings), strict=True):
            plugin._rank = rank
        self._listeners.clear()

    def plugin_of(self, task: trio.lowlevel.Task) -> Plugin | None:
        """Return the plugin whose task this is."""
        work = self._life.tasks.get(task)
        return work._ctx._plugin if work else None

    def statistics(self) -> dict[str, int]:
        """Count what the kernel holds. Loading and then unloading a plugin changes none of these."""
        life = self._life
        return {
            "plugins": len(self.plugins()),
            "services": len(life.registry.provisions),
            "needs": sum(map(len, life.registry.watchers.values())),
            "listeners": sum(map(len, life.listeners.by_event.values())),
            "tasks": len(life.tasks),
        }


@asynccontextmanager
async def open_kernel(*, timeout: float = 5.0) -> AsyncIterator[Kernel]:
    """Run a kernel. However the block ends, every plugin is then unloaded, dependents first.

    `timeout` is the seconds that each cleanup may take, and that cancelled tasks get to end in.
    """
    if not trio.lowlevel.in_trio_task():
        raise SnaffleError("This runs on trio. In an asyncio program, import it from snaffle.aio.")
    life = Lifecycle(timeout)
    root = Plugin(life, None, lambda: None, None, "host", ())
    life.kernel = root._ctx = kernel = Kernel(root, ())
    root.state = State.ACTIVE
    trio.lowlevel.spawn_system_task(life.drive, root, name="snaffle kernel", context=root._variables)
    try:
        with life.host_scope:
            yield kernel
    finally:
        root._wish = Wish.REMOVE
        life.advance(root)
        with trio.CancelScope(shield=True):
            while root.state is not State.REMOVED:
                await root._change()
            await trio.lowlevel.checkpoint()  # The driver sees the root gone, and ends.
        if life.host_error:  # Whatever the block raised came of being interrupted.
            raise life.host_error
