"""A command's output as text, in bounded memory."""

import codecs
from collections import deque
from collections.abc import Callable

from snaffle.services.credentials import MaskedStream

HALF = 500_000
"""Characters that are kept from each end."""


class Transcript:
    """Masks output as it comes, passes it to `report`, and keeps both of its ends."""

    def __init__(self, report: Callable[[str], object], masker: MaskedStream) -> None:
        self._report, self._masker = report, masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._head: list[str] = []
        self._tail = deque[str]()
        self._total = self._in_tail = self._dropped = 0

    def feed(self, chunk: bytes) -> None:
        """Take the next piece of output."""
        if not (text := self._masker.feed(self._decoder.decode(chunk))):
            return
        self._report(text)
        self._total += len(text)
        if self._total <= HALF:
            self._head.append(text)
            return
        self._tail.append(text)
        self._in_tail += len(text)
        while self._in_tail > HALF:
            lost = len(self._tail.popleft())
            self._in_tail -= lost
            self._dropped += lost

    def text(self) -> str:
        """Return the output, once it has ended."""
        if rest := self._masker.feed(self._decoder.decode(b"", final=True)) + self._masker.flush():
            self._report(rest)
        head, tail = "".join(self._head), "".join(self._tail) + rest
        if not self._dropped:
            return head + tail
        return f"{head}\n[{self._total - len(head) - len(tail):,} characters were dropped here.]\n{tail}"
