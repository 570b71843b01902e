"""Runs trio in a thread beside an asyncio loop, and carries calls across in both directions.

A thread, unlike trio's guest mode, leaves the host its signal handlers, lets several kernels coexist, and
keeps a blocked plugin from stalling the host. Either way across, context variables go along, and a cancelled
caller cancels the other side and waits for its cleanup.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, overload

import outcome
import trio

from snaffle.kernel import SnaffleError, Unloaded

T = TypeVar("T")
P = ParamSpec("P")

_current: trio.lowlevel.RunVar["Bridge"] = trio.lowlevel.RunVar("bridge")


class Bridge:
    """One trio thread, and the asyncio loop that started it."""

    _token: trio.lowlevel.TrioToken

    def __init__(self) -> None:
        if trio.lowlevel.in_trio_task():
            raise SnaffleError("snaffle.aio is for asyncio. In a trio program, import this from snaffle.")
        self._loop = asyncio.get_running_loop()
        self._mail: collections.deque[Callable[[], object]] = collections.deque()
        self._mail_due = False

    def to_host(self, fn: Callable[..., object], *args: object) -> None:
        """From trio, call `fn` on the host's loop, in order. A burst costs one wake-up."""
        self._mail.append(functools.partial(fn, *args))
        if not self._mail_due:
            self._mail_due = True
            with contextlib.suppress(RuntimeError):  # The host's loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._mail_due = False
        for _ in range(len(self._mail)):
            try:
                self._mail.popleft()()
            except Exception as error:
                self._loop.call_exception_handler({"message": "Exception in callback", "exception": error})

    def to_trio(self, fn: Callable[[], object]) -> None:
        """From the host, call `fn`, which must not raise, in the trio thread, if that is still there."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(fn)

    @overload
    async def call(self, fn: Callable[..., Awaitable[T]], *args: object) -> T: ...
    @overload
    async def call(self, fn: Callable[..., Awaitable[T] | T], *args: object) -> T: ...
    async def call(self, fn: Callable[..., Awaitable[T] | T], *args: object) -> T:
        """From the host, run a sync or trio function in the trio thread."""
        ended: asyncio.Future[outcome.Outcome[T]] = self._loop.create_future()
        scope, context = trio.CancelScope(), contextvars.copy_context()
        closed = outcome.Error(Unloaded("The kernel has been closed."))

        async def run() -> None:
            result: outcome.Outcome[T] = closed
            try:
                with scope:
                    value = fn(*args)
                    result = outcome.Value(await value if inspect.isawaitable(value) else value)
            except Exception as error:
                result = outcome.Error(error)
            finally:
                self.to_host(ended.set_result, result)

        def start() -> None:
            try:
                trio.lowlevel.spawn_system_task(run, name=fn, context=context)
            except RuntimeError:  # trio is shutting down.
                self.to_host(ended.set_result, closed)

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            return closed.unwrap()
        return (await see_through(ended, lambda: self.to_trio(scope.cancel))).unwrap()

    @contextlib.asynccontextmanager
    async def hold(self, manager: contextlib.AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Start the trio thread, and keep it inside `manager` for the length of the block."""
        loop, scope = self._loop, trio.CancelScope()
        running, entered, left, joined = (loop.create_future() for _ in range(4))

        async def inside() -> None:
            with scope:
                async with manager as value:
                    self.to_host(entered.set_result, value)
                    await trio.sleep_forever()

        async def main() -> None:
            _current.set(self)
            self._token = trio.lowlevel.current_trio_token()
            self.to_host(running.set_result, None)
            self.to_host(left.set_result, await outcome.acapture(inside))

        def run() -> None:
            trio.run(main)
            self.to_host(joined.set_result, None)

        async def close() -> None:
            await running
            self.to_trio(scope.cancel)
            result = await left
            # A task that the kernel has named as stuck keeps the thread alive, and is not waited for.
            if (await asyncio.wait([joined], timeout=1))[0]:
                thread.join()
            result.unwrap()

        thread = threading.Thread(
            target=contextvars.copy_context().run, args=[run], name="snaffle", daemon=True
        )
        thread.start()
        try:
            await asyncio.wait([entered, left], return_when=asyncio.FIRST_COMPLETED)
            if entered.done():
                yield entered.result()
        finally:
            await see_through(loop.create_task(close()), lambda: None)


async def see_through(future: asyncio.Future[T], cancel: Callable[[], object]) -> T:
    """Await `future`. If the caller is cancelled, call `cancel` and still wait for it to end."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancel()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise


def on_host(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Turn an asyncio function into one that plugins can use as a tool, listener or cleanup.

    Each call runs as a task on the host's loop, so it can use the host's connections.
    """

    @functools.wraps(fn)
    async def from_trio(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            bridge = _current.get()
        except LookupError:
            raise SnaffleError(
                f"{fn.__name__} is marked @on_host: open the harness with snaffle.aio."
            ) from None
        ended, context = trio.Event(), contextvars.copy_context()
        task: asyncio.Task[T]

        async def run() -> T:
            return await fn(*args, **kwargs)

        def start() -> None:
            nonlocal task
            task = asyncio.get_running_loop().create_task(run(), context=context)
            task.add_done_callback(lambda _: bridge.to_trio(ended.set))

        bridge.to_host(start)
        try:
            await ended.wait()
        except BaseException:
            bridge.to_host(lambda: task.cancel())
            with trio.CancelScope(shield=True):
                await ended.wait()
            raise
        if task.cancelled():
            raise SnaffleError(f"The host cancelled {fn.__name__}.")
        return task.result()

    return from_trio
