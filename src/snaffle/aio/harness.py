"""The harness and its agents, for asyncio hosts."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from snaffle import harness as core
from snaffle.aio.bridge import Bridge, on_host, see_through
from snaffle.aio.kernel import Kernel
from snaffle.kernel import SnaffleError
from snaffle.services import agents
from snaffle.services.agents import Input, OnEvent, Reply
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent, Usage, UserQueued

T = TypeVar("T")
_Events = AsyncIterator[SessionEvent | Chunk]


class Agent:
    """See `snaffle.Agent`. Here `steer`, `inject` and `stop` are awaited, as they cross threads."""

    def __init__(self, bridge: Bridge, agent: agents.Agent) -> None:
        self._bridge = bridge
        self._agent = agent

    @property
    def id(self) -> str:
        """The session's id."""
        return self._agent.id

    @property
    def busy(self) -> bool:
        """Whether a turn is running or waiting."""
        return self._agent.busy

    @property
    def model(self) -> str:
        """As `provider/name`. A change takes effect at the next step."""
        return self._agent.model

    @model.setter
    def model(self, model: str) -> None:
        self._agent.model = model

    @property
    def usage(self) -> Usage:
        """The tokens of the whole session so far, with those of its subagents and of compaction."""
        return self._agent.usage

    @property
    def last_reply(self) -> Reply | None:
        """How the latest turn ended, even if `run` raised or was cancelled."""
        return self._agent.last_reply

    async def run(
        self, prompt: Input | UserQueued, *, on_event: OnEvent | None = None, key: str | None = None
    ) -> Reply:
        """Run one turn. `on_event`, sync or async, runs in the calling task. If it raises, the turn stops."""
        if on_event is None:
            return await self._bridge.call(partial(self._agent.run, prompt, key=key))
        async with self._running(prompt, key) as (turn, events):
            async for event in events:
                if (pending := on_event(event)) is not None and inspect.isawaitable(pending):
                    await pending
            return turn.result()

    @asynccontextmanager
    async def stream(self, prompt: Input | UserQueued, *, key: str | None = None) -> AsyncIterator[_Events]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn.

        A reader that falls behind holds up the turn's next step, so events never pile up.
        """
        async with self._running(prompt, key) as (_, events):
            yield events

    async def steer(self, message: Input) -> None:
        """Add a user's message before the next step. It is on disk when this returns."""
        await self._bridge.call(self._agent.steer, message)

    async def queue(self, prompt: Input) -> UserQueued:
        """Store a prompt that waits its turn, and return it, for `run` or `stream` to take."""
        return await self._bridge.call(self._agent.queue, prompt)

    async def unqueue(self, seq: int) -> bool:
        """Take back the waiting message with this seq. Says whether it was still waiting."""
        return await self._bridge.call(self._agent.unqueue, seq)

    async def inject(self, context: Input, source: str) -> None:
        """Add context from the plugin `source` before the next step, whenever that comes."""
        await self._bridge.call(self._agent.inject, context, source)

    async def stop(self) -> None:
        """End the running turn, keeping what the model has said so far."""
        await self._bridge.call(self._agent.stop)

    async def aclose(self) -> None:
        """Finishes even in a task that is being cancelled, which is where `finally` blocks call it."""
        await see_through(asyncio.ensure_future(self._bridge.call(self._agent.aclose)), lambda: None)

    @asynccontextmanager
    async def _running(
        self, prompt: Input | UserQueued, key: str | None
    ) -> AsyncIterator[tuple[asyncio.Task[Reply], _Events]]:
        """Events wait in the trio agent's stream. They cross in batches, one at a time."""
        bridge = self._bridge
        batches = asyncio.Queue[tuple[list[SessionEvent | Chunk], trio.Event] | None]()

        async def send() -> Reply:
            async with self._agent.stream(prompt, key=key) as stream:
                while batch := await stream.receive_all():
                    bridge.to_host(batches.put_nowait, (batch, taken := trio.Event()))
                    await taken.wait()
            assert stream.reply, "a turn that does not raise has a reply"
            return stream.reply

        async def receive() -> _Events:
            while sent := await batches.get():
                bridge.to_trio(sent[1].set)
                for event in sent[0]:
                    yield event
            turn.result()

        turn: asyncio.Task[Reply] = asyncio.create_task(bridge.call(send))
        turn.add_done_callback(lambda _: batches.put_nowait(None))
        try:
            yield turn, receive()
        finally:
            turn.cancel()
            await see_through(asyncio.gather(turn, return_exceptions=True), lambda: None)


class Harness:
    """A running Snaffle, for asyncio.

    async with open_harness(profile="minimal") as harness:
        reply = await (await harness.agent()).run("Name a prime.")
    """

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
