"""Runs trio in a thread beside the host's asyncio loop.

A thread, unlike trio's guest mode, leaves the host its signal handlers, lets several kernels coexist, and
keeps a blocked plugin from stalling the host.
"""

import asyncio
import contextvars
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, TypeVar

import trio

from snaffle.kernel import Event, SnaffleError
from snaffle.kernel.runtimes.crossing import Crossing, Held
from snaffle.kernel.runtimes.loop import LoopSide, to_loop
from snaffle.kernel.runtimes.sides import Courier, Runtimes, TrioSide, using_runtimes
from snaffle.services.tools import Call, run_at_home

T = TypeVar("T")
P = ParamSpec("P")


@asynccontextmanager
async def open_in_trio(
    make: Callable[[Crossing], AbstractAsyncContextManager[T]],
) -> AsyncIterator[tuple[T, Crossing]]:
    """Start a trio thread, and keep it inside a context manager for the length of the block.

    `make` gets the way to the host's loop. This yields the manager's value, and the way to the thread.
    """
    if trio.lowlevel.in_trio_task():
        raise SnaffleError("snaffle.aio is for asyncio. In a trio program, import this from snaffle.")
    host = LoopSide(asyncio.get_running_loop(), threading.get_ident())
    running, ended, closing = asyncio.Event(), asyncio.Event(), trio.Event()
    to_host: Crossing

    async def main() -> None:
        nonlocal to_host
        Runtimes.current().to_loop = to_host = Crossing(host, TrioSide())
        host.notify(running.set)
        await closing.wait()

    def run() -> None:
        trio.run(main, instruments=[Courier(host)])
        host.notify(ended.set)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name="snaffle", daemon=True)
    thread.start()
    try:
        await host.see_through(running, lambda: None)
        async with Held(to_host.back, lambda: make(to_host)) as value:
            yield to_host.carry(value), to_host.back
    finally:
        to_host.away.notify(closing.set)
        # A task that the kernel has named as stuck keeps the thread alive, and is not waited for.
        patience = host.loop.call_later(1, ended.set)
        try:
            await host.see_through(ended, lambda: None)
        finally:
            patience.cancel()
            if host.loop.time() < patience.when():
                thread.join(1)


def on_host(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Turn one asyncio function into one that trio plugins can use as a tool, listener or cleanup.

        @tool
        @on_host
        async def stock(item: str) -> int:
            return await pool.fetchval("select count from stock where item = $1", item)

    Each call is a task on the host's loop or, if the host has none, on the loop of the asyncio plugins.
    """

    @functools.wraps(fn)
    async def anywhere(*args: P.args, **kwargs: P.kwargs) -> T:
        if not trio.lowlevel.in_trio_task():
            return await fn(*args, **kwargs)
        async with using_runtimes():
            crossing = to_loop()

            def carry(value: Any) -> Any:
                return crossing.back.carry(value) if _lives_on_trio(value) else value

            named = {name: carry(value) for name, value in kwargs.items()}
            result: T = await run_at_home(crossing, functools.partial(fn, *map(carry, args), **named))
            return result

    return anywhere


def _lives_on_trio(value: object) -> bool:
    """Know what the kernel and its services hand to a function. Any other argument may well be the host's."""
    source = value.func if isinstance(value, functools.partial) else value
    module = str(getattr(source, "__module__", ""))
    return isinstance(value, Event | Call) or module.startswith(("snaffle.kernel.", "snaffle.plugins."))
