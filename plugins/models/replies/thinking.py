"""Turns a `<think>` block at the start of a reply into reasoning, as it streams and when it is whole."""

import enum
import re

import attrs

from snaffle.plugins.models.wire.markup import OPENERS, unquoted
from snaffle.services.content import Reasoning, Text, text_of
from snaffle.services.llm import Chunk, Completion, OnChunk, ReasoningDelta, Request, Retrying, TextDelta
from snaffle.services.log import UserMessage

_OPEN, _CLOSE = "<think>", "</think>"
_MOST_BLANKS = 200


class _Place(enum.Enum):
    START = enum.auto()
    THINKING = enum.auto()
    AFTER_THINKING = enum.auto()
    MARKUP = enum.auto()
    ANSWER = enum.auto()


class LiveText:
    """Passes chunks on, with thinking as reasoning. Text that starts like a call is held back."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self._on_chunk = on_chunk
        self._place = _Place.START
        self._held: list[str] = []

    def add(self, chunk: Chunk) -> None:
        """Take the next chunk."""
        if type(chunk) is not TextDelta or self._place is _Place.ANSWER:
            if type(chunk) is Retrying:
                self._place, self._held = _Place.START, []
            self._on_chunk(chunk)
        elif self._place is _Place.MARKUP:
            self._held.append(chunk.text)
        else:
            text, self._held = "".join(self._held) + chunk.text, []
            while text:
                text = self._think(text) if self._place is _Place.THINKING else self._begin(text)

    def flush(self) -> None:
        """Pass on what was held back, now that it has turned out to be no call."""
        if text := "".join(self._held):
            self._on_chunk(ReasoningDelta(text) if self._place is _Place.THINKING else TextDelta(text))

    def _begin(self, text: str) -> str:
        """Find out what the text starts with. Returns what is left to read."""
        bare = text.lstrip()
        if self._place is _Place.AFTER_THINKING:
            text = _without_gap(text) if bare else text
        if bare.startswith(_OPEN):
            self._place = _Place.THINKING
            return bare.removeprefix(_OPEN)
        if bare.startswith(OPENERS):
            self._place, self._held = _Place.MARKUP, [text]
        elif len(text) < _MOST_BLANKS and any(start.startswith(bare) for start in (_OPEN, *OPENERS)):
            self._held = [text]
        else:
            self._place = _Place.ANSWER
            self._on_chunk(TextDelta(text))
        return ""

    def _think(self, text: str) -> str:
        thought, closed, rest = text.partition(_CLOSE)
        if closed:
            self._place = _Place.AFTER_THINKING
        elif (last := text.rfind("<")) >= 0 and _CLOSE.startswith(text[last:]):
            thought, self._held = text[:last], [text[last:]]
        if thought:
            self._on_chunk(ReasoningDelta(thought))
        return rest


def with_thinking_apart(reply: Completion, request: Request) -> Completion:
    """Return the reply with the thinking in its first text as a block of reasoning."""
    index, text = next(((n, b.text) for n, b in enumerate(reply.content) if type(b) is Text), (0, ""))
    if "think>" not in text:
        return reply
    if _opened_by_template(text, reply, request):
        text = _OPEN + text
    thoughts, position = [], 0
    while block := re.compile(rf"(?s)\s*{_OPEN}(.*?)(?:{_CLOSE}|\Z)").match(text, position):
        thoughts.append(block[1].strip())
        position = block.end()
    if not thoughts:
        return reply
    blocks = Reasoning("\n\n".join(thoughts)), Text(_without_gap(text[position:]))
    kept = [each for each in blocks if each.text.strip()]
    return attrs.evolve(reply, content=(*reply.content[:index], *kept, *reply.content[index + 1 :]))


def _without_gap(text: str) -> str:
    """Drop the space between the thinking and the answer, but not the indentation of a first line."""
    blanks = text[: len(text) - len(text.lstrip())]
    return text[blanks.rfind("\n") + 1 :] if "\n" in blanks else text.lstrip()


def _opened_by_template(text: str, reply: Completion, request: Request) -> bool:
    """Some chat templates write the opening tag themselves, so that the reply has only the closing one."""
    end = text.find(_CLOSE)
    if end < 0 or _OPEN in text[:end] or text[end - 1 : end] == " " or Reasoning in map(type, reply.content):
        return False
    asked = (text_of(message.content) for message in request.messages if type(message) is UserMessage)
    return unquoted(text).startswith(f"{_CLOSE}\n", end) and not any("think>" in each for each in asked)
