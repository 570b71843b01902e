"""A trio nursery that outlives the call that asked for it, and opens when it is first needed.

Leaving `async with trio.open_nursery()` cancels all children at once and waits for them without end, while
plugins must stop in order and by a deadline. So each plugin's nursery is shielded, and is held open by a
system task that catches whatever comes out of it.
"""

import contextvars
from collections.abc import Awaitable, Callable

import trio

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
            self.nursery.start_soon(job, name=name)
        else:
            self._queued.append((contextvars.copy_context(), job, name))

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
                try:
                    await self._closed.wait()
                except trio.Cancelled:
                    if not self._closed.is_set():
                        on_cancel()
                        with trio.CancelScope(shield=True):  # Its plugin's dependents may still start tasks.
                            await self._closed.wait()
                    raise
                self.nursery.cancel_scope.cancel()
        except BaseException as raised:
            error = raised
        on_end(error)
