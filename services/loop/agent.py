"""A conversation: its turns, one at a time, and what users and plugins send between their steps."""

import inspect
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from snaffle.kernel import Context, Plugin, SnaffleError, ungroup
from snaffle.services.agents import Agent, Input, OnEvent, Reply
from snaffle.services.content import Content, Text, well_formed
from snaffle.services.llm import Chunk
from snaffle.services.log import SessionEvent
from snaffle.services.loop.turn import Inbox, Spine, Turn
from snaffle.services.sessions import Session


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
        self._spine = spine
        self._max_steps = max_steps
        self._inbox: Inbox = []
        self._queue = trio.StrictFIFOLock()
        self._turn: Turn | None = None

    @property
    def id(self) -> str:
        return self.session.id

    @property
    def busy(self) -> bool:
        return self._queue.locked()

    async def run(self, prompt: Input, *, on_event: OnEvent | None = None, key: str | None = None) -> Reply:
        content = _content(prompt)
        if inspect.iscoroutinefunction(on_event):
            raise SnaffleError("on_event must be a plain def. To await between events, use agent.stream().")
        with self.ctx.call("turn"):
            async with self._queue:
                self._turn = Turn(self, self._spine, self._inbox, self._max_steps, on_event)
                try:
                    return await self._turn.run(content, key)
                finally:
                    self._turn = None

    @asynccontextmanager
    async def stream(self, prompt: Input) -> AsyncIterator[trio.abc.ReceiveChannel[SessionEvent | Chunk]]:
        send, receive = trio.open_memory_channel[SessionEvent | Chunk](math.inf)
        failures: list[Exception] = []

        async def run() -> None:
            with send:
                try:
                    await self.run(prompt, on_event=send.send_nowait)
                except Exception as error:
                    failures.append(error)  # Raised later, so that the events before it are not lost.

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run)
                yield receive
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise ungroup(group) from None
        if failures:
            raise failures[0]

    def steer(self, message: Input) -> None:
        self._inbox.append((_content(message), "user"))

    def inject(self, context: Input, source: str) -> None:
        self._inbox.append((_content(context), source))

    def stop(self) -> None:
        if self._turn:
            self._turn.stop()

    async def aclose(self) -> None:
        await self.scope.unload()


def _content(message: Input) -> tuple[Content, ...]:
    blocks = [Text(message)] if isinstance(message, str) else message
    if not all(isinstance(block, Content) for block in blocks):
        raise SnaffleError("A message is a string, or a list of Text and Image blocks.")
    content = tuple(
        Text(well_formed(block.text)) if isinstance(block, Text) else block
        for block in blocks
        if not isinstance(block, Text) or block.text.strip()
    )
    if not content:
        raise SnaffleError("The message is empty.")
    return content
