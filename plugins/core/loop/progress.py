"""How far a prompt has got towards its reply, going by the log alone. Resuming under a key rests on this."""

from collections.abc import Iterable

import attrs

from snaffle.kernel import SnaffleError
from snaffle.services.agents import Reply
from snaffle.services.content import Content, Text, ToolCall, text_of
from snaffle.services.history import History
from snaffle.services.log import (
    AssistantMessage,
    Compaction,
    FinishReason,
    SessionEvent,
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

_CUT = Text("Your reply was cut short. Give it again in full, without repeating work that is done.")
_OVERTAKEN = Text("This earlier request was cut short. Finish it, without repeating work that is done:")


@attrs.define
class Progress:
    prompt: tuple[Content, ...]
    asked: bool = False
    """The prompt is in the log."""
    answered: TurnEnd | None = None
    """Set while the last word is the model's whole answer, so that a turn would lack only this ending."""
    _text: str = ""
    _usage: Usage = Usage()
    _steps: int = 0
    _turn: int = 0
    _end: TurnEnd = TurnEnd("interrupted")

    @classmethod
    def under(cls, key: str | None, prompt: tuple[Content, ...], session: Session) -> "Progress":
        """Go through the turns that were run under `key`, if any."""
        self, events = cls(prompt), session.events
        for start in session.history.keyed.get(key, ()) if key is not None else ():
            end = next(n for n in range(start, len(events)) if type(events[n]) is TurnEnd)
            self.add(events[start - 1 : end + 1])
        if self._steps and not self.asked:
            raise SnaffleError(
                f'Session {session.id} has already run the key "{key}" with another prompt. Use a new key.'
            )
        return self

    @property
    def finished(self) -> bool:
        return self._end.reason not in ("interrupted", "error", "stopped")

    def reminder(self, history: History) -> UserMessage | None:
        """Say what a resumed turn is about, if the history does not. No request may end in a reply."""
        if self.answered:
            return None
        if history.turn > self._turn + 1:
            return UserMessage((_OVERTAKEN, *self.prompt))
        return UserMessage((_CUT,)) if type(history.messages[-1]) is AssistantMessage else None

    def add(self, events: Iterable[SessionEvent]) -> None:
        for event in events:
            if type(event) is AssistantMessage:
                self._text, self._usage = text_of(event.content), self._usage + event.usage
                self._steps += 1
                whole = event.finish != "stopped" and ToolCall not in map(type, event.content)
                self.answered = ENDINGS[event.finish] if whole else None
            elif type(event) is UserMessage and event.source == "user":
                self.asked = self.asked or event.content == self.prompt
                self.answered = None
            elif type(event) is Compaction:
                self._usage += event.usage
            elif type(event) is TurnStart:
                self._turn = event.turn
            elif type(event) is TurnEnd:
                self._end = event

    def reply(self) -> Reply:
        return Reply(self._text, self._end.reason, self._end.detail, self._usage, self._steps)
