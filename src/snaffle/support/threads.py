"""Worker threads for Snaffle's own work, which must never queue behind its users'."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import outcome
import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _NoLimit:
    """Stands in for a `trio.CapacityLimiter`, which would cost a trip round the event loop."""

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        pass

    def release_on_behalf_of(self, borrower: object) -> None:
        pass


_NO_LIMIT: Any = _NoLimit()


async def in_thread(fn: Callable[[*Args], T], *args: *Args, abandon_on_cancel: bool = False) -> T:
    """Like `trio.to_thread.run_sync`, but start at once, even if plugins hold all of trio's 40 threads."""
    return await trio.to_thread.run_sync(fn, *args, abandon_on_cancel=abandon_on_cancel, limiter=_NO_LIMIT)


@trio.lowlevel.enable_ki_protection  # Or the thread could wake a task that Ctrl-C has sent elsewhere.
async def in_bare_thread(fn: Callable[[], T]) -> T:
    """Like `in_thread`, for a system call on the path of every step. It cannot be cancelled.

    The thread gets no name, no context variables and no way back into trio. So it needs the interpreter's
    lock less often, and each time that it does, a busy event loop has to stop.
    """
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()

    def deliver(result: outcome.Outcome[T]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(trio.lowlevel.reschedule, task, result)

    trio.lowlevel.start_thread_soon(fn, deliver)
    value: T = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    return value
