"""How far a prompt has got towards its reply, going by the log alone. Resuming under a key rests on this."""

from collections.abc import Iterable

import attrs

from snaffle.kernel import SnaffleError
from snaffle.services.agents import Reply
from snaffle.services.content import Content, ToolCall, text_of
from snaffle.services.log import (
    AssistantMessage,
    Compaction,
    FinishReason,
    SessionEvent,
    TurnEnd,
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
    _end: TurnEnd = TurnEnd("interrupted")

    @classmethod
    def under(cls, key: str | None, prompt: tuple[Content, ...], session: Session) -> "Progress":
        """Go through the turns that were run under `key`, if any."""
        self, events = cls(prompt), session.events
        for start in session.history.keyed.get(key, ()) if key is not None else ():
            end = next(n for n in range(start, len(events)) if type(events[n]) is TurnEnd)
            self.add(events[start : end + 1])
        if self._steps and not self.asked:
            raise SnaffleError(
                f'Session {session.id} has already run the key "{key}" with another prompt. Use a new key.'
            )
        return self

    @property
    def finished(self) -> bool:
        return self._end.reason not in ("interrupted", "error", "stopped")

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
            elif type(event) is TurnEnd:
                self._end = event

    def reply(self) -> Reply:
        return Reply(self._text, self._end.reason, self._end.detail, self._usage, self._steps)
