"""One call of a tool, and what came of it."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import io
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic

import attrs
import msgspec
import trio
from typing_extensions import TypeVar

from snaffle.kernel import Context, Emit, SnaffleError
from snaffle.services.cards import Card
from snaffle.services.content import Content, Text, well_formed
from snaffle.services.credentials import MASK, MaskedStream
from snaffle.services.log import Decision, ToolPaused, ToolResult
from snaffle.services.tools.schemas import storable
from snaffle.support.masking import SHORTEST
from snaffle.support.nesting import too_deep
from snaffle.support.screen import as_shown

if TYPE_CHECKING:
    from snaffle.services.agents import Agent
    from snaffle.services.approval import Answer
    from snaffle.services.tools.definition import Tool
    from snaffle.services.tools.pausing import Resumed

BACKGROUND = "run_in_background"
MAX_LOGGED_VALUE = 4096
"""Bytes of JSON."""
MAX_OUTPUT = 1_000_000
"""Characters of a call's progress that are kept."""

Deps = TypeVar("Deps", default=Any, covariant=True)

running: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def current_call() -> Call:
    """Inside a tool, its `render` or its presenters, return the call that it is serving."""
    try:
        return running.get()
    except LookupError:
        raise SnaffleError("current_call() works only inside a tool.") from None


@attrs.frozen
class Outcome:
    """What came of a call, as the policies see it before it becomes a `ToolResult`."""

    content: tuple[Content, ...]
    """What the model reads."""
    is_error: bool = False
    value: Any = None
    """What the tool returned, checked against its schema, as plain data. It may hold NaN or infinity."""
    card: Card | None = None
    cause: Exception | None = None
    """What the tool raised."""

    @classmethod
    def error(cls, message: str, cause: Exception | None = None) -> Outcome:
        """Make an error whose message the model reads."""
        return cls((Text(well_formed(message)),), True, cause=cause)


@attrs.frozen
class Progress(Emit, name="tools/progress"):
    """More of a running call's output. It is live and masked, but no policy has seen it."""

    call: Call
    text: str


class Output:
    """The end of what a call has reported, with secrets masked. Positions count from its very start."""

    def __init__(self, stream: MaskedStream | None = None) -> None:
        self._stream = stream or MaskedStream()
        self._buffer = io.StringIO()
        self._lock = threading.Lock()
        self._dropped = 0

    def write(self, text: str) -> str:
        """Add text, and return what is now safe to show. What may be the start of a secret is held back."""
        with self._lock:
            self._buffer.write(text := self._stream.feed(text))
            if (size := self._buffer.tell()) > 2 * MAX_OUTPUT:
                kept, self._buffer = self._buffer.getvalue()[-MAX_OUTPUT:], io.StringIO()
                self._buffer.write(kept)
                self._dropped += size - MAX_OUTPUT
            return text

    def end(self, cut: bool) -> str:
        """Add and return what was held back. `cut` says that the tool did not get to finish its output."""
        with self._lock:
            rest = self._stream.flush()
            self._buffer.write(rest := _unless_half_a_secret(rest) if cut else rest)
            return rest

    def read(self, start: int = 0) -> tuple[int, str]:
        """Return the text from `start` on, as far as it is kept, and the position where that begins."""
        with self._lock:
            start = max(start, self._dropped)
            return start, self._buffer.getvalue()[start - self._dropped :]

    def so_far(self) -> str:
        """Return the output, marked as cut, to end the message of an unfinished call. May be empty."""
        start, text = self.read()
        text = as_shown(text + _unless_half_a_secret(copy.copy(self._stream).flush()))
        dropped = f"[{start} earlier characters were dropped.]\n" if start else ""
        return f" It was cut short. Its output so far:\n{dropped}{text}" if text else ""


def _unless_half_a_secret(held: str) -> str:
    return held if len(held) < SHORTEST else MASK


@attrs.define
class Trace:
    """What the pipeline has seen of a call so far."""

    mask: Callable[[str], str] = str
    """Masks secrets in what reaches the log or the user without passing `tools/post-execute`."""
    outcome: Outcome = Outcome.error("The turn ended before this call ran.")
    """What to log if the call ends now. It holds nothing of the tool's until every policy has seen that."""
    decisions: list[Decision] = attrs.Factory(list)
    timings: dict[str, float] = attrs.Factory(dict)
    output: Output = attrs.Factory(Output)
    runs: int = 0
    cancelled: bool = False
    abandoned: bool = False
    """The tool was cancelled and did not end, so it may still be at work."""
    ended: bool = False
    ends_turn: bool = False
    can_wait: bool = False
    """The call can be put off, as a turn can take it up again from the log."""
    asked: list[str] = attrs.Factory(list)
    """Digests of what the policies have asked about it."""
    pause: ToolPaused | None = None
    """Set in place of an outcome, if it has been put off."""
    resumed: Resumed | None = None
    answer: Answer | None = None
    """What the user has already said to the asks at hand, while the call was put off."""
    token: trio.lowlevel.TrioToken = attrs.Factory(trio.lowlevel.current_trio_token)


@attrs.frozen(eq=False)
class Call(Generic[Deps]):
    """One call of a tool, as the tool and the policies see it.

        @tool
        async def build(target: str, call: Call) -> str:
            call.progress(f"Building {target} in {call.agent.workspace}\\n")

    Typed as `Call[Customer]`, its `deps` is a `Customer` to the type checker.
    """

    call_id: str
    name: str
    json: str
    """The arguments as the tool will read them, so with 2 where the model sent "2" for a number."""
    agent: Agent | None
    tool: Tool | None
    """None if the agent can see no tool of this name."""
    owner: Context | None
    fault: str | None = None
    """Why it cannot run, if that was clear from the start."""
    background: bool = False
    card: Card | None = None
    """How the tool presents the call."""
    parent: Call | None = None
    """The call whose tool made this one, through `Tools.call_nested`."""
    trace: Trace = attrs.field(factory=Trace, repr=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy each time, so that no stage can change what another has checked."""
        return msgspec.json.decode(self.json)  # type: ignore[no-any-return]

    @property
    def deps(self) -> Deps:
        """What the program gave this call's agent as `deps`. None if it gave none, or there is no agent."""
        return getattr(self.agent, "deps", None)  # type: ignore[return-value]

    @property
    def cancelled(self) -> bool:
        """Nothing can interrupt a thread, so a plain `def` that takes long should look at this."""
        return self.trace.cancelled or bool(self.owner and self.owner.closed)

    @property
    def resumed(self) -> Resumed | None:
        """What has been answered, if the tool raised `Pause` for this call and is now run again."""
        resumed = self.trace.resumed
        return resumed if resumed and resumed.paused.started else None

    def end_turn(self) -> None:
        """Make this call's result the turn's reply, unless it is an error. The model is not asked again.

        The other calls of the same reply still run, and then the turn ends as `completed`.
        """
        self.trace.ends_turn = True

    def progress(self, text: str) -> None:
        """Report more output, from any thread. The pieces are joined as they are."""
        if not self.trace.ended:
            self._announce(self.trace.output.write(well_formed(text)))

    def end(self) -> None:
        """For the pipeline: report the last of the output, and take no more."""
        self.trace.ended = True
        self._announce(self.trace.output.end(cut=self.cancelled))

    def _announce(self, text: str) -> None:
        trace, owner = self.trace, self.owner
        if not (text and owner):
            return
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is trace.token:
            owner.emit(Progress(self, text))
        else:
            with contextlib.suppress(trio.RunFinishedError):
                trace.token.run_sync_soon(owner.emit, Progress(self, text))

    def within(self, fn: Callable[..., Any], *args: object) -> Any:
        """Call `fn` with this as the current call."""
        token = running.set(self)
        try:
            return fn(*args)
        finally:
            running.reset(token)

    def result(self) -> ToolResult:
        """Return the event that is true of this call if it ends now."""
        outcome, trace = self.trace.outcome, self.trace
        return ToolResult(
            self.call_id,
            self.name,
            outcome.is_error,
            outcome.content,
            _worth_logging(outcome),
            outcome.card,
            tuple(trace.decisions),
            dict(trace.timings),
            self.parent.call_id if self.parent else None,
            trace.ends_turn and not (outcome.is_error or self.parent),
        )


def _worth_logging(outcome: Outcome) -> Any:
    """Return a copy of the value, unless it is large or is just the text of the content."""
    value = outcome.value
    if value is None or (isinstance(value, str) and outcome.content[:1] == (Text(value),)):
        return None
    json = msgspec.json.encode(value)
    if len(json) > MAX_LOGGED_VALUE or too_deep(json, value):
        return None
    return storable(value) if b"null" in json else msgspec.json.decode(json)
