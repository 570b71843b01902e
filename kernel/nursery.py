"""A trio nursery that outlives the call that asked for it, and opens when it is first needed.

Leaving `async with trio.open_nursery()` cancels all children at once and waits for them without end, while
plugins must stop in order and by a deadline. So each plugin's nursery is shielded, and is held open by a
system task that catches whatever comes out of it.
"""

import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from snaffle.kernel.errors import PluginError

Job = Callable[[], Awaitable[None]]


class PluginNursery:
    """Holds one nursery open until `close`.

    `on_cancel` is called if the nursery is cancelled before that, as it is when a child raises. `on_end` is
    called with what the nursery raised, if anything, once every child has ended.
    """

    def __init__(
        self, name: str, on_cancel: Callable[[], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        self.nursery: trio.Nursery | None = None
        self._queued: list[tuple[contextvars.Context, Job, str]] = []
        self._closed = trio.Event()
        self.holder = trio.lowlevel.spawn_system_task(self._hold, on_cancel, on_end, name=f"{name}: nursery")

    def start_soon(self, job: Job, name: str) -> None:
        """Start a child, with a copy of the caller's context variables."""
        if self.nursery:
            trio.Nursery.start_soon(self.nursery, job, name=name)  # A job catches its own exceptions.
        else:
            self._queued.append((contextvars.copy_context(), job, name))

    def hand_out(self) -> trio.Nursery:
        """Return the open nursery, for the plugin to start children in that the kernel does not wrap."""
        assert self.nursery
        for method in (trio.Nursery.start_soon, trio.Nursery.start):
            bound = functools.partial(method, self.nursery)
            setattr(self.nursery, method.__name__, functools.partial(_start_guarded, bound))
        return self.nursery

    def children(self) -> frozenset[trio.lowlevel.Task]:
        """Return the tasks that are running in the nursery."""
        return self.nursery.child_tasks if self.nursery else frozenset()

    def close(self) -> None:
        """Cancel the nursery, and let it end."""
        self._closed.set()
        if self.nursery:
            self.nursery.cancel_scope.cancel()

    def _start_queued(self) -> None:
        for variables, job, name in self._queued:
            variables.run(self.start_soon, job, name)
        self._queued.clear()

    async def _hold(
        self, on_cancel: Callable[[], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        error = None
        try:
            async with trio.open_nursery() as self.nursery:
                self.nursery.cancel_scope.shield = True
                self._start_queued()
                if self._closed.is_set():  # It was closed before it could open.
                    self.close()
                try:
                    await self._closed.wait()
                except trio.Cancelled:
                    if not self._closed.is_set():
                        on_cancel()
                        with trio.CancelScope(shield=True):  # Its plugin's dependents may still start tasks.
                            await self._closed.wait()
                    raise
        except BaseException as raised:
            error = raised
        for guarded in ("start_soon", "start"):  # They refer back to it.
            vars(self.nursery).pop(guarded, None)
        on_end(error)


def _start_guarded(start: Callable[..., Any], async_fn: Any, *args: object, name: object = None) -> Any:
    """Start a child whose exception has a `repr`. trio asks for that, and ends the whole run if it raises."""

    def guarded(*args: object, **keywords: object) -> Any:
        pending = async_fn(*args, **keywords)
        return _with_printable_error(pending) if inspect.isawaitable(pending) else pending

    # What is no async function is left for trio to refuse.
    return start(guarded if callable(async_fn) else async_fn, *args, name=async_fn if name is None else name)


async def _with_printable_error(pending: Awaitable[object]) -> None:
    try:
        await pending
    except BaseException as error:
        try:
            repr(error)
        except BaseException:
            raise PluginError(f"A task raised {type(error).__name__}, whose repr() fails.") from error
        raise
