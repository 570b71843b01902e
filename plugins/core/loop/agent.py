"""A conversation: its turns, one at a time, and what users and plugins send between their steps."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import trio

from snaffle.kernel import Context, Plugin, SnaffleError, ungroup
from snaffle.plugins.core.loop.feed import Feed
from snaffle.plugins.core.loop.inbox import Inbox, content_of
from snaffle.plugins.core.loop.turn import Spine, Turn
from snaffle.services.agents import Agent, Compact, Input, OnEvent, Reply
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent
from snaffle.services.sessions import Session

T = TypeVar("T")


class LoopAgent:
    ctx: Context
    scope: Plugin

    def __init__(
        self, spine: Spine, session: Session, model: str, max_steps: int, parent: Agent | None
    ) -> None:
        self.session = session
        self.workspace = Path(session.header.workspace)
        self.parent = parent
        self.model = model
        self.inbox = Inbox(session)
        self._spine = spine
        self._max_steps = max_steps
        self._queue = trio.StrictFIFOLock()
        self._stops: list[Callable[[], None]] = []
        """One for each piece of work in the queue. The first is running, or is about to."""

    @property
    def id(self) -> str:
        return self.session.id

    @property
    def busy(self) -> bool:
        return bool(self._stops)

    async def run(self, prompt: Input, *, on_event: OnEvent | None = None, key: str | None = None) -> Reply:
        if inspect.iscoroutinefunction(on_event):
            raise SnaffleError("on_event must be a plain def. To await between events, use agent.stream().")
        content, turn = content_of(prompt), Turn(self, self._spine, self.inbox, self._max_steps, on_event)
        return await self._in_order("turn", lambda: turn.run(content, key), turn.stop)

    @asynccontextmanager
    async def stream(
        self, prompt: Input, *, key: str | None = None
    ) -> AsyncIterator[trio.abc.ReceiveChannel[SessionEvent | Chunk]]:
        content, feed = content_of(prompt), Feed()
        turn = Turn(self, self._spine, self.inbox, self._max_steps, feed.put, feed.pace)
        failures: list[Exception] = []

        async def run() -> None:
            try:
                await self._in_order("turn", lambda: turn.run(content, key), turn.stop)
            except Exception as error:
                failures.append(error)  # Raised later, so that the events before it are not lost.
            finally:
                feed.end()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run)
                yield feed
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        if failures:
            raise failures[0]

    def steer(self, message: Input) -> None:
        self.inbox.put(message, "user")

    def inject(self, context: Input, source: str) -> None:
        self.inbox.put(context, source)

    def stop(self) -> None:
        if self._stops:
            self._stops[0]()

    async def compact(self, focus: str = "") -> bool:
        scope = trio.CancelScope()

        async def ask() -> bool:
            with scope:
                if (done := await self.ctx.serial(Compact(self, focus))) is None:
                    raise SnaffleError("No plugin compacts histories. Enable the row `compaction`.")
                return done
            return False

        return await self._in_order("compaction", ask, scope.cancel)

    async def aclose(self) -> None:
        await self.scope.unload()

    async def _in_order(self, label: str, work: Callable[[], Awaitable[T]], stop: Callable[[], None]) -> T:
        self._stops.append(stop)
        try:
            with self.ctx.call(label):
                async with self._queue:
                    return await work()
        finally:
            self._stops.remove(stop)
