"""The contract for agents, and the `agent/*` events. The steps of a turn are the `Loop`'s."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs
import trio

from snaffle.kernel import Context, Emit, Serial
from snaffle.services.content import Content
from snaffle.services.llm import Chunk, ModelError
from snaffle.services.log import EndReason, SessionEvent, Usage, UserQueued
from snaffle.services.sessions import Session

Input = str | Sequence[Content]
OnEvent = Callable[[SessionEvent | Chunk], object]


@attrs.frozen
class Reply:
    """How a turn ended. Only with the reason `completed` is `text` a whole answer."""

    text: str
    """The model's last message."""
    reason: EndReason = "completed"
    detail: str = ""
    usage: Usage = Usage()
    """The turn's tokens, with those of its subagents and of compaction."""
    steps: int = 0


class TurnStream(trio.abc.ReceiveChannel[SessionEvent | Chunk]):
    """A turn's stored events and live chunks, in order. Read them with `async for`."""

    reply: Reply | None = None
    """Set by the time that the events end, unless the turn raised."""

    @abstractmethod
    async def receive_all(self) -> list[SessionEvent | Chunk]:
        """Wait for an event, and return all that have come. An empty list is the end."""


class Agent(Protocol):
    """One conversation. It holds its session's write lock until it is closed.

    agent = await harness.agent()
    print((await agent.run("Name a prime.")).text)
    """

    session: Session
    ctx: Context
    """The agent's own scope. What is spawned or registered here ends with the agent."""
    workspace: Path
    parent: Agent | None
    model: str
    """As `provider/name`. A change takes effect at the next step."""
    last_reply: Reply | None
    """How the latest turn ended, even if `run` raised or was cancelled. None before the first."""

    @property
    def id(self) -> str:
        """The session's id."""

    @property
    def busy(self) -> bool:
        """Whether a turn or a compaction is running or waiting."""

    @property
    def usage(self) -> Usage:
        """The tokens of the whole session so far, with those of its subagents and of compaction."""

    async def run(
        self, prompt: Input | UserQueued, *, on_event: OnEvent | None = None, key: str | None = None
    ) -> Reply:
        """Run one turn, after any that are ahead of it. Raises if the model or the log fails.

        `on_event` gets each session event once it is stored, and the reply's chunks as they come.
        Running the same `key` again finishes that turn if it was cut short, and else repeats its reply.
        A key belongs to one prompt: using it for another is an error.
        """

    def stream(
        self, prompt: Input | UserQueued, *, key: str | None = None
    ) -> AbstractAsyncContextManager[TurnStream]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn.

        A reader that falls behind holds up the turn's next step, so events never pile up.
        """

    def steer(self, message: Input) -> Awaitable[None]:
        """Add a user's message before the next step. A running turn does not end until it has seen it.

        The plain call starts storing the message. Await what it returns to know that it is on disk.
        """

    async def queue(self, prompt: Input) -> UserQueued:
        """Store a prompt that waits its turn, and return it, for `run` or `stream` to take.

        If the agent ends first, the model is given it at the start of the session's next turn.
        """

    async def unqueue(self, seq: int) -> bool:
        """Take back the message with this seq in `session.history.queued`. Says whether it was there."""

    def inject(self, context: Input, source: str) -> None:
        """Add context from the plugin `source` before the next step, whenever that comes."""

    def stop(self) -> None:
        """End the running turn, keeping what the model has said so far."""

    async def compact(self, focus: str = "") -> bool:
        """Summarise the history now, after any turns that are ahead. Says whether it did."""

    async def aclose(self) -> None:
        """Stop any turn, end what is registered on `ctx`, and let go of the session."""


class Agents(Protocol):
    """Opens agents, as in `agent = await agents.open(model="provider/name")`."""

    async def open(
        self,
        *,
        session: str | None = None,
        create: bool = False,
        model: str | None = None,
        max_steps: int | None = None,
        workspace: Path | None = None,
        parent: Agent | None = None,
    ) -> Agent:
        """Start a session, or resume `session`. With `create`, start it under that id if there is none.

        The agent ends with its `parent`, or else with the plugin that opened it.
        """

    def find(self, session: str) -> Agent | None:
        """Return the agent that has this session open here."""


@attrs.frozen
class AgentOpened(Emit, name="agent/opened"):
    """An agent is ready for its first turn."""

    agent: Agent


@attrs.frozen
class AgentClosed(Emit, name="agent/closed"):
    """An agent has ended, and has let go of its session."""

    agent: Agent


@attrs.frozen
class TurnStarted(Emit, name="agent/turn-start"):
    """Emitted in the task that runs the turn, as is `TurnEnded`."""

    agent: Agent


@attrs.frozen
class TurnEnded(Emit, name="agent/turn-end"):
    """A turn has ended, in whatever way."""

    agent: Agent
    reply: Reply


@attrs.frozen
class PreStep(Serial[str], name="agent/pre-step"):
    """The moment to inject context or compact the history. An answer is a reason to stop the turn."""

    agent: Agent


@attrs.frozen
class Streamed(Emit, name="agent/chunk"):
    """More of the model's reply has come."""

    agent: Agent
    chunk: Chunk


@attrs.frozen
class StepFailed(Serial[bool], name="agent/error"):
    """A request failed for good. Answer True after removing the cause, and a new step is taken."""

    agent: Agent
    error: ModelError


@attrs.frozen
class Compact(Serial[bool], name="agent/compact"):
    """Someone asks for the history to be summarised now. The answer says whether it was."""

    agent: Agent
    focus: str = ""
    """What the summary should be sure to keep."""
