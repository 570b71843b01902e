"""A command's output as text, in bounded memory."""

import codecs
from collections import deque
from collections.abc import Callable

HALF = 500_000
"""Characters that are kept from each end."""


class Transcript:
    def __init__(self, report: Callable[[str], object]) -> None:
        self._report = report
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._head: list[str] = []
        self._tail = deque[str]()
        self._total = self._in_tail = self._dropped = 0

    def feed(self, chunk: bytes) -> None:
        if not (text := self._decoder.decode(chunk)):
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
        head, tail = "".join(self._head), "".join(self._tail) + self._decoder.decode(b"", final=True)
        if not self._dropped:
            return head + tail
        # Half a line may be half a secret, which masking would miss.
        head, tail = head.rpartition("\n")[0] or head, tail.partition("\n")[2] or tail
        return f"{head}\n[{self._total - len(head) - len(tail):,} characters were dropped here.]\n{tail}"
