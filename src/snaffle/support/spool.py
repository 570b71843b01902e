"""A long list of lines that takes little memory."""

import os
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, overload

CHUNK = 512 * 1024
"""Bytes that are written or read at a time. A spool with fewer makes no file."""


class Spool(Sequence[bytes]):
    """Lines, of which the older are in a temporary file that has no name and goes with the spool.

        lines = Spool(folder).fill(read_a_long_log())
        lines[500_000]

    The file is in `folder` if that exists, and otherwise in the system's. Lines stay in memory if it cannot
    be written, or without `on_disk`. One thread at a time may change a spool, while any others read it.
    """

    def __init__(self, folder: Path | None = None, *, on_disk: bool = True) -> None:
        self._folder = folder
        self._on_disk = on_disk
        self._file: IO[bytes] | None = None
        self._offsets = array("Q", [0])
        """Where each line starts, and then where the last ends."""
        self._held: tuple[int, list[bytes]] = 0, []
        """How many lines are in the file, and the rest. They are one value, as they change together."""
        self._spilled = 0
        """The size at the latest `spill`."""

    @property
    def due(self) -> bool:
        """Whether enough has been added for a `spill`."""
        return self._offsets[-1] - self._spilled >= CHUNK

    def extend(self, lines: Sequence[bytes]) -> None:
        """Add lines, in memory."""
        offsets = self._offsets
        for line in lines:
            offsets.append(offsets[-1] + len(line))
        self._held[1].extend(lines)

    def fill(self, lines: Iterable[bytes]) -> "Spool":
        """Add any number of lines, spilling them on the way, and return this spool. It blocks."""
        batch, size = [], 0
        for line in lines:
            batch.append(line)
            if (size := size + len(line)) >= CHUNK:
                self.extend(batch)
                self.spill()
                batch, size = [], 0
        self.extend(batch)
        return self

    def spill(self) -> None:
        """Move the lines that are in memory to the file. It blocks."""
        self._spilled = self._offsets[-1]
        first, held = self._held
        try:
            while self._on_disk and first < len(self):
                count = self._chunk_end(first, len(self)) - first
                self._write(b"".join(held[:count]), self._offsets[first])
                first, held = self._held = first + count, held[count:]
        except OSError:
            return  # The next spill tries again.

    def __len__(self) -> int:
        first, held = self._held
        return first + len(held)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            span = range(len(self))[index]
            if span.step == 1:
                return list(self._between(span.start, span.stop))
            return [self[at] for at in span]
        first, held = self._held
        at = range(first + len(held))[index]
        return held[at - first] if at >= first else self._read(self._offsets[at], self._offsets[at + 1])

    def __iter__(self) -> Iterator[bytes]:
        return self._between(0, len(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _between(self, start: int, stop: int) -> Iterator[bytes]:
        first, held = self._held
        while start < min(first, stop):
            end = self._chunk_end(start, min(first, stop))
            offsets = self._offsets[start : end + 1]
            data = self._read(base := offsets[0], offsets[-1])
            yield from [data[left - base : right - base] for left, right in pairwise(offsets)]
            start = end
        if start < stop:
            yield from islice(held, start - first, stop - first)

    def _chunk_end(self, start: int, stop: int) -> int:
        return bisect_left(self._offsets, self._offsets[start] + CHUNK, start + 1, stop)

    def _read(self, start: int, end: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), end - start, start)

    def _write(self, data: bytes, offset: int) -> None:
        if not self._file:
            import tempfile

            folder = self._folder if self._folder and self._folder.is_dir() else None
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close).atexit = False
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._file.fileno(), rest, offset)
            rest, offset = rest[written:], offset + written
