"""The harness and its agents, for asyncio hosts."""

import asyncio
import collections
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from snaffle import harness as core
from snaffle.aio.bridge import Bridge, on_host, see_through
from snaffle.aio.kernel import Kernel
from snaffle.kernel import SnaffleError
from snaffle.services import agents
from snaffle.services.agents import Input, OnEvent, Reply
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent

T = TypeVar("T")


class _Events:
    """A turn's events on their way to the host. Those that come together wake it once."""

    def __init__(self, bridge: Bridge) -> None:
        self.arrived = asyncio.Event()
        self._bridge = bridge
        self._waiting: collections.deque[SessionEvent | Chunk] = collections.deque()
        self._announced = False

    def put(self, event: SessionEvent | Chunk) -> None:
        self._waiting.append(event)
        if not self._announced:
            self._announced = True
            self._bridge.to_host(self.arrived.set)

    async def of(self, turn: asyncio.Task[Reply]) -> AsyncIterator[SessionEvent | Chunk]:
        while self._waiting or not turn.done():
            await self.arrived.wait()
            self.arrived.clear()
            self._announced = False
            for _ in range(len(self._waiting)):
                yield self._waiting.popleft()
        turn.result()


class Agent:
    """See `snaffle.Agent`. Here `steer`, `inject` and `stop` are awaited, as they cross threads."""

    def __init__(self, bridge: Bridge, agent: agents.Agent) -> None:
        self._bridge = bridge
        self._agent = agent

    @property
    def id(self) -> str:
        return self._agent.id

    @property
    def busy(self) -> bool:
        return self._agent.busy

    @property
    def model(self) -> str:
        return self._agent.model

    @model.setter
    def model(self, model: str) -> None:
        self._agent.model = model

    async def run(self, prompt: Input, *, on_event: OnEvent | None = None, key: str | None = None) -> Reply:
        """`on_event`, sync or async, runs in the calling task. If it raises, the turn stops."""
        if on_event is None:
            return await self._bridge.call(partial(self._agent.run, prompt, key=key))
        async with self._running(prompt, key) as (turn, events):
            async for event in events:
                if (pending := on_event(event)) is not None and inspect.isawaitable(pending):
                    await pending
            return turn.result()

    @asynccontextmanager
    async def stream(self, prompt: Input) -> AsyncIterator[AsyncIterator[SessionEvent | Chunk]]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn."""
        async with self._running(prompt, None) as (_, events):
            yield events

    async def steer(self, message: Input) -> None:
        await self._bridge.call(self._agent.steer, message)

    async def inject(self, context: Input, source: str) -> None:
        await self._bridge.call(self._agent.inject, context, source)

    async def stop(self) -> None:
        await self._bridge.call(self._agent.stop)

    async def aclose(self) -> None:
        """Finishes even in a task that is being cancelled, which is where `finally` blocks call it."""
        await see_through(asyncio.ensure_future(self._bridge.call(self._agent.aclose)), lambda: None)

    @asynccontextmanager
    async def _running(
        self, prompt: Input, key: str | None
    ) -> AsyncIterator[tuple[asyncio.Task[Reply], AsyncIterator[SessionEvent | Chunk]]]:
        events = _Events(self._bridge)
        run = partial(self._agent.run, prompt, key=key, on_event=events.put)
        turn: asyncio.Task[Reply] = asyncio.create_task(self._bridge.call(run))
        turn.add_done_callback(lambda _: events.arrived.set())
        try:
            yield turn, events.of(turn)
        finally:
            turn.cancel()
            await see_through(asyncio.gather(turn, return_exceptions=True), lambda: None)


class Harness:
    def __init__(self, bridge: Bridge, harness: core.Harness) -> None:
        self.kernel = Kernel(bridge, harness.kernel)
        self._bridge = bridge
        self._harness = harness

    async def agent(self, **options: Any) -> Agent:
        """Takes what `snaffle.Harness.agent` takes."""
        opened: list[agents.Agent] = []

        async def open_agent() -> None:
            opened.append(await self._harness.agent(**options))

        try:
            await self._bridge.call(open_agent)
        except asyncio.CancelledError:
            for agent in opened:  # It opened just as its caller gave up, and would hold the session's lock.
                await Agent(self._bridge, agent).aclose()
            raise
        return Agent(self._bridge, opened[0])

    async def call(self, fn: Callable[[core.Harness], Awaitable[T] | T]) -> T:
        """Run `fn(harness)`, sync or trio, in the harness's thread. This reaches all of the trio API."""
        return await self._bridge.call(fn, self._harness)


@asynccontextmanager
async def open_harness(**options: Any) -> AsyncIterator[Harness]:
    """Takes what `snaffle.open_harness` takes. `approve` and `on_notice` run on the host's loop."""
    bridge = Bridge()
    if on_notice := options.get("on_notice"):
        if inspect.iscoroutinefunction(on_notice):
            raise SnaffleError("on_notice is not awaited. Make it a plain def, which can start a task.")
        options["on_notice"] = partial(bridge.to_host, on_notice)
    if approve := options.get("approve"):

        async def ask_host(*args: Any) -> Any:
            answer = approve(*args)
            return await answer if inspect.isawaitable(answer) else answer

        options["approve"] = on_host(ask_host)
    async with bridge.hold(core.open_harness(**options)) as harness:
        yield Harness(bridge, harness)
