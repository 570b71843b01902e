"""How far a prompt has got towards its reply, going by the log alone. Resuming under a key rests on this."""

from collections.abc import Iterable, Sequence
from functools import partial

import msgspec

from snaffle.kernel import SnaffleError
from snaffle.services.agents import Reply
from snaffle.services.content import Content, Text, ToolCall, text_of
from snaffle.services.cost import SPENDING, Costs, Spend, spending
from snaffle.services.events import Events
from snaffle.services.history import History
from snaffle.services.log import (
    Answered,
    AssistantMessage,
    FinishReason,
    SessionEvent,
    StepStart,
    ToolCalled,
    ToolResult,
    ToolStarted,
    TurnEnd,
    TurnStart,
    Usage,
    UserMessage,
)
from snaffle.services.sessions import Session

ENDINGS: dict[FinishReason, TurnEnd] = {
    "stop": TurnEnd("completed"),
    "length": TurnEnd("token-limit", "The reply was cut at the model's token limit."),
    "refusal": TurnEnd("refusal", "The model refused."),
    "stopped": TurnEnd("stopped"),
}

CUT = Text("Your reply was cut short. Give it again in full, without repeating work that is done.")
_OVERTAKEN = Text("This earlier request was cut short. Finish it, without repeating work that is done:")
_COUNTED = (
    *SPENDING,
    TurnStart,
    UserMessage,
    StepStart,
    ToolCalled,
    ToolStarted,
    ToolResult,
    Answered,
    TurnEnd,
)


class Tally(msgspec.Struct):
    """What the turns that were run for one prompt add up to."""

    prompt: tuple[Content, ...]
    asked: bool = False
    """The prompt is in the log."""
    answered: TurnEnd | None = None
    """Set while the last word is the model's whole answer, so that a turn would lack only this ending."""
    first: int | None = None
    """The seq of the prompt's first `turn/start`."""
    _text: str = ""
    _ended_by_tool: bool = False
    _spent: list[Spend] = []
    _steps: int = 0
    _turn: int = 0
    _end: TurnEnd = TurnEnd("interrupted")
    _unfinished: dict[str, ToolCall] = {}
    """The calls of the last reply that had no result when the process ended."""
    _started: set[str] = set()

    @classmethod
    def under(cls, key: str | None, prompt: tuple[Content, ...], session: Session) -> "Tally":
        """Go through the turns that were run under `key`, if any."""
        self = cls(prompt)
        self._add_turns(session.history.keyed.get(key, ()) if key is not None else (), session)
        if self._steps and not self.asked:
            raise SnaffleError(
                f'Session {session.id} has already run the key "{key}" with another prompt. Use a new key.'
            )
        return self

    @classmethod
    def paused_in(cls, session: Session) -> "Tally":
        """Go through the turns of the prompt that the session is paused in."""
        self, last = cls((), asked=True), session.history.turn_start
        assert last
        first = last.continues or last.seq
        starts = session.events.select(TurnStart, after=first - 1)
        self._add_turns([start.seq for start in starts if first in (start.seq, start.continues)], session)
        return self

    def _add_turns(self, starts: Iterable[int], session: Session) -> None:
        for start in starts:
            self.add(session.events, after=start - 1)

    @property
    def finished(self) -> bool:
        """Whether running the prompt again would only repeat its reply."""
        return self._end.reason not in ("interrupted", "error", "stopped")

    def reminder(self, history: History) -> UserMessage | None:
        """Say what a resumed turn is about, if the history does not."""
        if self.answered:
            return None
        if history.turn > self._turn + 1:
            return UserMessage((_OVERTAKEN, *self.prompt))
        last = history.messages[-1]
        return UserMessage((CUT,)) if type(last) is AssistantMessage and last.finish == "stopped" else None

    def recalled(self, history: History) -> AssistantMessage | None:
        """Return the reply that a crash left as the last word. Only the loop knows if it was the answer."""
        last = history.messages[-1]
        if self.answered and type(last) is AssistantMessage and history.turn == self._turn + 1:
            return last
        return None

    def to_make_again(self, history: History, *, resumed: bool) -> Sequence[ToolCall]:
        """Return the calls that were cut off, and that the turn makes again as new ones.

        After a crash, it does if none of them had started. In a fork, whose original may have run them, it
        does if it is `resumed`, and not for a repeated key. If anything was said since, the model decides.
        """
        last, cut = history.messages[-1], self._unfinished
        if self._end.reason != "interrupted" or type(last) is not ToolResult or last.call_id not in cut:
            return []
        forked = bool(self._end.detail)
        return list(cut.values()) if (resumed if forked else self._started.isdisjoint(cut)) else []

    def add(self, log: Events, after: int) -> None:
        """Count more of the prompt's events: those after seq `after`, up to the end of their turn."""
        events: list[SessionEvent] = []
        for event in log.select(*_COUNTED, after=after):
            events.append(event)
            if type(event) is TurnEnd:
                break
        self._spent += spending(events)
        for event in events:
            if type(event) is AssistantMessage:
                if event.source != "agent":  # The agent's own only repeats calls.
                    self._text, self._ended_by_tool = text_of(event.content), False
                    self._steps += 1
                self._unfinished, self._started = {call.call_id: call for call in event.calls}, set()
                whole = event.finish == "refusal" or (event.finish != "stopped" and not self._unfinished)
                self.answered = ENDINGS[event.finish] if whole else None
            elif (type(event) is ToolCalled and not event.waiting) or type(event) is ToolStarted:
                self._started.add(event.call_id)
            elif type(event) is ToolResult and (event.source != "session" or self.answered):
                self._unfinished.pop(event.call_id, None)
                if event.ends_turn:
                    self._text, self._ended_by_tool = text_of(event.content), True
                if self._ended_by_tool and not self._unfinished:
                    self.answered = ENDINGS["stop"]
            elif type(event) is UserMessage and event.source == "user":
                self.asked = self.asked or event.content == self.prompt
                self.answered = None
            elif type(event) is Answered:
                self._text = event.text
            elif type(event) is StepStart:
                self.answered = None  # The loop had more to ask.
            elif type(event) is TurnStart:
                self._turn, self.first = event.turn, self.first or event.seq
            elif type(event) is TurnEnd:
                self._end = event
                if event.reason in ("error", "stopped"):
                    self.answered = None

    def reply(self, history: History, costs: Costs | None) -> Reply:
        """Return the reply as it stands."""
        end, usage = self._end, sum((spend.usage for spend in self._spent), Usage())
        if end.reason == "paused" and not (history.paused and history.turn == self._turn):
            end = TurnEnd("stopped", "The calls that the turn waited for were given up.")
        pending = history.pending if end.reason == "paused" else ()
        price = partial(costs.of, tuple(self._spent)) if costs else None
        return Reply(self._text, end.reason, end.detail, usage, self._steps, pending=pending, price=price)
