"""`SessionStore.follow` for a store that cannot be told of new lines, and so looks for them."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from snaffle.services.store import Lines, NoSession

POLL = 0.1
"""Seconds between two looks."""


async def follow_by_polling(
    read: Callable[[str, int], Awaitable[tuple[object, Lines]]],
    session: str,
    after: int,
    deliver: Callable[[Lines], Awaitable[None]],
) -> NoReturn:
    """Deliver the lines past `after`, and look for more ten times a second.

    `read(session, after)` returns those lines, after a key that differs for a later session with the same id.
    """
    key, lines = await read(session, after)
    first = key
    while key == first:
        if lines:
            after += len(lines)
            await deliver(lines)
        await trio.sleep(POLL)
        key, lines = await read(session, after)
    raise NoSession(f"Session {session} was deleted.")
