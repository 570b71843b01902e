"""Splits a response body into JSON documents: one for each server-sent event, or the body itself.

httpx2's `EventSource` would refuse a stream under the wrong content type, drop a last event that lacks its
blank line, and skip llama.cpp's `error:` lines.
"""

import re
from collections.abc import Callable

import msgspec

from snaffle.plugins.models.wire.draft import is_json
from snaffle.plugins.models.wire.errors import WrongUrl, cut_short, failure
from snaffle.services.llm import ModelError

MAX_EVENT = 32 * 2**20
MAX_STREAM = 512 * 2**20
MAX_LINES = 4_000_000

_CR = ord("\r")
_BOM = b"\xef\xbb\xbf"
_COMMENTS = re.compile(rb"(?:\s*+:[^\r\n]*+[\r\n])*+\s*+")
_OPENINGS = (b"data:", b"event:", b"id:", b"retry:", b"error:")


class Splitter:
    """Works on bytes, so that only CR and LF end a line, and a character may be split across reads."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self._received = self._lines = 0
        self._streaming = False
        self._rest = bytearray()
        """A line without its end, or all of a body that is not a stream."""
        self._whole = False
        self._after_cr = False
        self._data = b""
        self._more = bytearray()
        """The event's data lines after its first. Few servers send any."""
        self._is_error = False

    def feed(self, piece: bytes) -> None:
        """Take the next bytes of the body."""
        self._received += len(piece)
        if self._received > MAX_STREAM:
            raise ModelError(f"the stream went past the limit of {MAX_STREAM >> 20} MB.")
        # As a rule, a piece is one whole event of one line, and then it need not be split.
        line, _, after = piece.partition(b"\n")
        single = after == b"\n" and _CR not in line
        self._lines += 2 if single else max(piece.count(b"\n"), piece.count(b"\r"))
        if self._lines > MAX_LINES:
            raise ModelError(f"the stream went past the limit of {MAX_LINES:,} lines.")
        between_events = self._streaming and not (self._rest or self._data or self._is_error)
        if single and between_events and line[:7] == b"data: {":
            self._after_cr = False
            return self._on_data(line[6:])
        if not self._streaming and not (piece := self._opening(piece)):
            return
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        lines = piece.splitlines()
        rest = b"" if not lines or piece[-1] in b"\r\n" else lines.pop()
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        for line in lines:
            if line.startswith(b"data:"):
                if self._data:
                    self._keep(self._more, b"\n" + line[5:])
                else:
                    self._data = line[5:].strip()
            elif not line:
                self._dispatch()
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # llama.cpp
                raise failure(line[6:])
        if rest:
            self._keep(self._rest, rest)

    def close(self) -> bool:
        """End the body. Says whether it was one JSON document, and not a series of events."""
        if self._whole:
            for document in (documents := _documents(bytes(self._rest))):
                self._on_data(document)
            return len(documents) <= 1
        if self._streaming:
            # A last event may lack its blank line. One that was cut in the middle is left out.
            data = bytes(self._rest.partition(b":")[2].strip())
            if data == b"[DONE]" or is_json(data):
                self.feed(b"\n")
            self._dispatch()
        return False

    def _opening(self, piece: bytes) -> bytes:
        """Gather the body until its first bytes show what it is, since content types are often wrong."""
        self._keep(self._rest, piece)
        if self._whole:
            return b""
        if self._rest.startswith(b":") and not re.search(rb"[\r\n]", piece):
            return b""
        # Keep-alive comments come before either kind of body.
        self._rest = self._rest.removeprefix(_BOM)
        del self._rest[: _COMMENTS.match(self._rest).end()]  # type: ignore[union-attr]
        if self._rest.startswith((b"{", b"[")):
            self._whole = True
        elif self._rest.startswith(b"<"):
            raise WrongUrl("the answer is a web page")
        elif self._rest.startswith(_OPENINGS):
            self._streaming = True
            piece, self._rest = bytes(self._rest), bytearray()
            return piece
        elif self._rest[:1] != b":" and not any(each.startswith(self._rest) for each in (_BOM, *_OPENINGS)):
            raise WrongUrl("the answer is neither a JSON object nor an event stream")
        return b""

    def _dispatch(self) -> None:
        data, self._data = self._data, b""
        if self._more:
            data += self._more
            self._more.clear()
        if self._is_error:
            raise failure(data)
        if data.startswith((b"{", b"[DONE]")):  # Anything else is a ping, or an event of no API's.
            self._on_data(data)

    @staticmethod
    def _keep(buffer: bytearray, piece: bytes) -> None:
        buffer += piece
        if len(buffer) > MAX_EVENT:
            raise ModelError(f"one event of the stream went past the limit of {MAX_EVENT >> 20} MB.")


def _documents(body: bytes) -> list[bytes]:
    """Split a body that is a list of objects, or has an object on each line."""
    if body.startswith(b"["):
        if not is_json(body):
            raise cut_short()
        return [bytes(item) for item in msgspec.json.decode(body, type=list[msgspec.Raw])]
    lines = [line for line in body.splitlines() if line.strip()]
    return lines if is_json(lines[0]) else [body]
