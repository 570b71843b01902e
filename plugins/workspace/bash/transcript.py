"""A command's output as text, in bounded memory."""

import codecs
import copy
from collections import deque
from collections.abc import Callable

from snaffle.services.credentials import MaskedStream
from snaffle.support.screen import CodeFilter, Screen

HALF = 500_000
"""Characters that are kept from each end."""


class Transcript:
    """Masks output as it comes, passes it to `report`, and keeps both ends of what a terminal would show.

    It is masked again after the redraws, which can put a secret together from its parts.
    """

    def __init__(self, report: Callable[[str], object], masker: MaskedStream) -> None:
        self._report, self._masker = report, masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._codes, self._screen, self._shown_masker = CodeFilter(), Screen(), copy.copy(masker)
        self._head: list[str] = []
        self._tail = deque[str]()
        self._total = self._in_tail = self._dropped = 0

    def feed(self, chunk: bytes) -> None:
        """Take the next piece of output."""
        self._show(self._masker.feed(self._codes.feed(self._decoder.decode(chunk))))

    def _show(self, text: str) -> None:
        if text:
            self._report(text)
            self._keep(self._shown_masker.feed(self._screen.feed(text)))

    def _keep(self, text: str) -> None:
        if room := max(HALF - self._total, 0):
            self._head.append(text[:room])
        self._total += len(text)
        if not (text := text[room:]):
            return
        self._tail.append(text)
        self._in_tail += len(text)
        while self._in_tail > HALF:
            first = self._tail.popleft()
            lost = min(len(first), self._in_tail - HALF)
            if lost < len(first):
                self._tail.appendleft(first[lost:])
            self._in_tail -= lost
            self._dropped += lost

    def text(self) -> str:
        """Return the output, once it has ended."""
        self._show(self._masker.feed(self._decoder.decode(b"", final=True)) + self._masker.flush())
        self._keep(self._shown_masker.feed(self._screen.end()) + self._shown_masker.flush())
        head, tail = "".join(self._head), "".join(self._tail)
        if not self._dropped:
            return head + tail
        return f"{head}\n[{self._total - len(head) - len(tail):,} characters were dropped here.]\n{tail}"
