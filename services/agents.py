"""The contract for agents, and the `agent/*` events. The steps of a turn are the `Loop`'s."""

from __future__ import annotations

import enum
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypedDict, Unpack

import attrs
from typing_extensions import TypeForm, TypeVar

from snaffle.kernel import Context, Emit, Parallel, Serial
from snaffle.services.approval import Answers
from snaffle.services.budget import Budget
from snaffle.services.chat_messages import ChatMessage
from snaffle.services.content import Content
from snaffle.services.llm import Chunk, ModelError
from snaffle.services.log import EndReason, Pending, SessionEvent, TurnEnd, Usage, UserQueued
from snaffle.services.metadata import Metadata
from snaffle.services.model_settings import ModelSettings
from snaffle.services.output import NoAnswer
from snaffle.services.roles import RoleOptions
from snaffle.services.sessions import Session
from snaffle.services.streams import EventStream

Input = str | Sequence[Content | str | bytes | os.PathLike[str]]
"""A message. In a list, a path or bytes is an image or a PDF."""
OnEvent = Callable[[SessionEvent | Chunk], object]

T = TypeVar("T", default=str)
T_co = TypeVar("T_co", default=Any, covariant=True)


class _Untyped(enum.Enum):
    """What a reply holds in place of a typed answer."""

    TEXT = "text"
    MISSING = "missing"


class AgentOptions(RoleOptions, total=False):
    """The keywords of `harness.agent`. None is the same as leaving one out."""

    session: str | None
    """The id of a session to resume."""
    create: bool
    """Start the session under that id if there is none."""
    model: str | None
    max_steps: int | None
    workspace: str | os.PathLike[str] | None
    deps: Any
    """What tools get as `call.deps`. It is never logged, and never shown to the model."""
    history: Sequence[ChatMessage] | None
    """Chat-completions messages that a new session starts with."""
    metadata: Metadata | None
    """Stored with a new session. A session that is resumed must have these entries."""


class RunOptions(TypedDict, total=False):
    """The keywords that hold for one run."""

    settings: ModelSettings | None
    """These go over the agent's."""
    budget: Budget | None
    """For this run alone. The agent's budget holds as well."""


@attrs.frozen
class Reply(Generic[T_co]):
    """How a turn ended. Only with the reason `completed` is `text` a whole answer."""

    text: str
    """The model's last message, or the JSON of a typed answer."""
    reason: EndReason = "completed"
    detail: str = ""
    usage: Usage = Usage()
    """The turn's tokens, with those of its subagents and of compaction."""
    steps: int = 0
    pending: tuple[Pending, ...] = ()
    """What a paused turn waits for."""
    _price: Callable[[], float | None] | None = attrs.field(default=None, eq=False, repr=False, kw_only=True)
    _output: Any = attrs.field(default=_Untyped.TEXT, eq=False, repr=False, kw_only=True)

    @property
    def cost(self) -> float | None:
        """In US dollars, or None if a price is unknown."""
        return self._price() if self._price else None

    @property
    def output(self) -> T_co:
        """The typed answer, or else the text. Raises `NoAnswer` if the turn ended before its answer."""
        if self._output is _Untyped.MISSING:
            raise NoAnswer(f'The turn has no answer, as its reason is "{self.reason}". {self.detail}'.strip())
        return self.text if self._output is _Untyped.TEXT else self._output  # type: ignore[return-value]

    def without_output(self) -> Self:
        """Return this as the reply of a turn that ended before its typed answer."""
        return attrs.evolve(self, output=_Untyped.MISSING)


class TurnStream(EventStream, Generic[T_co]):
    """A turn's stored events, live chunks and tools' progress, in order. Read them with `async for`."""

    reply: Reply[T_co] | None = None
    """Set by the time that the events end, unless the turn raised."""


class Agent(Protocol):
    """One conversation. It holds its session's write lock until it is closed.

    async with harness.agent(instructions="Be brief.") as agent:
        print((await agent.run("Name a prime.")).text)
    """

    session: Session
    ctx: Context
    """The agent's own scope. What is spawned or registered here ends with the agent."""
    workspace: Path
    parent: Agent | None
    model: str
    """As `provider/name`. A change takes effect at the next step."""
    deps: Any
    """What its tools get as `call.deps`."""
    last_reply: Reply[Any] | None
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

    @property
    def role(self) -> str:
        """The name of the role that has the conversation. It is `main` for an agent that was given none."""

    @property
    def budget(self) -> Budget | None:
        """The most that the whole session may spend."""

    def messages(self) -> list[dict[str, Any]]:
        """Return the conversation as the model sees it, as chat-completions messages, without the prompt."""

    async def run(
        self,
        prompt: Input | UserQueued,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        on_event: OnEvent | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[T]:
        """Run one turn, after any that are ahead of it. Raises if the model or the log fails.

        With a type for `output`, `reply.output` is a value of that type.
        `on_event` gets each session event once it is stored, and the reply's chunks as they come.
        Running the same `key` again finishes that turn if it was cut short, and else repeats its reply.
        A key belongs to one prompt: using it for another is an error.
        """

    async def resume(
        self,
        answers: Answers,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        on_event: OnEvent | None = None,
        **options: Unpack[RunOptions],
    ) -> Reply[T]:
        """Go on with a paused turn, as in `await agent.resume({call.call_id: True for call in pending})`.

        A call without an answer goes on waiting. Raises `NotPending` for one that does not wait. The turn
        keeps its settings, budget and output schema. Give the type as `output` again to get a value of it.
        `resume({})` also goes on with a turn that failed, was stopped or was interrupted. In a fork,
        it first makes again the calls that the fork cut off.
        """

    def stream(
        self,
        prompt: Input | UserQueued | Answers,
        *,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[TurnStream[T]]:
        """`async with agent.stream(prompt) as events`. Leaving the block early stops the turn.

        A reader that falls behind holds up the turn's next step, so events never pile up.
        Given answers in place of a prompt, it streams what `resume` does.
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

    async def open(self, *, parent: Agent | None = None, **options: Unpack[AgentOptions]) -> Agent:
        """Start a session, or resume `session`. With `create`, start it under that id if there is none.

        The agent ends with its `parent`, or else with the plugin that opened it. Unless it is given its
        own, it has the parent's model, workspace, deps and metadata.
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
    reply: Reply[Any]


@attrs.frozen
class PreStep(Serial[str | TurnEnd], name="agent/pre-step"):
    """The moment to inject context or to compact. An answer ends the turn, a string as `stopped`."""

    agent: Agent


@attrs.frozen
class Resuming(Parallel, name="agent/resuming"):
    """A turn with answers or a key may take up calls from the log before any `PreStep`. Have tools ready."""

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
