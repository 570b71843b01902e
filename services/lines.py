"""Events as lines of JSON, and back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from snaffle.kernel import SnaffleError
from snaffle.services.content import text_of
from snaffle.services.log import (
    FORMAT,
    PluginEvent,
    SessionEvent,
    SessionFormat,
    SessionStart,
    SessionTitle,
    UserMessage,
)
from snaffle.services.store import Damaged, Lines, NewerFormat, SessionInfo, StoreError

TITLE_LENGTH = 120

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder[SessionEvent](SessionEvent).decode
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_TYPES = {kind.__struct_config__.tag for kind in SessionEvent.__args__}
UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)
"""What `decode` raises for a line that is no event."""


class BadEvent(SnaffleError):
    """An event holds what the log could not give back."""


class _Envelope(msgspec.Struct):
    """What every event of every format has."""

    type: str
    seq: int = 0
    session: str = ""
    time: float = 0.0
    source: str = ""
    format: Any = None
    """In the header, and in the event with which a later version moves a log on to its own format."""


_envelope = msgspec.json.Decoder(_Envelope).decode


class Log(msgspec.Struct, frozen=True):
    """As much of a log as can be read."""

    events: Sequence[SessionEvent]
    lines: Lines
    """Those events as they are stored, with any fields that this version does not know."""
    problem: StoreError | None = None
    """Why the log cannot be read any further."""

    def whole(self) -> "Log":
        """Return this log, or raise its problem if it has one."""
        if self.problem:
            raise self.problem
        return self


def encode(event: SessionEvent) -> bytes:
    """Return an event's line, or raise `BadEvent`.

    Nothing checks a struct's fields as it is made, so only reading the line back shows that it is sound.
    """
    try:
        line = _encode(event)
        _decode(line)
    except (*UNREADABLE, TypeError, ValueError, OverflowError) as error:
        raise BadEvent(f"This {event.type} event cannot be logged as JSON: {error}") from None
    return line


def decode(line: bytes) -> SessionEvent:
    """Return a line's event. One of a type that this version does not know is kept, as a plugin's."""
    try:
        return _decode(line)
    except msgspec.ValidationError:
        known = _envelope(line)
        _check_format(known.format)
        if known.type in _TYPES:
            raise
    data = {k: v for k, v in msgspec.json.decode(line).items() if k not in _Envelope.__struct_fields__}
    return PluginEvent(
        known.type, data, session=known.session, seq=known.seq, time=known.time, source=known.source
    )


def parse(session: str, lines: Lines, after: int = 0) -> Log:
    """Decode lines up to the first damage. `after` events come before them."""
    events: list[SessionEvent] = []
    kept: list[bytes] = []
    try:
        for event, line in checked_events(session, lines, after):
            events.append(event)
            kept.append(line)
    except (Damaged, NewerFormat) as problem:
        return Log(events, kept, problem.with_traceback(None))
    return Log(events, kept)


def checked_events(session: str, lines: Lines, after: int = 0) -> Iterator[tuple[SessionEvent, bytes]]:
    """Yield each event with its line, leaving out blank lines. Raises `Damaged` or `NewerFormat`."""
    seq = after + 1
    for number, line in enumerate(lines, after + 1):
        try:
            event = decode(line)
            if type(event) is SessionStart or type(event) is SessionFormat:
                _check_format(event.format)
        except NewerFormat as error:
            raise NewerFormat(f"Session {session} {error}") from None
        except UNREADABLE as error:
            if not line.strip():
                continue
            cause = str(error)
        else:
            if event.seq == seq and (type(event) is SessionStart) == (seq == 1):
                yield event, line
                seq += 1
                continue
            cause = f"found event {event.seq} ({event.type}) in place of event {seq}"
        advice = f" `snaffle sessions fork {session}` copies the events before it." if seq > 1 else ""
        raise Damaged(f"The log of session {session} is damaged at line {number}: {cause}.{advice}")
    if seq == 1:
        raise Damaged(f"The log of session {session} is blank.")


def amend(line: bytes, **fields: object) -> bytes:
    """Set some of an event's fields, and leave the others as they are."""
    return _encode({**_fields(line), **fields})


def title_after(title: str, event: SessionEvent) -> str:
    """Return the title after one more event. A session goes by its first message until it is named."""
    if type(event) is SessionTitle:
        return event.title
    if not title and type(event) is UserMessage and event.source == "user":
        typed = text_of(event.content).partition("\n\n<file ")[0]
        return as_title(typed) or ("(file)" if text_of(event.content).strip() else "(image)")
    return title


def title_of(events: Iterable[SessionEvent]) -> str:
    """Return the title of the session that has these events."""
    title = ""
    for event in events:
        if not title or type(event) is SessionTitle:
            title = title_after(title, event)
    return title


def as_title(text: str) -> str:
    """Make one short line of a text."""
    line = " ".join(text.lstrip()[: TITLE_LENGTH * 8].split())
    return line if len(line) <= TITLE_LENGTH else f"{line[: TITLE_LENGTH - 1]}…"


def summarise(session: str, head: Lines, updated: float, title: str | None = None) -> SessionInfo:
    """Make a listing's entry from a log's first lines. With a `title`, the header is enough."""
    log = parse(session, head)
    problem = str(log.problem) if log.problem else None
    title = title_of(log.events) if title is None else title
    if log.events and type(header := log.events[0]) is SessionStart:
        origin = header.metadata, header.forked_from
        return SessionInfo(session, title, header.workspace, updated, header.parent, problem, *origin)
    return SessionInfo(session, title, "", updated, None, problem)


def _check_format(version: object) -> None:
    if type(version) is int and version > FORMAT:
        raise NewerFormat(
            f"is in log format {version}, and this Snaffle reads up to format {FORMAT}."
            " Upgrade Snaffle to open it."
        )
