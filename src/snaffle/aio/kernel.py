"""The kernel, for asyncio hosts."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from snaffle import kernel as core
from snaffle.aio.bridge import Bridge

T = TypeVar("T")


class Plugin:
    """A loaded plugin, as `snaffle.kernel.Plugin`, for asyncio."""

    def __init__(self, bridge: Bridge, plugin: core.Plugin) -> None:
        self._bridge = bridge
        self._plugin = plugin

    @property
    def name(self) -> str:
        """What messages call it."""
        return self._plugin.name

    @property
    def state(self) -> core.State:
        """Where it is in its life."""
        return self._plugin.state

    @property
    def error(self) -> BaseException | None:
        """What made it fail, if it has."""
        return self._plugin.error

    async def ready(self) -> None:
        """Wait until it is active. Raises if it has failed, or waits for a service."""
        await self._bridge.call(self._plugin.ready)

    async def reload(self, *args: Any, **options: Any) -> None:
        """Unload it and set it up again. Takes what `snaffle.kernel.Plugin.reload` takes."""
        await self._bridge.call(partial(self._plugin.reload, *args, **options))

    async def unload(self) -> None:
        """Cancel its tasks and undo its effects."""
        await self._bridge.call(self._plugin.unload)


class Kernel:
    """Plugins stay trio code, in the kernel's own thread. Mark asyncio functions with `on_host`."""

    def __init__(self, bridge: Bridge, kernel: core.Kernel) -> None:
        self._bridge = bridge
        self._kernel = kernel

    @property
    def errors(self) -> Sequence[core.Failure]:
        """The exceptions that had no caller to go to."""
        return self._kernel.errors

    async def load(self, target: core.Target, config: object = None, **options: Any) -> Plugin:
        """Load a plugin. Takes what `snaffle.kernel.Kernel.load` takes."""
        plugin: core.Plugin = await self._bridge.call(partial(self._kernel.load, target, config, **options))
        return Plugin(self._bridge, plugin)

    async def emit(self, event: core.Emit) -> None:
        """Send an event to its listeners."""
        await self._bridge.call(self._kernel.emit, event)

    async def call(self, fn: Callable[[core.Kernel], Awaitable[T] | T]) -> T:
        """Run `fn(kernel)`, sync or trio, in the kernel's thread. This reaches all of the trio API."""
        return await self._bridge.call(fn, self._kernel)


@asynccontextmanager
async def open_kernel(**options: Any) -> AsyncIterator[Kernel]:
    """Takes what `snaffle.open_kernel` takes."""
    bridge = Bridge()
    async with bridge.hold(core.open_kernel(**options)) as kernel:
        yield Kernel(bridge, kernel)
