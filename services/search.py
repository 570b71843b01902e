"""What a search of sessions finds. It is the same on every store, with or without an index."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

import attrs
import msgspec

from snaffle.services import log
from snaffle.services.content import text_of
from snaffle.services.lines import UNREADABLE, decode
from snaffle.services.store import Lines, NewerFormat, SessionInfo


@attrs.frozen
class Hit:
    """A session's first match for a search."""

    info: SessionInfo
    seq: int
    """The first event that matches."""
    excerpt: str
    matches: int
    """How many of its events match."""


@runtime_checkable
class SearchableStore(Protocol):
    """What a `SessionStore` may add if it has an index. Without this, a search reads every log."""

    async def search_text(self, query: str, limit: int | None) -> Sequence[Hit]:
        """Return `Hit(info, *find(lines, query))` for the newest `limit` sessions in which `find` finds it.

        Index `searched_texts`, and use the index only to rule logs out. Lines count as soon as they are
        appended. `query` is never blank, and a `limit` of None means all.
        """


def find(lines: Lines, query: str) -> tuple[int, str, int] | None:
    """Look for a phrase in a log, in any case and with any spacing between its words.

    Return the first matching event's seq, an excerpt of it, and the number of events that match.
    """
    pattern = re.compile(r"\s+".join(map(re.escape, query.split())), re.IGNORECASE)
    matches = ((seq, match) for seq, text in searched_texts(lines) if (match := pattern.search(text)))
    if not (first := next(matches, None)):
        return None
    seq, match = first
    start, end = max(match.start() - 40, 0), match.end() + 80
    excerpt = " ".join(match.string[start:end].split())
    excerpt = f"{'…' * (start > 0)}{excerpt}{'…' * (end < len(match.string))}"
    return seq, excerpt, 1 + sum(1 for _ in matches)


def searched_texts(lines: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the seq and the text of each event that a search looks at, those after any damage included."""
    for line in lines:
        try:
            event = decode(line)
        except (*UNREADABLE, NewerFormat):
            continue
        if text := _text(event):
            yield event.seq, text


def _text(event: log.SessionEvent) -> str:
    match event:
        case log.UserMessage() | log.UserQueued() | log.AssistantMessage() | log.ToolResult():
            return text_of(event.content)
        case log.ToolCalled():
            return " ".join([event.name, *map(_as_text, event.arguments.values())])
        case log.SessionTitle():
            return event.title
        case log.PluginEvent(data={"text": str(text)}):  # Such as the whole of a result that was cut.
            return text
    return ""


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
