"""An agent and its streams, for asyncio hosts."""

import asyncio
import inspect
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from typing_extensions import TypeForm

from snaffle.kernel import Unloaded
from snaffle.kernel.runtimes.crossing import Crossing, Errand, Held, Proxy
from snaffle.services import agents
from snaffle.services.agents import Input, OnEvent, Reply, RunOptions, T, T_co
from snaffle.services.approval import Answers
from snaffle.services.log import UserQueued
from snaffle.services.roles import check_type
from snaffle.services.streams import OpeningStream, StreamEvent, ToolProgress

if TYPE_CHECKING:

    class _Agent(Proxy, agents.Agent): ...
else:
    _Agent = Proxy

GATHER = 0.02
"""Seconds for which events are gathered while they come quickly, as a wake-up costs more than an event."""


class TurnStream(Generic[T_co]):
    """A turn's events, as `snaffle.services.agents.TurnStream` has them. Read them with `async for`.

    It takes them straight from the turn's queue, so a batch costs one wake-up of the loop and none of trio.
    """

    def __init__(
        self, source: agents.TurnStream[T_co], crossing: Crossing, finish: Callable[[], Awaitable[None]]
    ) -> None:
        self._source, self._crossing, self._finish = source, crossing, finish
        self._batch: deque[StreamEvent] = deque()
        self._more = asyncio.Event()
        self._last_batch = -math.inf
        self._gathering = False

    @property
    def reply(self) -> Reply[T_co] | None:
        """Set by the time that the events end, unless the turn raised."""
        return self._source.reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        if not self._batch:
            self._batch.extend(await self.receive_all())
            if not self._batch:
                raise StopAsyncIteration
        return self._batch.popleft()

    async def receive_all(self) -> list[StreamEvent]:
        """Wait for an event, and return all that have come. An empty list is the end."""
        if self._batch:
            rest, self._batch = list(self._batch), deque()
            return rest
        while (events := self._source.take(self._wake)) is None:
            await (self._gather() if self._gathering else self._more.wait())
            self._more.clear()
        earlier, self._last_batch = self._last_batch, time.monotonic()
        self._gathering = self._last_batch - earlier < len(events) * GATHER / 2
        if not events and self.reply is None:
            await self._finish()  # It raises what the turn raised.
        return events

    async def _gather(self) -> None:
        """Let events pile up until `GATHER` after the last batch, or until the loop is woken anyway."""
        delay = self._last_batch + GATHER - time.monotonic()
        timer = asyncio.get_running_loop().call_later(delay, self._more.set)
        try:
            await self._more.wait()
        finally:
            timer.cancel()
            self._gathering = False

    def _wake(self, urgent: bool) -> None:
        host = self._crossing.away
        (host.leave if self._gathering and not urgent else host.notify)(self._more.set)


class Agent(_Agent):
    """All of `snaffle.Agent`, for asyncio. Here `on_event` may be async, and `inject` and `stop` are awaited.

    async with harness.agent() as agent, agent.stream("Name a prime.") as events:
        async for event in events:
            print(event.type)
    """

    async def run(
        self,
        prompt: Input | UserQueued,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        on_event: OnEvent | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[T]:
        """Run one turn. `on_event`, sync or async, runs in the calling task. If it raises, the turn stops."""
        if on_event is None:
            run = self.proxy_by.function(self.proxy_of.run)
            return await run(prompt, output=output, key=key, **options)  # type: ignore[no-any-return]
        return await _watch(self.stream(prompt, output=output, key=key, **options), on_event)

    async def resume(
        self,
        answers: Answers,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        on_event: OnEvent | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[T]:
        """Go on with a paused turn. `on_event` is as for `run`."""
        if on_event is None or not isinstance(answers, Mapping):
            resume = self.proxy_by.function(self.proxy_of.resume)
            return await resume(answers, output=output, **options)  # type: ignore[no-any-return]
        return await _watch(self.stream(answers, output=output, **options), on_event)

    def stream(  # type: ignore[override]
        self,
        prompt: Input | UserQueued | Answers,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[TurnStream[T]]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn.

        A reader that falls behind holds up the turn's next step, so events never pile up.
        """
        named = self.proxy_by.keywords(self.proxy_of, {"output": output, "key": key, **options})
        return OpeningStream(_open_stream(self.proxy_by, partial(self.proxy_of.stream, prompt, **named)))

    async def steer(self, message: Input) -> None:
        """Add a user's message before the next step. It is on disk when this returns."""
        await self.proxy_by.run(self.proxy_of.steer, message)

    async def inject(self, context: Input, source: str) -> None:  # type: ignore[override]
        """Add context from the plugin `source` before the next step, whenever that comes."""
        await self.proxy_by.run(self.proxy_of.inject, context, source)

    async def stop(self) -> None:  # type: ignore[override]
        """End the running turn, keeping what the model has said so far."""
        await self.proxy_by.run(self.proxy_of.stop)

    async def aclose(self) -> None:
        """Close the agent. It finishes even in a task that is being cancelled, as in a `finally` block."""
        with suppress(Unloaded):  # The harness has ended, and has closed the agent.
            await Errand(self.proxy_by, self.proxy_of.aclose).result(cancellable=False)


@asynccontextmanager
async def _open_stream(crossing: Crossing, make: Callable[[], Any]) -> AsyncIterator[TurnStream[Any]]:
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(Held(crossing, make))
        yield TurnStream(source.proxy_of, crossing, stack.aclose)


async def _watch(stream: AbstractAsyncContextManager[TurnStream[T]], on_event: OnEvent) -> Reply[T]:
    check_type("on_event", on_event, Callable, "a function")
    async with stream as events:
        while batch := await events.receive_all():
            for event in batch:
                if not isinstance(event, ToolProgress):
                    pending = on_event(event)
                    if pending is not None and inspect.isawaitable(pending):
                        await pending
    assert events.reply, "a turn that does not raise has a reply"
    return events.reply
