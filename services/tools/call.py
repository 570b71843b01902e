"""One call of a tool, and what came of it."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from snaffle.kernel import Context, Emit, SnaffleError
from snaffle.services.cards import Card
from snaffle.services.content import Content, Text, well_formed
from snaffle.services.log import Decision, ToolCalled, ToolResult
from snaffle.services.tools.definition import Tool

if TYPE_CHECKING:
    from snaffle.services.agents import Agent

running: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def current_call() -> Call:
    """Inside a tool, return the call that it is serving."""
    try:
        return running.get()
    except LookupError:
        raise SnaffleError("current_call() works only inside a tool.") from None


@attrs.frozen
class Outcome:
    content: tuple[Content, ...]
    """What the model reads."""
    is_error: bool = False
    value: Any = None
    """What the tool returned, checked against its schema, as plain JSON data."""
    card: Card | None = None

    @classmethod
    def error(cls, message: str) -> Outcome:
        return cls((Text(well_formed(message)),), is_error=True)


@attrs.frozen
class Progress(Emit, name="tools/progress"):
    call: Call
    text: str


@attrs.define
class Trace:
    """What the pipeline has seen of a call so far."""

    outcome: Outcome = Outcome.error("The turn ended before this call ran.")
    decisions: list[Decision] = attrs.Factory(list)
    timings: dict[str, float] = attrs.Factory(dict)
    abandoned: bool = False
    """The tool was cancelled and did not end, so it may still be at work."""


@attrs.frozen(eq=False)
class Call:
    call_id: str
    name: str
    json: str
    agent: Agent | None
    tool: Tool | None
    """None if the agent can see no tool of this name."""
    owner: Context | None
    fault: str | None = None
    trace: Trace = attrs.field(factory=Trace, repr=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy each time, so that no stage can change what another has checked."""
        return msgspec.json.decode(self.json)  # type: ignore[no-any-return]

    def progress(self, text: str) -> None:
        if self.owner:
            self.owner.emit(Progress(self, text))

    def present(self) -> Card | None:
        if not (self.tool and self.owner and self.tool.present_call):
            return None
        try:
            return self.tool.present_call(self.arguments)
        except Exception:
            return None

    def record(self) -> ToolCalled:
        owner = self.owner.name if self.owner else ""
        return ToolCalled(self.call_id, self.name, self.arguments, owner, self.present())

    def result(self) -> ToolResult:
        outcome, trace = self.trace.outcome, self.trace
        value = (
            None if isinstance(outcome.value, str) and not (self.tool and self.tool.render) else outcome.value
        )
        return ToolResult(
            self.call_id,
            self.name,
            outcome.is_error,
            outcome.content,
            value,
            outcome.card,
            tuple(trace.decisions),
            trace.timings,
        )
