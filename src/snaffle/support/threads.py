"""Worker threads for Snaffle's own work, which must never queue behind its users'."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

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
