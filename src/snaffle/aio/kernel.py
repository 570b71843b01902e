"""The kernel, for asyncio hosts."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from snaffle import kernel as core
from snaffle.aio.bridge import open_in_trio
from snaffle.kernel.runtimes.crossing import Proxy
from snaffle.kernel.runtimes.hosting import ContextProxy

T = TypeVar("T")
P = ParamSpec("P")

if TYPE_CHECKING:

    class _Kernel(Proxy, core.Kernel): ...  # type: ignore[misc]
else:
    _Kernel = ContextProxy


class Kernel(_Kernel):
    """All of `snaffle.Kernel`, for asyncio. The listeners, tasks and effects that you add run on your loop.

    async with open_kernel() as kernel:
        plugin = await kernel.load(index)
        await kernel.emit(Saved("Notes"))
    """

    async def emit(self, event: core.Emit) -> None:  # type: ignore[override]
        """Send an event to its listeners, and wait until they have had it."""
        await self.proxy_by.run(self.proxy_of.emit, self.proxy_by.back.carry(event))

    async def call(self, fn: Callable[[core.Kernel], Awaitable[T] | T]) -> T:  # type: ignore[override]
        """Run `fn(kernel)`, sync or trio, in the kernel's thread."""
        return await self.proxy_by.run(fn, self.proxy_of)


def _for_asyncio(
    opener: Callable[P, AbstractAsyncContextManager[core.Kernel]],
) -> Callable[P, AbstractAsyncContextManager[Kernel]]:
    @asynccontextmanager
    async def open_kernel(*args: P.args, **options: P.kwargs) -> AsyncIterator[Kernel]:
        manager = opener(*args, **options)
        async with open_in_trio(lambda _: manager) as (kernel, crossing):
            yield Kernel(kernel, crossing)

    return wraps(opener, assigned=["__doc__"])(open_kernel)


open_kernel = _for_asyncio(core.open_kernel)
