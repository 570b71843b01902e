"""The contract for agents, and the `agent/*` events. `loop` is the default implementation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs
import trio

from snaffle.kernel import Context, Emit, Serial
from snaffle.services.content import Content
from snaffle.services.llm import Chunk, ModelError
from snaffle.services.log import EndReason, SessionEvent, Usage
from snaffle.services.sessions import Session

Input = str | Sequence[Content]
OnEvent = Callable[[SessionEvent | Chunk], object]


@attrs.frozen
class Reply:
    text: str
    """The model's last message."""
    reason: EndReason = "completed"
    detail: str = ""
    usage: Usage = Usage()
    steps: int = 0


class Agent(Protocol):
    """One conversation. It holds its session's write lock until it is closed."""

    session: Session
    ctx: Context
    """The agent's own scope. What is spawned or registered here ends with the agent."""
    workspace: Path
    parent: Agent | None
    model: str
    """As `provider/name`. A change takes effect at the next step."""

    @property
    def id(self) -> str:
        """The session's id."""

    @property
    def busy(self) -> bool: ...

    async def run(self, prompt: Input, *, on_event: OnEvent | None = None, key: str | None = None) -> Reply:
        """Run one turn, after any that are ahead of it. Raises if the model or the log fails.

        `on_event` gets each session event once it is stored, and the reply's chunks as they come.
        Running the same `key` again finishes that turn if it was cut short, and else repeats its reply.
        A key belongs to one prompt: using it for another is an error.
        """

    def stream(
        self, prompt: Input, *, key: str | None = None
    ) -> AbstractAsyncContextManager[trio.abc.ReceiveChannel[SessionEvent | Chunk]]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn.

        A reader that falls behind holds up the turn's next step, so events never pile up.
        """

    def steer(self, message: Input) -> None:
        """Add a user's message before the next step. A running turn does not end until it has seen it."""

    def inject(self, context: Input, source: str) -> None:
        """Add context from the plugin `source` before the next step, whenever that comes."""

    def stop(self) -> None:
        """End the running turn, keeping what the model has said so far."""

    async def compact(self, focus: str = "") -> bool:
        """Summarise the history now, after any turns that are ahead. Says whether it did."""

    async def aclose(self) -> None: ...


class Agents(Protocol):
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
    agent: Agent


@attrs.frozen
class AgentClosed(Emit, name="agent/closed"):
    agent: Agent


@attrs.frozen
class TurnStarted(Emit, name="agent/turn-start"):
    """Emitted in the task that runs the turn, as is `TurnEnded`."""

    agent: Agent


@attrs.frozen
class TurnEnded(Emit, name="agent/turn-end"):
    agent: Agent
    reply: Reply


@attrs.frozen
class PreStep(Serial[str], name="agent/pre-step"):
    """The moment to inject context or compact the history. An answer is a reason to stop the turn."""

    agent: Agent


@attrs.frozen
class Streamed(Emit, name="agent/chunk"):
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
