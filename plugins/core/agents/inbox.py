"""What users and plugins say to an agent. It waits here, as it may not come between a call and its result."""

import os
from pathlib import Path

from snaffle.kernel import SnaffleError, Unloaded
from snaffle.services.agents import Input
from snaffle.services.content import Content, Document, Image, Text, attachment, image_type, well_formed
from snaffle.services.lines import encode
from snaffle.services.log import UserMessage, UserQueued, UserUnqueued
from snaffle.services.sessions import Session

MAX_FILE = 32 * 2**20
"""Bytes of a file that is given by its path. No provider takes more."""

_WANTED = "A message is a string, or a list of strings, paths, bytes and Text, Image and Document blocks"


class Inbox:
    """Logs each user's message as it arrives, and hands it to the model when its time has come."""

    def __init__(self, session: Session) -> None:
        self.steered = False
        """A user's message is waiting for the next step."""
        self._session = session
        self._waiting: list[UserMessage] = []
        self._inherited = [queued for queued in session.history.queued.values() if queued.key is None]
        """What the session's last writer left waiting."""
        self._keyed: dict[str | None, list[int]] = {}
        """The prompts that it left under keys. Each waits until its key is run, or it would be said twice."""
        for queued in session.history.queued.values():
            if queued.key is not None:
                self._keyed.setdefault(queued.key, []).append(queued.seq)
        self._closed = False

    def steer(self, message: Input) -> UserQueued:
        """Hold a user's message for the next step."""
        self._check_open()
        queued = self._session.append(UserQueued(content_of(message), steering=True), "user")
        self._hold(queued)
        return queued

    def inject(self, context: Input, source: str) -> None:
        """Hold a plugin's context for the next step."""
        self._check_open()
        event = UserMessage(content_of(context), source=source)
        encode(event)  # What cannot be logged is its sender's error, and not the next step's.
        self._waiting.append(event)
        self.steered = self.steered or source == "user"

    def queue(self, content: tuple[Content, ...], key: str | None = None) -> UserQueued:
        """Log a prompt that waits for a turn of its own."""
        self._check_open()
        return self._session.append(UserQueued(content, key=key), "user")

    def unqueue(self, seq: int) -> bool:
        """Take back a message, and say whether it was still waiting."""
        if self._closed or seq not in self._session.history.queued:
            return False
        self._session.append(UserUnqueued(seq), "user")
        self._waiting = [event for event in self._waiting if event.queued != seq]
        self.steered = any(event.source == "user" for event in self._waiting)
        return True

    def inherit(self, but: int | None = None) -> None:
        """Put first what the last writer left waiting, `but` a prompt that is getting a turn of its own."""
        if self._inherited:
            later, self._waiting = self._waiting, []
            for queued in self._inherited:
                if queued.seq != but and queued.seq in self._session.history.queued:
                    self._hold(queued)
            self._waiting += later
            self._inherited = []

    def forget(self, key: str | None, seq: int | None) -> None:
        """A prompt has had its turn: take back the copy at `seq`, and any that was left under its key."""
        for each in (seq, *self._keyed.pop(key, ())):
            if each is not None:
                self.unqueue(each)

    def read(self) -> None:
        """Move what waits for the next step into the history, unless a paused call lacks its result."""
        if self._session.history.unanswered:
            return
        for event in self._waiting:
            self._session.append(event, event.source)
        self._waiting.clear()
        self.steered = False

    def close(self) -> None:
        """Keep what is waiting for whoever resumes the session, unless there is no conversation to resume."""
        if self.steered:
            self.inherit()
        if self.steered or self._session.history.turn:
            self.read()
        self._closed = True

    def _hold(self, queued: UserQueued) -> None:
        self._waiting.append(UserMessage(queued.content, queued.seq, source="user"))
        self.steered = True

    def _check_open(self) -> None:
        if self._closed:
            raise Unloaded(f"The agent of session {self._session.id} is closed, so it takes no new message.")


def content_of(message: Input) -> tuple[Content, ...]:
    """Check a message before it enters the history, where a bad one would spoil every later request."""
    blocks = [Text(message)] if isinstance(message, str) else message
    if not isinstance(blocks, list | tuple):
        raise SnaffleError(f"{_WANTED}, not {_kind(blocks)}.")
    content = tuple(
        block for block in map(_checked, blocks) if not isinstance(block, Text) or block.text.strip()
    )
    if not content:
        raise SnaffleError("The message is empty.")
    return content


def _checked(block: object) -> Content:
    match block:
        case str(text) | Text(str(text)):
            return Text(well_formed(str.__str__(text)))
        case Text(other):
            raise SnaffleError(f"The Text in this message must hold a string, not {_kind(other)}.")
        case Image(_, bytes() | bytearray() | memoryview() as data):
            # Providers refuse an image that is not of its stated type, so the bytes decide.
            if media_type := image_type(data := bytes(data)):
                return Image(media_type, data)
            raise SnaffleError("The Image in this message is not a PNG, JPEG, GIF or WebP file. Convert it.")
        case os.PathLike():
            return attachment(_read(path := Path(block).expanduser()), path.name)
        case bytes() | bytearray() | memoryview():
            return attachment(bytes(block))
        case Document(_, bytes() | bytearray() | memoryview() as data, str(name)):
            return attachment(bytes(data), name)
        case Image(_, other) | Document(_, other):
            raise SnaffleError(
                f"The {type(block).__name__} in this message must hold a file's bytes, not {_kind(other)}."
                " Read the file with path.read_bytes(), or decode the base64."
            )
    raise SnaffleError(f"{_WANTED}. It holds {_kind(block)}.")


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise SnaffleError(f"There is no file {path}.")
        if path.stat().st_size > MAX_FILE:
            raise SnaffleError(f"{path} is over {MAX_FILE >> 20} MiB, which no provider takes. Send a part.")
        return path.read_bytes()
    except OSError as error:
        raise SnaffleError(f"Cannot read {path}: {error.strerror}.") from None


def _kind(value: object) -> str:
    return f"a value of type {type(value).__name__}"
